"""The Elman cell."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from compressproj import kernels
from compressproj.core.shapes import Shape
from recurrent.cells.activations import Activation, ActivationLike
from recurrent.cells.base import Cell, NativeStep, Step, Tensors, self_contained


class HiddenState(NamedTuple):
    h: tf.Tensor


@self_contained
@dataclasses.dataclass(frozen=True, kw_only=True)
class ElmanCell(Cell):
    """`h' = activation(x kernel + h recurrent_kernel + bias)`, with Lingvo's sigmoid by default."""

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
