"""`theta`: a flat dict of the tensors that stand for a matrix, a layer or a cell."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from compressproj.core.shapes import Shape

Theta = Mapping[str, Any]
Arrays = dict[str, np.ndarray]


class Variable(NamedTuple):
    """One entry of `theta`.

    A trainable one starts with the standard deviation `scale · s ** power`, where `s` is that of
    a dense layer's weights. The powers of a product's factors add up to 1.

    A `probe` is no weight: in each training step a Keras optimizer overwrites it with the gradient
    that `Structure.tap` sends it.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    trainable: bool = True
    scale: float = 1.0
    power: float = 1.0
    probe: bool = False


@dataclasses.dataclass(frozen=True)
class Draw:
    """Random initial weights, for a dense layer that would start with the deviation `stddev`."""

    rng: np.random.Generator
    stddev: float
    dense: Callable[[], np.ndarray] | None = None  # that layer's own draw, if it has one

    def variable(self, variable: Variable) -> np.ndarray:
        limit = math.sqrt(3) * variable.scale * self.stddev**variable.power
        values = self.rng.random(variable.shape, np.float32)
        values -= 0.5
        values *= 2 * limit
        return values

    def matrix(self, shape: Shape) -> np.ndarray:
        if self.dense:
            return self.dense()
        return self.variable(Variable((shape.inputs, shape.outputs)))


def part(theta: Theta, name: str) -> dict[str, Any]:
    """The `theta` of the matrix `name`."""
    prefix = f"{name}/"
    return {k.removeprefix(prefix): v for k, v in theta.items() if k.startswith(prefix)}


def prefixed(name: str, theta: Theta) -> dict[str, Any]:
    """The inverse of `part`."""
    return {f"{name}/{key}": value for key, value in theta.items()}


def cast(theta: Theta, dtype: tf.DType | str) -> dict[str, tf.Tensor]:
    """Reads `theta` as tensors, with its floating-point entries in `dtype`."""
    tensors = {name: tf.convert_to_tensor(value) for name, value in theta.items()}
    return {name: tf.cast(t, dtype) if t.dtype.is_floating else t for name, t in tensors.items()}
