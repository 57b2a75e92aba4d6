"""What `unroll` needs to know about a cell."""

import abc
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.matrices import Matrix, arrange, prefixed, updates
from compressproj.structures.base import Draw, Product, Shape, Theta
from compressproj.values import whole_number

State = Any  # a named tuple of [batch, size] tensors, whose first field is the output
Tensors = dict[str, tf.Tensor]


class StepGradient(NamedTuple):
    dstate0: State
    dinput: tf.Tensor  # of the projected input
    dproducts: Tensors  # of each product's result, by the name of its matrix


class Cell(abc.ABC):
    """An immutable description of one step. Its weights are in a flat `theta`.

    The matrix "kernel" projects the input, and is applied with the bias to all steps before the
    loop. A step multiplies once by each of the other matrices.
    """

    input_dim: int
    hidden_dim: int
    structure: Any
    use_bias: bool

    @property
    @abc.abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """The sizes of each matrix, by name."""

    @property
    @abc.abstractmethod
    def state_sizes(self) -> State:
        """The state's named tuple, holding the size of each field."""

    @abc.abstractmethod
    def step(
        self, products: Mapping[str, Product], state0: State, projected: tf.Tensor
    ) -> tuple[State, Tensors]:
        """The next state, and extras. Under a matrix's name they hold what it was multiplied by."""

    @abc.abstractmethod
    def step_gradient(
        self, transposed: Mapping[str, Product], extras: Tensors, dstate1: State
    ) -> StepGradient:
        """The gradient of `step`. The driver turns `dproducts` into weight gradients."""

    @property
    def gates(self) -> kernels.Gates | None:
        """The native loop's description of the step, or None if it has none for this cell."""
        return None

    @functools.cached_property
    def matrices(self) -> dict[str, Matrix]:
        return arrange(self.structure, self.shapes)

    def init(self, seed: int = 0) -> Tensors:
        """A new `theta`: matrices with Glorot's variance, and a bias of zeros."""
        rng, theta = np.random.default_rng(seed), {}
        for name, (structure, shape) in self.matrices.items():
            stddev = math.sqrt(2 / (shape.inputs + shape.outputs))
            theta |= prefixed(name, structure.init(shape, Draw(rng, stddev)))
        if self.use_bias:
            theta["bias"] = np.zeros(self.matrices["kernel"].shape.outputs, np.float32)
        return {key: tf.constant(value) for key, value in theta.items()}

    def update(self, theta: Theta, step: Any) -> dict[str, Any]:
        """`theta` with its schedules advanced to `step`."""
        for structure, shape in self.matrices.values():
            if any(variable.probe for variable in structure.variables(shape).values()):
                raise ValueError(f"{structure} needs a layer to keep its gradient; use cp.update.")
        return dict(theta) | updates([(self.matrices, theta, tf.convert_to_tensor(step))])[0]

    def bias(self, theta: Theta, dtype: tf.DType) -> tf.Tensor:
        """What is added to the projected input."""
        if self.use_bias:
            return theta["bias"]
        return tf.zeros([self.matrices["kernel"].shape.outputs], dtype)

    def _check(self) -> None:
        """Raises at once for sizes that a structure cannot take."""
        whole_number("input_dim", self.input_dim)
        whole_number("hidden_dim", self.hidden_dim)
        for structure, shape in self.matrices.values():
            structure.variables(shape)
