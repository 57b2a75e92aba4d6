"""Writes a program as an ONNX graph. Inside the graph, every value is `[batch, steps, width]`.

`format.py` checks the file, `writer.py` assembles it, and the other files give it its nodes.
"""

import contextlib
import contextvars
from collections.abc import Iterator

GUARDED = contextvars.ContextVar("guarded", default=True)


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """Inside, loops are written without their guards against empty inputs and NaN.

    The guards cost microseconds a call, which a comparison must not count against ONNX Runtime.
    """
    token = GUARDED.set(False)
    try:
        yield
    finally:
        GUARDED.reset(token)
