"""Writes a program as an ONNX graph. Inside the graph, every value is `[batch, steps, width]`.

`format.py` checks the file, `writer.py` assembles it, and the other files give it its nodes.
"""

import contextlib
import contextvars
from collections.abc import Iterator

GUARDED = contextvars.ContextVar("guarded", default=True)


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """Inside, a file is written for speed alone, as the peer that our runtime is compared with.

    It has no guards against empty inputs and NaN, its sigmoids have no exact tails, and each cache
    of attention has ports of its own, after `state`. What an export spends on being safe and
    simple to call must not count against ONNX Runtime.
    """
    token = GUARDED.set(False)
    try:
        yield
    finally:
        GUARDED.reset(token)
