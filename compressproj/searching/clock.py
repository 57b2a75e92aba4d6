"""Keeps a search within its time."""

import contextlib
import time
from collections.abc import Iterator

from compressproj.core import deadline
from compressproj.core.deadline import OutOfTime

_SPARE = 0.03  # This share of the time is kept for work that is never measured.

# The work that time is set aside for, each with a factor on how long it last took.
_FOR_A_CANDIDATE = {"check": 1.5, "compare": 2}
_AT_THE_END = {"save": 1, "test": 1.5}


class Clock:
    """Learns how long each kind of work takes, so that none is begun that cannot end in time.

    Work that turns out longer is ended from within, by its `deadline`.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.monotonic()
        self._took: dict[str, float] = {}

    @property
    def passed(self) -> float:
        return time.monotonic() - self._start

    def took(self, work: str) -> float:
        """How long that work last took. New work is taken to last as long as two checks."""
        guess = 2 * self._took.get("check", 0)
        if work == "trace":  # It cannot be broken off, and takes seconds for the smallest model.
            guess += self._took.get("survey", 0)
        return self._took.get(work, guess)

    def left(self) -> float:
        """The seconds left to make and train a candidate, before it must be checked."""
        return self._until_the_end() - self._set_aside(_FOR_A_CANDIDATE)

    @contextlib.contextmanager
    def timing(self, work: str) -> Iterator[None]:
        """Times work that must be done however late it is."""
        start = time.monotonic()
        yield
        self._took[work] = time.monotonic() - start

    @contextlib.contextmanager
    def doing(self, work: str) -> Iterator[None]:
        """Times work, and raises `OutOfTime` before or during it if it would not end in time."""
        seconds = self._until_the_end() if work == "check" else self.left()
        if seconds <= self.took(work):
            raise OutOfTime
        with deadline.within(seconds), self.timing(work):
            yield

    def limited(self) -> contextlib.AbstractContextManager[None]:
        """Ends whatever is going on when the time is up."""
        return deadline.within(self._until_the_end())

    def _until_the_end(self) -> float:
        return (1 - _SPARE) * self.seconds - self.passed - self._set_aside(_AT_THE_END)

    def _set_aside(self, works: dict[str, float]) -> float:
        return sum(times * self._took.get(work, 0) for work, times in works.items())
