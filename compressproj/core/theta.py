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

Role = Literal["", "mask", "step", "index"]
Entry = TypeVar("Entry")


class Variable(NamedTuple):
    """A variable describes one entry of `theta`, the dict of tensors that stands for a matrix.

    `Structure.variables` returns these descriptions, and a layer creates its weights from them. By
    default a trainable entry starts with the standard deviation `scale · s ** power`, where `s` is
    that of a dense layer's weights, and any other entry starts as zeros.

    Args:
        shape: The sizes of the entry's axes.
        dtype: The name of its dtype. A layer holds floating-point entries in its own dtype. Use
            `"int64"` for whole numbers, since TensorFlow cannot put an int32 variable on a GPU.
        trainable: Whether the entry is a weight that an optimizer trains.
        scale: The factor in the initial standard deviation.
        power: The exponent in the initial standard deviation. The powers of a product's factors
            should add up to 1.
        probe: Whether the entry receives a gradient and is no weight. In each training step, a
            Keras optimizer overwrites a probe with the gradient that the structure's `tap` method
            sends it.
        role: What else the library uses the entry for, or `""`. A `"mask"` hides parts of the
            structure's one weight, which is then the whole matrix. A `"step"` counts training
            steps, so it starts at the step at which the matrix is fitted. An `"index"` has numbers
            from 0 to 2³¹, which a Keras layer holds in uint32 outside a distribution strategy.

    Examples:
        >>> cp.Variable((8, 2), power=0.5).trainable
        True
        >>> cp.BlockDiagonal(4).variables(cp.Shape(8, 16))["c_matrix"]
        Variable(shape=(4, 2, 4), dtype='float32', trainable=True, scale=2.0, power=1.0, ...)
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    trainable: bool = True
    scale: float = 1.0
    power: float = 1.0
    probe: bool = False
    role: Role = ""


# Masks, indices, codes and counters are int64. TensorFlow has no int32 variable on a GPU, and
# MultiWorkerMirroredStrategy takes no other whole numbers than these two.
STEP_COUNTER = Variable((), "int64", trainable=False, role="step")


def with_role(role: Role, variables: Mapping[str, Variable]) -> list[str]:
    """The keys of the entries that have `role`."""
    return [key for key, variable in variables.items() if variable.role == role]


@dataclasses.dataclass(frozen=True)
class Draw:
    """Random initial weights, for a dense layer that would start with the deviation `stddev`."""

    rng: np.random.Generator
    stddev: float
    dense: Callable[[], np.ndarray] | None = None  # that layer's own draw, if it has one

    def limit(self, variable: Variable) -> float:
        """The entries of `variable` are uniform from minus this to this."""
        return math.sqrt(3) * variable.scale * self.stddev**variable.power

    def variable(self, variable: Variable) -> np.ndarray:
        values = self.rng.random(variable.shape, np.float32)
        values -= 0.5
        values *= 2 * self.limit(variable)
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
