"""Times functions side by side, so that a machine's drift falls on all of them alike."""

import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from compressproj_timing import Key, take_rounds, take_turn

from compressproj.reporting.rows import Row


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
