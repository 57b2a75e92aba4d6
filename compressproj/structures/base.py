"""The structure interface: how a matrix is stored and multiplied."""

import abc
import dataclasses
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from compressproj.backend import einsum, paths
from compressproj.backend.einsum import Product
from compressproj.compat import tracing
from compressproj.compat.tracing import arrays
from compressproj.core.checks import check_stored
from compressproj.core.parsable import Parsable
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Number, TensorLike, Tensors, Theta, Variable, cast
from compressproj.structures import fitting
from compressproj.structures.compact import Compact
from compressproj.structures.objective import Objective
from compressproj.structures.stages import DenseStage
from compressproj.structures.stages.base import (
    Chain,
    chain_multiply_adds,
    chain_rows,
    composed,
    native_product,
)

# The members that give the matrix, or its products, without calling `to_dense`.
_SHORTCUTS = ("stages", "product", "freeze", "compact", "calibrated")


class Cost(NamedTuple):
    parameters: int  # the weights that matter
    stored_bytes: int  # in a file, indices included
    multiply_adds: int  # for one input vector


@dataclasses.dataclass(frozen=True, repr=False)
class Structure(Parsable, abc.ABC):
    """A structure says how a matrix is stored and multiplied. Subclass this to add your own.

    A structure is an immutable value that owns no variables and knows no sizes. Its methods are
    given the sizes as a `Shape`, and the weights as `theta`, a dict from names to tensors.

    A subclass is a frozen dataclass that defines `variables` and `to_dense`. The other methods
    follow from those two. Define `stages` too for fast products, and `from_dense` if the fit to a
    dense matrix has a closed form. `cp.testing.check_structure` tests the result.

    Examples:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True, repr=False)
        ... class EqualRows(cp.Structure):
        ...     def variables(self, shape):
        ...         return {"row": cp.Variable((1, shape.outputs))}
        ...
        ...     def to_dense(self, theta, shape):
        ...         return tf.tile(theta["row"], [shape.inputs, 1])
        >>> cp.ProjectionLayer(4, EqualRows(), input_dim=8, use_bias=False).count_params()
        4
    """

    def __init_subclass__(cls) -> None:
        """A subclass with its own `to_dense` gives up the shortcuts that it would inherit."""

        def place(name: str) -> int:
            """Where in the order of bases `name` is defined; a lower number is a newer class."""
            return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))

        for name in _SHORTCUTS:
            if place("to_dense") < place(name) < cls.__mro__.index(Structure):
                setattr(cls, name, vars(Structure)[name])

    @abc.abstractmethod
    def variables(self, shape: Shape) -> dict[str, Variable]:
        """Describes the tensors that the structure stores for a matrix of the given sizes.

        Args:
            shape: The sizes of the matrix.

        Returns:
            A dict from each key of `theta` to its `Variable`.

        Raises:
            ValueError: If the structure does not fit these sizes.
        """

    @abc.abstractmethod
    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        """Computes the dense matrix that `theta` stands for.

        Write this in differentiable TensorFlow ops, since the default products and fits use it.

        Args:
            theta: The tensors that `variables` describes, by name.
            shape: The sizes of the matrix.

        Returns:
            The matrix, `[inputs, outputs]`.
        """

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        """Gives the same matrix as a chain of `cp.stages`, so that products need not form it.

        The native and einsum paths, the exports and the count of multiply-adds follow the chain.
        With no stages, which is the default, each product forms the whole matrix first.

        Args:
            theta: The tensors that `variables` describes, by name.
            shape: The sizes of the matrix.

        Returns:
            A tuple of stages, in the order in which an input passes through them. The first takes
                `shape.inputs` values, and the last gives `shape.outputs`.
        """
        return ()

    # Making a theta. These take and return NumPy arrays.

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        """A random `theta`, whose outputs have the variance of a dense layer's."""
        return {
            name: draw.variable(v) if v.trainable else np.zeros(v.shape, v.dtype)
            for name, v in self.variables(shape).items()
        }

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        """Finds the `theta` whose matrix is closest to a dense one.

        The default searches for a local minimum of the squared error. Override it where the fit has
        a closed form.

        Args:
            matrix: The NumPy array to fit, `[inputs, outputs]`.
            shape: The sizes of the matrix.
            step: The training step at which the structure's schedule, if it has one, should stand.

        Returns:
            A dict with a NumPy array for each entry of `variables`.
        """
        start = self.init(shape, Draw(np.random.default_rng(0), float(np.std(matrix)) or 1.0))
        names = [name for name, v in self.variables(shape).items() if v.trainable]
        return fitting.least_squares(lambda t: self.to_dense(t, shape), start, names, matrix)

    def calibrated(self, theta: Arrays, shape: Shape, objective: Objective) -> Arrays:
        """Improves the `theta` of `from_dense`, so that the outputs on real inputs are closest."""
        names = [name for name, v in self.variables(shape).items() if v.trainable]
        return fitting.whitened(lambda t: self.to_dense(t, shape), theta, names, objective)

    # Multiplying. A subclass overrides `product` at most, since the others are built on that.

    def product(self, theta: Theta, shape: Shape, path: str, transposed: bool = False) -> Product:
        """Prepares a function that multiplies its input by the matrix W.

        Work that depends on `theta` alone is done once, here, and not on each call of the function.
        Override this method only for a product that `stages` cannot express.

        Args:
            theta: The tensors that `variables` describes, by name.
            shape: The sizes of the matrix.
            path: How to multiply: `"native"` with the C++ kernels, `"einsum"` with stock ops, or
                `"reference"` through `to_dense`. A layer has already resolved `"auto"`.
            transposed: Whether to compute `x Wᵀ` in place of `x W`.

        Returns:
            A function from `[..., inputs]` to `[..., outputs]`, or the other way if `transposed`.
        """
        chain = () if path == "reference" else self.stages(theta, shape)
        if path == "native":
            return native_product(chain or (DenseStage(self.to_dense(theta, shape)),), transposed)
        if chain:
            return composed([stage.einsum(transposed) for stage in chain], transposed)
        return einsum.computed_product(self.to_dense(theta, shape), transposed)

    def apply(
        self, theta: Theta, x: tf.Tensor, shape: Shape, path: str = "auto", transposed: bool = False
    ) -> tf.Tensor:
        """`x W`, or `x Wᵀ`, on the last axis of `x`. It is differentiable in `x` and `theta`."""
        x = _checked(x, shape.outputs if transposed else shape.inputs)
        path = paths.resolve(path, x.dtype)
        if path == "native":  # It computes in float32, also for inputs of 16 bits.
            multiply = self.product(tracing.in_float32(theta), shape, path, transposed)
            return tf.cast(multiply(tf.cast(x, tf.float32)), x.dtype)
        multiply = self.product(cast(theta, x.dtype), shape, path, transposed)
        return tf.cast(multiply(x), x.dtype)

    def input_gradient(
        self, theta: Theta, dy: tf.Tensor, shape: Shape, path: str = "auto"
    ) -> tf.Tensor:
        """`dy[..., outputs] → dx[..., inputs]`."""
        return self.apply(theta, dy, shape, path, transposed=True)

    def weight_gradient(
        self, theta: Theta, x: tf.Tensor, dy: tf.Tensor, shape: Shape, path: str = "auto"
    ) -> Tensors:
        """The gradients of the trainable entries, summed over all leading axes of `x` and `dy`."""
        theta = cast(theta, dy.dtype)
        weights = {name: theta[name] for name, v in self.variables(shape).items() if v.trainable}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            y = self.apply(theta, x, shape, path)  # In a graph, nothing reads it: it never runs.
        return tape.gradient(y, weights, dy)

    def lookup(self, theta: Theta, ids: tf.Tensor, shape: Shape) -> tf.Tensor:
        """The rows `ids` of the matrix."""
        rows = chain_rows(self.stages(theta, shape), ids)
        return tf.gather(self.to_dense(theta, shape), ids) if rows is None else rows

    # Training and shipping.

    def tap(self, theta: Theta, shape: Shape) -> Theta:
        """`theta` for one call of a layer: the same matrix, but with gradients for the probes."""
        return theta

    def fan_in(self, theta: Theta, shape: Shape, key: str) -> Number:
        """How many weights of the entry `key` one output sums. By default, it holds matrices."""
        sizes = self.variables(shape)[key].shape
        return sizes[-2] if len(sizes) > 1 else 1

    def update(self, theta: Theta, step: int | tf.Tensor, shape: Shape) -> Tensors:
        """The entries of `theta` that may change at `step`, with their new values.

        A structure that follows a schedule keeps its place in an int64 entry of the role "step".
        """
        return {}

    @property
    def restarts_weights(self) -> bool:
        """Whether an update may hold a `Restart`, which takes an optimizer to carry out."""
        return False

    @property
    def observes_every_step(self) -> bool:
        """Whether the structure loses something when a training step passes with no update."""
        return False

    def freeze(self, theta: Theta, shape: Shape) -> tuple["Structure", Arrays]:
        """The structure and `theta` to ship: the same matrix, with no training state."""
        return self, arrays(theta)

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        """`theta` as a file holds it."""
        return arrays(theta)

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        """The inverse of `encode`. Raises `ValueError` for arrays that `encode` cannot give."""
        return stored

    def scale_owners(self, stored: Arrays, shape: Shape) -> Arrays:
        """For each array of `encode` that int8 may round, the number of each entry's scale.

        The numbers broadcast to the array. By default a weight's last two axes are a matrix, and
        each of its outputs has a scale.
        """
        sizes = {
            key: (*v.shape[:-2], 1, v.shape[-1])
            for key, v in self.variables(shape).items()
            if v.trainable and len(v.shape) > 1 and key in stored and stored[key].shape == v.shape
        }
        return {key: np.arange(math.prod(own)).reshape(own) for key, own in sizes.items()}

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        """What the matrix costs. With no stages to count, each weight is taken to be used once."""
        count = sum(math.prod(v.shape) for v in self.variables(shape).values() if v.trainable)
        stored_bytes = sum(array.nbytes for array in self.encode(theta, shape).values())
        chain = self.stages(theta, shape)
        return Cost(count, stored_bytes, chain_multiply_adds(chain) if chain else count)

    def compact(self, theta: Arrays, shape: Shape) -> Compact | None:
        """The matrix as a report can measure it without `to_dense`, or None if there is no way."""
        return None


@dataclasses.dataclass(frozen=True, repr=False)
class Pruning(Structure):
    """A structure that may leave weights out. A later fit then respects what was left out."""

    @abc.abstractmethod
    def unpruned(self, theta: Theta, shape: Shape) -> np.ndarray | None:
        """One flag a weight, or None if this matrix leaves none out."""

    @abc.abstractmethod
    def refit(self, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None) -> Arrays:
        """`from_dense` for a matrix of which only the weights `unpruned` are left."""

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        return self.refit(matrix, shape, None)

    def emptied_on_purpose(self, shape: Shape) -> list[int]:
        """The gates that a report does not flag if they have no weights: the user chose that."""
        return []


def checked_variables(structure: Structure, shape: Shape) -> dict[str, Variable]:
    """Raises, before anything is allocated, if the matrix does not fit or is too large."""
    variables = structure.variables(shape)
    check_stored(sum(math.prod(variable.shape) for variable in variables.values()), shape)
    return variables


def _checked(x: TensorLike, size: int) -> tf.Tensor:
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
