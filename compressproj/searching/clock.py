"""Keeps a search within its time."""

import contextlib
import time
from collections.abc import Iterator


class OutOfTime(Exception):
    """Too little time is left for the next piece of work to be of use."""


class Clock:
    """Learns how long each kind of work takes, so that none is begun that cannot end in time."""

    def __init__(self, seconds: float, has_test: bool) -> None:
        self._checks = 3 if has_test else 1.5
        self.seconds, self._start = seconds, time.monotonic()
        self.reserved = 0.03 * seconds  # for what follows the search
        self._took: dict[str, float] = {}

    @property
    def passed(self) -> float:
        return time.monotonic() - self._start

    def took(self, work: str) -> float:
        """The last time. Work that was never done is taken to last as long as two checks."""
        return self._took.get(work, 2 * self._took.get("check", 0))

    def left(self) -> float:
        """What remains once the last model has been checked, and the winner tested."""
        return self.seconds - self.passed - self.reserved - self._checks * self.took("check")

    def watch(self) -> None:
        if self.left() <= 0:
            raise OutOfTime

    @contextlib.contextmanager
    def doing(self, work: str) -> Iterator[None]:
        if work != "check" and self.left() < self.took(work):
            raise OutOfTime
        start = time.monotonic()
        yield
        self._took[work] = time.monotonic() - start
