"""`theta`: a flat dict of the tensors that stand for a matrix, a layer or a cell."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from compressproj.core.shapes import Shape

TensorLike: TypeAlias = tf.Tensor | tf.Variable | keras.Variable | np.ndarray
Theta = Mapping[str, tf.Tensor]  # Variables and NumPy arrays serve as well.
Number: TypeAlias = float | tf.Tensor  # a step, a count or a sparsity, in a graph or outside
Tensors = dict[str, tf.Tensor]
Arrays = dict[str, np.ndarray]

Role = Literal["", "mask", "step"]
Entry = TypeVar("Entry")


class Variable(NamedTuple):
    """One entry of `theta`.

    A trainable one starts with the standard deviation `scale · s ** power`, where `s` is that of
    a dense layer's weights. The powers of a product's factors add up to 1.

    A `probe` is no weight: in each training step a Keras optimizer overwrites it with the gradient
    that `Scheduled.tap` sends it.

    A `role` tells the library what else an entry is for. A "mask" hides some entries of the one
    weight, which is then the whole matrix. A "step" counts training steps, so it starts at the
    step at which the matrix is fitted.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    trainable: bool = True
    scale: float = 1.0
    power: float = 1.0
    probe: bool = False
    role: Role = ""


STEP_COUNTER = Variable((), "int32", trainable=False, role="step")


def with_role(role: Role, variables: Mapping[str, Variable]) -> list[str]:
    """The keys of the entries that have `role`. A user's "step" need not declare its own."""
    undeclared = {"step": STEP_COUNTER._replace(role="")}
    return [
        key
        for key, variable in variables.items()
        if variable.role == role or (key == role and variable == undeclared.get(key))
    ]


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


def part(theta: Mapping[str, Entry], name: str) -> dict[str, Entry]:
    """The `theta` of the matrix `name`."""
    prefix = f"{name}/"
    return {k.removeprefix(prefix): v for k, v in theta.items() if k.startswith(prefix)}


def prefixed(name: str, theta: Mapping[str, Entry]) -> dict[str, Entry]:
    """The inverse of `part`."""
    return {f"{name}/{key}": value for key, value in theta.items()}


def cast(theta: Theta, dtype: tf.DType | str) -> Tensors:
    """Reads `theta` as tensors, with its floating-point entries in `dtype`."""
    tensors = {name: tf.convert_to_tensor(value) for name, value in theta.items()}
    return {name: tf.cast(t, dtype) if t.dtype.is_floating else t for name, t in tensors.items()}
