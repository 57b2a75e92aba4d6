"""What a benchmark is made of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf


class Runner(NamedTuple):
    """`call` does the work, and returns the arrays that `expected` computes in another way."""

    call: Callable[[], Sequence[Any]]
    expected: Callable[[], Sequence[Any]]
    multiply_adds: float  # those that a call cannot do without

    def error(self) -> float:
        """The largest difference, relative to the largest entry of its array."""
        expected = [np.asarray(tf.convert_to_tensor(array)) for array in self.expected()]
        given = [np.asarray(array) for array in self.call()[: len(expected)]]
        pairs = zip(given, expected, strict=True)
        return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


@dataclasses.dataclass(frozen=True)
class Process:
    """For a contender that runs in a process of its own."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pinned: bool = False  # to one core, whatever the number of threads
    python: str = ""  # an environment variable that names another interpreter


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    make: Callable[[], Runner]
    baseline: bool = False  # Ratios are against the fastest of these.
    needs: str | None = None  # a package
    process: Process | None = None
    tolerance: float = 1e-4  # of the largest entry, against float64


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    title: str
    contenders: Sequence[Contender]
    turn: float = 0.25  # seconds


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
