"""The structure interface: how a matrix is stored and multiplied."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import einsum, paths, tracing
from compressproj.core.limits import check_stored
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Theta, Variable, cast
from compressproj.core.values import Value
from compressproj.structures import fitting
from compressproj.structures.forms import Compact

Product = Callable[[tf.Tensor], tf.Tensor]
Due = tuple[Theta, Any, Shape]  # a matrix, with the step to bring it to

# The members that give the matrix, or its products, without calling `to_dense`.
_SHORTCUTS = (
    *("operand", "einsum", "product", "lookup", "diagonal_count", "diagonal_blocks"),
    *("freeze", "for_export", "stored_block", "compact"),
)


class Cost(NamedTuple):
    parameters: int  # the weights that matter
    stored_bytes: int  # in a file, indices included
    multiply_adds: int  # for one input vector


@dataclasses.dataclass(frozen=True, repr=False)
class Structure(Value, abc.ABC):
    """A way to store and multiply a matrix. It owns no variables and knows no sizes.

    A subclass is a frozen dataclass that defines `variables` and `to_dense`. The other methods
    follow from those two, and are overridden for speed or for a closed form.
    """

    def __init_subclass__(cls) -> None:
        """A subclass with its own `to_dense` gives up the shortcuts that it would inherit."""

        def place(name: str) -> int:
            return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))

        for name in _SHORTCUTS:
            if place("to_dense") < place(name) < cls.__mro__.index(Structure):
                setattr(cls, name, vars(Structure)[name])

    @abc.abstractmethod
    def variables(self, shape: Shape) -> dict[str, Variable]:
        """The entries of `theta`. Raises `ValueError` for sizes that do not fit."""

    @abc.abstractmethod
    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        """The equivalent `[inputs, outputs]` matrix."""

    def stored_matrix(self, theta: Theta, shape: Shape) -> tf.Tensor:
        """For a structure whose one weight is the whole matrix: that, with zeros under any mask."""
        (name,) = (name for name, v in self.variables(shape).items() if v.trainable)
        return tf.convert_to_tensor(theta[name])

    # Making a theta. These take and return NumPy arrays.

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        """A random `theta`, whose outputs have the variance of a dense layer's."""
        return {
            name: draw.variable(v) if v.trainable else np.zeros(v.shape, v.dtype)
            for name, v in self.variables(shape).items()
        }

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        """The `theta` closest to `matrix`, with any schedule at `step`."""
        start = self.init(shape, Draw(np.random.default_rng(0), float(np.std(matrix)) or 1.0))
        names = [name for name, v in self.variables(shape).items() if v.trainable]
        return fitting.least_squares(lambda t: self.to_dense(t, shape), start, names, matrix)

    def refit(self, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None) -> Arrays:
        """`from_dense` for a matrix that may have been pruned before."""
        return self.from_dense(matrix, shape)

    def unpruned(self, theta: Theta, shape: Shape) -> np.ndarray | None:
        """One flag a weight, or None for a structure that does not prune."""
        return None

    # Multiplying.

    @property
    def diagonal_count(self) -> int:
        return 1

    def diagonal_blocks(self, theta: Theta, shape: Shape) -> tf.Tensor:
        """The `diagonal_count` blocks outside which the matrix is zero: a convolution's groups."""
        return self.to_dense(theta, shape)[None]

    def operand(self, theta: Theta, shape: Shape) -> kernels.Operand | None:
        """The matrix as the native kernels read it, or None if they have no layout for it."""
        return None

    def einsum(self, theta: Theta, shape: Shape, transposed: bool) -> Product:
        """The product in stock ops."""
        product = _product_with_computed if tracing.exporting() else dense_product
        return product(self.to_dense(theta, shape), transposed)

    def choose_path(self, path: str, dtype: tf.DType) -> str:
        """The path that one product takes when `path` is asked for."""
        return paths.resolve(path, dtype)

    def product(self, theta: Theta, shape: Shape, path: str, transposed: bool = False) -> Product:
        """`x ↦ x W`, or `x Wᵀ`, on a resolved path. What depends on `theta` alone is done once."""
        if path == "einsum":
            return self.einsum(theta, shape, transposed)
        if path == "reference":
            return dense_product(self.to_dense(theta, shape), transposed)
        operand = self.operand(theta, shape) or kernels.dense(self.to_dense(theta, shape))
        return functools.partial(kernels.product, operand=operand, transposed=transposed)

    def apply(self, theta: Theta, x: tf.Tensor, shape: Shape, path: str = "auto") -> tf.Tensor:
        """`x[..., inputs] → y[..., outputs]`, differentiable in `x` and `theta`."""
        x = _checked(x, shape.inputs)
        return self.product(cast(theta, x.dtype), shape, self.choose_path(path, x.dtype))(x)

    def input_gradient(
        self, theta: Theta, dy: tf.Tensor, shape: Shape, path: str = "auto"
    ) -> tf.Tensor:
        """`dy[..., outputs] → dx[..., inputs]`."""
        dy = _checked(dy, shape.outputs)
        path = self.choose_path(path, dy.dtype)
        return self.product(cast(theta, dy.dtype), shape, path, transposed=True)(dy)

    def weight_gradient(
        self, theta: Theta, x: tf.Tensor, dy: tf.Tensor, shape: Shape, path: str = "auto"
    ) -> dict[str, tf.Tensor]:
        """The gradients of the trainable entries, summed over all leading axes of `x` and `dy`."""
        theta = cast(theta, dy.dtype)
        weights = {name: theta[name] for name, v in self.variables(shape).items() if v.trainable}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            y = self.apply(theta, x, shape, path)  # In a graph, nothing reads it: it never runs.
        return tape.gradient(y, weights, dy)

    def lookup(self, theta: Theta, ids: tf.Tensor, shape: Shape) -> tf.Tensor:
        """The rows `ids` of the matrix."""
        return tf.gather(self.to_dense(theta, shape), ids)

    # Training and shipping.

    def update(self, theta: Theta, step: Any, shape: Shape) -> dict[str, tf.Tensor]:
        """The entries of `theta` that may change at `step`, with their new values.

        A structure that follows a schedule keeps its place in an int32 entry named "step".
        """
        return {}

    def update_together(self, matrices: Sequence[Due]) -> list[dict[str, tf.Tensor]]:
        """`update` for all of a model's matrices that have this structure."""
        return [self.update(*matrix) for matrix in matrices]

    @property
    def needs_optimizer(self) -> bool:
        """If so, `update` also finds and may change the optimizer's state, as "w.0", "w.1", ..."""
        return False

    def target(self, step: int) -> float | None:
        """The sparsity that it should have at `step`, or None if it follows no such schedule."""
        return None

    def tap(self, theta: Theta, shape: Shape) -> Theta:
        """`theta` for one call of a layer: the same matrix, but with gradients for the probes."""
        return theta

    def shortfall(self, theta: Theta, shape: Shape) -> str | None:
        """How far an unfinished schedule has come, in words; None if there is nothing left."""
        return None

    def shortfalls(self, matrices: Sequence[tuple[Theta, Shape]]) -> list[str | None]:
        """`shortfall` for all of a model's matrices that have this structure."""
        return [self.shortfall(*matrix) for matrix in matrices]

    def freeze(self, theta: Theta, shape: Shape) -> tuple["Structure", Arrays]:
        """The structure and `theta` to ship: the same matrix, with no training state."""
        return self, arrays(theta)

    def for_export(self, theta: Theta, shape: Shape, format: str) -> tuple["Structure", Arrays]:
        """The same for a frozen matrix, in the form that suits "saved_model" or "tflite" best."""
        return self, arrays(theta)

    @property
    def stored_block(self) -> tuple[int, int] | None:
        """The shape of its blocks, if it stores only those kept."""
        return None

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        """`theta` as a file holds it."""
        return arrays(theta)

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        """The inverse of `encode`. Raises `ValueError` for arrays that `encode` cannot give."""
        return stored

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        count = sum(math.prod(v.shape) for v in self.variables(shape).values() if v.trainable)
        return Cost(count, sum(a.nbytes for a in self.encode(theta, shape).values()), count)

    def compact(self, theta: Arrays, shape: Shape) -> Compact | None:
        """The matrix as a report can measure it without `to_dense`, or None if there is no way."""
        return None


def checked_variables(structure: Structure, shape: Shape) -> dict[str, Variable]:
    """Raises, before anything is allocated, if the matrix does not fit or is too large."""
    variables = structure.variables(shape)
    check_stored(sum(math.prod(variable.shape) for variable in variables.values()), shape)
    return variables


def dense_product(matrix: tf.Tensor, transposed: bool) -> Product:
    return lambda x: einsum.contract("O,IO->I" if transposed else "I,IO->O", x, matrix)


def _product_with_computed(matrix: tf.Tensor, transposed: bool) -> Product:
    """`dense_product` as a batch of one product, for an export.

    Given a plain product with a matrix that is no constant, TFLite's converter may drop the
    activation that follows, without an error.
    """
    taken, given = matrix.shape[::-1] if transposed else matrix.shape

    def product(x: tf.Tensor) -> tf.Tensor:
        y = tf.matmul(tf.reshape(x, [1, -1, taken]), matrix[None], transpose_b=transposed)
        y = tf.reshape(y, tf.concat([tf.shape(x)[:-1], [given]], 0))
        y.set_shape([*x.shape[:-1], given])
        return y

    return product


def arrays(theta: Theta) -> Arrays:
    with tracing.eagerly():
        return {name: np.asarray(value) for name, value in theta.items()}


def _checked(x: Any, size: int) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    if not x.dtype.is_floating:
        raise ValueError(f"The input must be floating-point, got {x.dtype.name}; use tf.cast.")
    if not x.shape.rank or x.shape.rank > einsum.MAX_RANK or x.shape[-1] not in (None, size):
        raise ValueError(
            f"The input must have a known rank from 1 to {einsum.MAX_RANK} and a last axis of "
            f"{size}, got the shape {x.shape}."
        )
    x.set_shape([*x.shape[:-1], size])
    return x
