"""The LSTM cell, with and without an input."""

import dataclasses
from typing import ClassVar, Literal

import tensorflow as tf

from compressproj import kernels
from compressproj.core.checks import whole_number
from compressproj.core.shapes import Shape
from compressproj.core.theta import Tensors
from recurrent.cells.base import NativeStep, Step, Vector
from recurrent.cells.gated import GatedCell, LSTMState
from recurrent.cells.normalization import EPSILON, Normalization, StepProduct


@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTMCell(GatedCell):
    """An `LSTMCell` is one step of a long short-term memory, with Keras' and Lingvo's options.

    The input gate i, forget gate f, candidate g and output gate o are in Keras' order:

        i, f, g, o = split(x kernel + h recurrent_kernel + bias)
        c' = σ(f + forget_gate_bias) · c + σ(i) · dropout(tanh(g)), clipped to ±cell_value_cap
        m  = σ(o) · tanh(c'), or σ(o) · c' without output_nonlinearity
        h' = m, or m projection if there is a projection

    The state is `(h, c)`. The output is h, `[batch, hidden_dim]` or `[batch, projection]`.

    Args:
        input_dim: The number of features in each step's input.
        hidden_dim: The number of units, which is the size of the cell state c.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. The matrices are `kernel`, `recurrent_kernel`
            and, if there is one, `projection`.
        use_bias: Whether the cell has a bias.
        zoneout: The probability that a unit of the state keeps its old value at a step of training.
            Outside training, each unit keeps that share of its old value.
        activation: The activation of the candidate g and of the cell state, in place of tanh.
        recurrent_activation: The activation of the gates, in place of the sigmoid σ.
        forget_gate_bias: A constant that is added to the forget gate before its activation.
        cell_value_cap: If given, the cell state c is clipped to ± this value.
        output_nonlinearity: Whether c passes through `activation` on its way to the output.
        coupled_gates: Whether 1 − σ(f) takes the place of the input gate, which leaves three gates.
        update_dropout: The rate of the dropout on the candidate g, with a new mask at each step.
        gradient_clip: If given, the gradient of the gates' pre-activations is clipped to ± this
            value at every step, before any use.
        projection: If given, the size of h, which is then the product of m and a further matrix.
        layer_norm: True normalises `h recurrent_kernel`, gate by gate, with a gain and a bias.
            `"gates"` normalises the whole sum of the products instead, with a gain, before the
            cell's bias is added. Lingvo's `LayerNormalizedLSTMCellSimple` does the latter.
        layer_norm_epsilon: The number that layer normalisation adds to the variance.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> cell = rc.LSTMCell(4, 8, {"recurrent_kernel": cp.Pruned(0.5)}, projection=3)
        >>> outputs, final = rc.unroll(cell, cell.init(), tf.ones([5, 2, 4]))
        >>> print(outputs.shape, final.h.shape, final.c.shape)
        (5, 2, 3) (2, 3) (2, 8)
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


@dataclasses.dataclass(frozen=True)
class InputlessLSTMCell(LSTMCell):
    """An `InputlessLSTMCell` is an LSTM step that reads no input, and so runs on from a state.

    The equations are those of `LSTMCell` without the term `x kernel`, and the state is `(h, c)`.
    Give `unroll` a number of `steps` and a `state0` in place of `x`.

    Args:
        hidden_dim: The number of units, which is the size of the cell state c.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. The matrices are `recurrent_kernel` and, if
            there is one, `projection`.
        use_bias: Whether the cell has a bias.
        zoneout: The probability that a unit of the state keeps its old value at a step of training.
            Outside training, each unit keeps that share of its old value.
        activation: The activation of the candidate g and of the cell state, in place of tanh.
        recurrent_activation: The activation of the gates, in place of the sigmoid σ.
        forget_gate_bias: A constant that is added to the forget gate before its activation.
        cell_value_cap: If given, the cell state c is clipped to ± this value.
        output_nonlinearity: Whether c passes through `activation` on its way to the output.
        coupled_gates: Whether 1 − σ(f) takes the place of the input gate, which leaves three gates.
        update_dropout: The rate of the dropout on the candidate g, with a new mask at each step.
        gradient_clip: If given, the gradient of the gates' pre-activations is clipped to ± this
            value at every step, before any use.
        projection: If given, the size of h, which is then the product of m and a further matrix.
        layer_norm: True normalises `h recurrent_kernel`, gate by gate, with a gain and a bias.
            `"gates"` normalises the whole sum of the products instead, with a gain, before the
            cell's bias is added. Lingvo's `LayerNormalizedLSTMCellSimple` does the latter.
        layer_norm_epsilon: The number that layer normalisation adds to the variance.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> cell = rc.InputlessLSTMCell(8)
        >>> state0 = (tf.ones([2, 8]), tf.zeros([2, 8]))
        >>> outputs, final = rc.unroll(cell, cell.init(), steps=5, state0=state0)
        >>> print(outputs.shape)
        (5, 2, 8)
    """

    HOISTED: ClassVar[tuple[str, ...]] = ()

    input_dim: int = dataclasses.field(default=0, init=False)
