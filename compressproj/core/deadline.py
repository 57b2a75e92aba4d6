"""Lets a caller with a time limit end long work from within.

Loops whose rounds can take seconds call `check`, which does nothing outside `within`.
"""

import contextlib
import contextvars
import dataclasses
import time
from collections.abc import Iterator


class OutOfTime(BaseException):
    """The work cannot end in time. Like Ctrl-C, this passes through `except Exception`."""


@dataclasses.dataclass
class _Limit:
    end: float
    checked: float
    longest: float = 0.0  # the most time between two checks


_limit = contextvars.ContextVar[_Limit | None]("limit", default=None)


@contextlib.contextmanager
def within(seconds: float) -> Iterator[None]:
    now = time.monotonic()
    token = _limit.set(_Limit(now + seconds, now))
    try:
        yield
    finally:
        _limit.reset(token)
        if outer := _limit.get():  # To that, the work inside was not one long piece.
            outer.checked = time.monotonic()


def check() -> None:
    """Raises `OutOfTime` unless there is time for a piece of work like the longest so far."""
    if limit := _limit.get():
        now = time.monotonic()
        limit.longest, limit.checked = max(limit.longest, now - limit.checked), now
        if now + limit.longest > limit.end:
            raise OutOfTime
