"""The LSTM cell, with and without an input."""

import dataclasses
from typing import ClassVar, Literal

import tensorflow as tf

from compressproj import kernels
from compressproj.core.shapes import Shape
from compressproj.core.values import whole_number
from recurrent.cells.base import NativeStep, Step, Tensors, Vector, self_contained
from recurrent.cells.gated import GatedCell, LSTMState
from recurrent.cells.normalization import EPSILON, Normalization, StepProduct


@self_contained
@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTMCell(GatedCell):
    """An LSTM, with the gates and options of `GatedCell`.

        m, c' = gates(x kernel + h recurrent_kernel + bias, c)
        h'    = m, or with `projection` the product of m and a matrix of that many columns

    `layer_norm=True` normalises `h recurrent_kernel`, gate by gate, with a gain and a bias.
    `layer_norm="gates"` normalises the sum of both products instead, with a gain, before the cell's
    bias is added. That is what Lingvo's `LayerNormalizedLSTMCellSimple` does.
    """

    projection: int | None = None
    layer_norm: bool | Literal["gates"] = False
    layer_norm_epsilon: float = EPSILON

    def __post_init__(self) -> None:
        if self.projection is not None:
            whole_number("projection", self.projection)
        if isinstance(self.layer_norm, str) and self.layer_norm != "gates":
            raise ValueError(f"layer_norm must be True, False or 'gates', got {self.layer_norm!r}.")
        if not self.layer_norm_epsilon > 0:
            raise ValueError(f"layer_norm_epsilon must be positive, got {self.layer_norm_epsilon}.")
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
        of_sum = self._gate_norm.vectors if self._gate_norm else {}
        return super().vectors | self._recurrent.vectors | of_sum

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
        epsilon = self.layer_norm_epsilon
        if self._gate_norm:
            return NativeStep(gates, bias, kernels.Norm(constants["gate_gain"], epsilon, True))
        if self.layer_norm:
            norm = kernels.Norm(constants["recurrent_gain"], epsilon, False)
            return NativeStep(gates, bias + constants["recurrent_bias"], norm)
        return NativeStep(gates, bias)

    def project(self, step: Step, x: tf.Tensor) -> tf.Tensor:
        if not self._gate_norm:
            return self.gate_inputs(step, x)
        if self.HOISTED:
            return step.multiply("kernel", x)
        return tf.zeros([*tf.unstack(tf.shape(x)[:2]), self.to_gates(1).outputs], x.dtype)

    def step(
        self, step: Step, state0: LSTMState, projected: tf.Tensor
    ) -> tuple[LSTMState, Tensors]:
        extras: Tensors = {}
        z = projected + self._recurrent.apply(step, state0.h, extras)
        if self._gate_norm:
            z = self._gate_norm.apply(step, z, extras) + self.bias(step.constants, z.dtype)
        m, c, gates = self.gate(step, z, state0.c)
        h = step.multiply("projection", m) if self.projection else m
        return LSTMState(h, c), extras | gates

    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: LSTMState
    ) -> tuple[LSTMState, tf.Tensor, Tensors]:
        dconstants: Tensors = {}
        dm = step.multiply("projection", dstate1.h) if self.projection else dstate1.h
        dz, dc0 = self.gate_gradient(step, extras, dm, dstate1.c)
        if self._gate_norm:
            dconstants["bias"] = tf.reduce_sum(dz, 0)
            dz = self._gate_norm.gradient(step, extras, dz, dconstants)
        dh0 = self._recurrent.gradient(step, extras, dz, dconstants)
        return LSTMState(dh0, dc0), dz, dconstants

    @property
    def _recurrent(self) -> StepProduct:
        shape = self.to_gates(self.state_sizes.h)
        normalized = bool(self.layer_norm) and not self._gate_norm
        return StepProduct(
            "recurrent", "recurrent_kernel", shape, normalized, self.layer_norm_epsilon
        )

    @property
    def _gate_norm(self) -> Normalization | None:
        if self.layer_norm != "gates":
            return None
        return Normalization("gate", self.to_gates(1), self.layer_norm_epsilon)


@self_contained
@dataclasses.dataclass(frozen=True)
class InputlessLSTMCell(LSTMCell):
    """An LSTM with no kernel: `unroll(cell, theta, steps=n, state0=...)` runs on from a state."""

    HOISTED: ClassVar[tuple[str, ...]] = ()

    input_dim: int = dataclasses.field(default=0, init=False)
