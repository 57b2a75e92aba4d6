"""The Elman cell."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from compressproj import kernels
from compressproj.core.shapes import Shape
from compressproj.core.theta import Tensors
from compressproj.layers.options import ActivationLike
from recurrent.cells.activations import Activation
from recurrent.cells.base import Cell, NativeStep, Step


class HiddenState(NamedTuple):
    h: tf.Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElmanCell(Cell):
    """An `ElmanCell` is the plain recurrent step: two products and an activation.

        h' = activation(x kernel + h recurrent_kernel + bias)

    The state is `(h,)`, and h is also the output, `[batch, hidden_dim]`.

    Args:
        input_dim: The number of features in each step's input.
        hidden_dim: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. The matrices are `kernel` and
            `recurrent_kernel`.
        use_bias: Whether the cell has a bias.
        zoneout: The probability that a unit of the state keeps its old value at a step of training.
            Outside training, each unit keeps that share of its old value.
        activation: Any activation that Keras accepts. The default is the sigmoid, as in Lingvo,
            whereas the layer `Elman` defaults to tanh.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> cell = rc.ElmanCell(4, 8, cp.BlockDiagonal(2), activation="tanh")
        >>> outputs, final = rc.unroll(cell, cell.init(), tf.ones([5, 2, 4]))
        >>> print(outputs.shape, final.h.shape)
        (5, 2, 8) (2, 8)
    """

    activation: ActivationLike = "sigmoid"

    def __post_init__(self) -> None:
        super().__post_init__()
        Activation.get(self.activation)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {
            "kernel": Shape(self.input_dim, self.hidden_dim),
            "recurrent_kernel": Shape(self.hidden_dim, self.hidden_dim),
        }

    @property
    def state_sizes(self) -> HiddenState:
        return HiddenState(self.hidden_dim)

    def native(self, constants: Tensors) -> NativeStep | str:
        activation = Activation.get(self.activation)
        if refusal := activation.refusal("activation"):
            return refusal
        bias = constants["bias"] if self.use_bias else tf.zeros([self.hidden_dim])
        return NativeStep(kernels.Gates("elman", str(activation.name)), bias)

    def step(
        self, step: Step, state0: HiddenState, projected: tf.Tensor
    ) -> tuple[HiddenState, Tensors]:
        activation = Activation.get(self.activation)
        z = projected + step.multiply("recurrent_kernel", state0.h)
        h = activation(z)
        return HiddenState(h), {"h": activation.saved(z, h)}

    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: HiddenState
    ) -> tuple[HiddenState, tf.Tensor, Tensors]:
        dz = Activation.get(self.activation).gradient(extras["h"], dstate1.h)
        return HiddenState(step.multiply("recurrent_kernel", dz)), dz, {}
