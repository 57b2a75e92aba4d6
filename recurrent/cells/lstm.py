"""The LSTM cell, with and without an input."""

import dataclasses
from typing import ClassVar

import tensorflow as tf

from compressproj import kernels
from compressproj.core.shapes import Shape
from compressproj.core.values import whole_number
from recurrent.cells.base import NativeStep, Step, Tensors, Vector, self_contained
from recurrent.cells.gated import GatedCell, LSTMState
from recurrent.cells.normalization import StepProduct


@self_contained
@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTMCell(GatedCell):
    """An LSTM, with the gates and options of `GatedCell`.

        m, c' = gates(x kernel + h recurrent_kernel + bias, c)
        h'    = m, or with `projection` the product of m and a matrix of that many columns

    `layer_norm` normalises `h recurrent_kernel`, gate by gate, with a gain and a bias.
    """

    projection: int | None = None
    layer_norm: bool = False

    def __post_init__(self) -> None:
        if self.projection is not None:
            whole_number("projection", self.projection)
        super().__post_init__()

    @property
    def shapes(self) -> dict[str, Shape]:
        shapes = {name: self.to_gates(self.input_dim) for name in self.HOISTED}
        shapes["recurrent_kernel"] = self._recurrent.shape
        if self.projection:
            shapes["projection"] = Shape(self.hidden_dim, self.projection)
        return shapes

    @property
    def vectors(self) -> dict[str, Vector]:
        return super().vectors | self._recurrent.vectors

    @property
    def state_sizes(self) -> LSTMState:
        return LSTMState(self.projection or self.hidden_dim, self.hidden_dim)

    def native(self, constants: Tensors) -> NativeStep | str:
        activations = self.activations()
        refusal = activations["f"].refusal("recurrent_activation", "sigmoid")
        refusal = refusal or activations["g"].refusal("activation", "tanh")
        if refusal:
            return refusal
        kind = "coupled lstm" if self.coupled_gates else "lstm"
        limits = (float(limit or 0) for limit in (self.cell_value_cap, self.gradient_clip))
        gates = kernels.Gates(kind, str(activations["squashed"].name), *limits)
        bias = self.bias(constants, tf.float32)
        if self.layer_norm:
            return NativeStep(
                gates, bias + constants["recurrent_bias"], constants["recurrent_gain"]
            )
        return NativeStep(gates, bias)

    def step(
        self, step: Step, state0: LSTMState, projected: tf.Tensor
    ) -> tuple[LSTMState, Tensors]:
        extras: Tensors = {}
        z = projected + self._recurrent.apply(step, state0.h, extras)
        m, c, gates = self.gate(step, z, state0.c)
        h = step.multiply("projection", m) if self.projection else m
        return LSTMState(h, c), extras | gates

    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: LSTMState
    ) -> tuple[LSTMState, tf.Tensor, Tensors]:
        dconstants: Tensors = {}
        dm = step.multiply("projection", dstate1.h) if self.projection else dstate1.h
        dz, dc0 = self.gate_gradient(step, extras, dm, dstate1.c)
        dh0 = self._recurrent.gradient(step, extras, dz, dconstants)
        return LSTMState(dh0, dc0), dz, dconstants

    @property
    def _recurrent(self) -> StepProduct:
        shape = self.to_gates(self.state_sizes.h)
        return StepProduct("recurrent", "recurrent_kernel", shape, self.layer_norm)


@self_contained
@dataclasses.dataclass(frozen=True)
class InputlessLSTMCell(LSTMCell):
    """An LSTM with no kernel: `unroll(cell, theta, steps=n, state0=...)` runs on from a state."""

    HOISTED: ClassVar[tuple[str, ...]] = ()

    input_dim: int = dataclasses.field(default=0, init=False)
