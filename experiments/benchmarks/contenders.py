"""What a benchmark is made of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from compressproj.compat import tracing
from compressproj.reporting import timing

# The results of a call are arrays or tensors, of NumPy, TensorFlow or PyTorch.
Outputs = Sequence[ArrayLike]


class Job(NamedTuple):
    """The work that is timed. `call` does it, and `expected` computes its results another way."""

    call: Callable[[], Outputs]
    expected: Callable[[], Outputs]
    multiply_adds: float  # A call cannot do with fewer than these.
    # If the work runs in another process, this takes a turn there.
    elsewhere: Callable[[float], list[float]] | None = None

    def error(self) -> float:
        """Returns the largest difference, relative to the largest entry of its array."""
        with tracing.eagerly():  # Lingvo's trainer turns eager mode off.
            expected = [np.asarray(tf.convert_to_tensor(array)) for array in self.expected()]
        given = [np.asarray(array) for array in self.call()[: len(expected)]]
        pairs = zip(given, expected, strict=True)
        return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))

    def prepare(self) -> dict[str, float]:
        """Warms up, and checks the result."""
        self.call()
        return {"error": self.error(), "multiply_adds": self.multiply_adds}

    def take_turn(self, turn: float) -> list[float]:
        return self.elsewhere(turn) if self.elsewhere else timing.take_turn(self.call, turn)


@dataclasses.dataclass(frozen=True)
class Process:
    """Describes the process of a contender that runs in one of its own."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pinned: bool = False  # A pinned process has one core, whatever its number of threads.
    python: str = ""  # This environment variable, if given, names another interpreter.


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    make: Callable[[], Job]
    baseline: bool = False  # Ratios are against the fastest baseline.
    needs: str | None = None  # The contender runs only where this package is installed.
    process: Process | None = None
    # If given, this environment variable must name a folder where npm has installed the contender.
    npm_project: str = ""
    tolerance: float = 1e-4  # This bounds `Job.error`, which compares with a reference.


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    title: str
    contenders: Sequence[Contender]
    turn: float = 0.25  # Each contender runs for this many seconds in each round.


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
