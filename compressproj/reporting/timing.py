"""Times functions side by side, so that a machine's drift falls on all of them alike."""

import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from compressproj_timing import Key, take_rounds, take_turn

from compressproj.reporting.rows import Row

NOISY = 0.1  # A timing whose `noise` is larger is too noisy to rank.
_ATTEMPTS = 3
# A smaller factor is no gain, however calm the timings: it may come from the layout of memory.
_SAME = 1.03


class Timing(NamedTuple):
    """Milliseconds a call: the median, the quartiles and the 99th percentile."""

    median: float
    low: float
    high: float
    p99: float
    calls: int

    @classmethod
    def of(cls, seconds: list[float]) -> "Timing":
        median, low, high, p99 = np.percentile(seconds, [50, 25, 75, 99]) * 1000
        return cls(float(median), float(low), float(high), float(p99), len(seconds))

    def entries(self, name: str) -> Row:
        """The timing under the keys that a report has for it."""
        return {f"{name}_ms": self.median, f"{name}_spread_ms": [self.low, self.high]}


def interleaved(
    functions: Mapping[Key, Callable[[], object]], rounds: int = 7, turn: float = 0.05
) -> dict[Key, Timing]:
    """Gives each function `rounds` turns of at least `turn` seconds, after a warm-up."""
    for function in functions.values():
        function()
        function()
    turns = {key: functools.partial(take_turn, call, turn) for key, call in functions.items()}
    collecting = gc.isenabled()
    gc.disable()
    try:
        seconds = take_rounds(turns, rounds)
    finally:
        if collecting:
            gc.enable()
    return {key: Timing.of(times) for key, times in seconds.items()}


def steady(
    functions: Mapping[Key, Callable[[], object]], rounds: int, turn: float
) -> dict[Key, Timing]:
    """Repeats `interleaved` while a timing is too noisy to rank, and keeps the calmest attempt."""
    attempts = []
    for _ in range(_ATTEMPTS):
        found = interleaved(functions, rounds, turn)
        worst = max(noise(each.entries("call"), "call") for each in found.values())
        attempts.append((worst, found))
        if worst <= NOISY:
            break
    return min(attempts, key=lambda attempt: attempt[0])[1]


def ratio(call: Callable[[], object], against: Callable[[], object]) -> float:
    """The time of `call` over that of `against`, measured briefly."""
    times = steady({"call": call, "against": against}, 9, 0.01)
    return times["call"].median / times["against"].median


def noise(row: Row, name: str) -> float:
    """Half the distance between the quartiles of a row's timing, as a share of its median."""
    low, high = row[f"{name}_spread_ms"]
    return (high - low) / 2 / row[f"{name}_ms"]


def gain(row: Row, against: Row, name: str) -> float | None:
    """How many times as fast `row` is: exactly 1 within the noise, and None without both timings.

    Two timings differ by more than noise if the ranges between their quartiles do not overlap.
    """
    if row.get(f"{name}_ms") is None or against.get(f"{name}_ms") is None:
        return None
    ratio = against[f"{name}_ms"] / row[f"{name}_ms"]
    (_, high), (low, _) = sorted([row[f"{name}_spread_ms"], against[f"{name}_spread_ms"]])
    return ratio if high < low and not 1 / _SAME < ratio < _SAME else 1.0


def median_ms(function: Callable[[], object], rounds: int = 7, turn: float = 0.05) -> float:
    """Times one function on its own."""
    return interleaved({"only": function}, rounds, turn)["only"].median


class Traced:
    """A function inside `tf.function`, bound to its arguments."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        self.arguments = arguments
        self.function = tf.function(function, **options).get_concrete_function(*arguments)
        self._wait = any(d.device_type != "CPU" for d in tf.config.get_visible_devices())

    def __call__(self) -> Any:
        result = self.function(*self.arguments)
        if self._wait:
            tf.test.experimental.sync_devices()
        return result

    def is_native(self) -> bool:
        return any(
            op.type.startswith("Compressproj") for op in self.function.graph.get_operations()
        )
