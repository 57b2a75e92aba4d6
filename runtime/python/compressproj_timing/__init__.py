"""The loop by which compressproj, its runtime and its benchmarks time calls. It is not public.

It is a package of its own, in both wheels, because its users cannot import each other. The runtime
ships alone, compressproj works without the runtime's compiled part, and a process that times
PyTorch should not load TensorFlow.
"""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def take_turn(function: Callable[[], object], turn: float, fewest: int = 1) -> list[float]:
    """Calls `function` for `turn` seconds, and at least `fewest` times. Returns each call's time.

    The first call meets the caches of whatever ran before, so it counts only if it is the only one.
    """
    seconds: list[float] = []
    start = before = time.perf_counter()
    while before - start < turn or len(seconds) < fewest:
        function()
        now = time.perf_counter()
        seconds.append(now - before)
        before = now
    return seconds[1:] or seconds


def take_rounds(
    turns: Mapping[Key, Callable[[], list[float]]], rounds: int
) -> dict[Key, list[float]]:
    """Takes each turn once a round, so that a machine's drift falls on all alike.

    A turn returns seconds, which it may have measured in another process.
    """
    seconds: dict[Key, list[float]] = {key: [] for key in turns}
    for _ in range(rounds):
        for key, turn in turns.items():
            seconds[key] += turn()
    return seconds
