"""The multiplicative RNN and LSTM, with internal steps (Gray, Radford and Kingma, 2017)."""

import dataclasses
from typing import ClassVar

import numpy as np
import tensorflow as tf

from compressproj.core.checks import whole_number
from compressproj.core.shapes import Shape
from compressproj.core.theta import Tensors
from recurrent.cells.base import Cell, Step, Vector
from recurrent.cells.elman import HiddenState
from recurrent.cells.gated import GatedCell, LSTMState
from recurrent.cells.normalization import StepProduct


@dataclasses.dataclass(frozen=True, kw_only=True)
class InternalSteps(Cell):
    """From h to u, with `m = x m_kernel + m_bias` and `a = x a_kernel + a_bias`:

        u = P₀(h) · m        u = relu(P₁(u) + a)        u = relu(Pₖ(u))  for k ≥ 2

    There are `internal_steps` matrices P, or one under `share_steps`. `layer_norm` normalises each
    recurrent product. With `input_units`, m and a are that narrow, and touch evenly spaced units.
    """

    HOISTED: ClassVar[tuple[str, ...]] = ("kernel", "m_kernel", "a_kernel")

    internal_steps: int = 2
    share_steps: bool = False
    input_units: int | None = None
    layer_norm: bool = False

    def __post_init__(self) -> None:
        whole_number("internal_steps", self.internal_steps, minimum=2)
        given = self.input_units
        if given is not None and whole_number("input_units", given) > self.hidden_dim:
            raise ValueError(f"input_units can be at most {self.hidden_dim}, got {given}.")
        super().__post_init__()

    @property
    def internal_shapes(self) -> dict[str, Shape]:
        inputs = Shape(self.input_dim, self.input_units or self.hidden_dim)
        return {"m_kernel": inputs, "a_kernel": inputs} | {p.matrix: p.shape for p in self._steps}

    @property
    def internal_vectors(self) -> dict[str, Vector]:
        size = (self.input_units or self.hidden_dim,)
        biases = {"m_bias": Vector(size, 1.0), "a_bias": Vector(size)} if self.use_bias else {}
        return biases | {name: v for p in self._steps for name, v in p.vectors.items()}

    def internal_inputs(self, step: Step, x: tf.Tensor) -> Tensors:
        """m and a for all units: those that the input does not touch get 1 and 0."""
        terms = {}
        for name, untouched in (("m", 1), ("a", 0)):
            term = step.multiply(f"{name}_kernel", x)
            if self.use_bias:
                term += step.constants[f"{name}_bias"]
            if narrow := self.input_units:
                sources = np.full(self.hidden_dim, narrow)
                sources[np.arange(narrow) * self.hidden_dim // narrow] = np.arange(narrow)
                padded = tf.pad(term, [(0, 0), (0, 0), (0, 1)], constant_values=untouched)
                term = tf.gather(padded, sources, axis=2)
            terms[name] = term
        return terms

    def internal(self, step: Step, h0: tf.Tensor, terms: Tensors) -> tuple[tf.Tensor, Tensors]:
        (first, *others), extras = self._steps, {"m": terms["m"]}
        extras["product"] = first.apply(step, h0, extras)
        u = extras["product"] * terms["m"]
        for product in others:
            y = product.apply(step, u, extras)
            u = extras[product.name] = tf.nn.relu(y + terms["a"] if product is others[0] else y)
        return u, extras

    def internal_gradient(
        self, step: Step, extras: Tensors, du: tf.Tensor, dconstants: Tensors
    ) -> tuple[tf.Tensor, Tensors]:
        """Returns dh0, and the gradients of m and a."""
        first, *others = self._steps
        for product in reversed(others):
            dy = tf.where(extras[product.name] > 0, du, tf.zeros_like(du))
            du = product.gradient(step, extras, dy, dconstants)
        dh0 = first.gradient(step, extras, du * extras["m"], dconstants)
        return dh0, {"m": du * extras["product"], "a": dy}

    @property
    def _steps(self) -> list[StepProduct]:
        shape = Shape(self.hidden_dim, self.hidden_dim)
        names = [f"internal_{k}" for k in range(self.internal_steps)]
        return [
            StepProduct(name, "internal" if self.share_steps else name, shape, self.layer_norm)
            for name in names
        ]


@dataclasses.dataclass(frozen=True)
class MultiplicativeRNNCell(InternalSteps):
    """A `MultiplicativeRNNCell` is a recurrent step in which the input scales the state's product.

    The step is several products deep, as in Gray, Radford and Kingma (2017). With
    `m = x m_kernel + m_bias`, `a = x a_kernel + a_bias`, and Pₖ for the product with the k-th
    internal matrix:

        u  = P₀(h) · m
        u  = relu(P₁(u) + a)
        u  = relu(Pₖ(u))  for each k from 2 to internal_steps − 1
        h' = u

    The state is `(h,)`, and h is also the output, `[batch, hidden_dim]`.

    Args:
        input_dim: The number of features in each step's input.
        hidden_dim: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. The matrices are `m_kernel`, `a_kernel`,
            `internal_0`, `internal_1` and so on.
        use_bias: Whether the cell has `m_bias` and `a_bias`.
        zoneout: The probability that a unit of the state keeps its old value at a step of training.
            Outside training, each unit keeps that share of its old value.
        internal_steps: The number of products with a matrix P in each step, at least 2.
        share_steps: Whether all those products use one matrix, which is then named `internal`.
        input_units: If given, m and a have only this many units, at most `hidden_dim`, and touch
            evenly spaced units of u.
        layer_norm: Whether each product P is normalised, with a gain and a bias of its own.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> cell = rc.MultiplicativeRNNCell(4, 8, internal_steps=3)
        >>> list(cell.shapes)
        ['m_kernel', 'a_kernel', 'internal_0', 'internal_1', 'internal_2']
        >>> outputs, final = rc.unroll(cell, cell.init(), tf.ones([5, 2, 4]))
        >>> print(outputs.shape)
        (5, 2, 8)
    """

    BIAS: ClassVar[str] = "a_bias"

    @property
    def shapes(self) -> dict[str, Shape]:
        return self.internal_shapes

    @property
    def vectors(self) -> dict[str, Vector]:
        return self.internal_vectors

    @property
    def state_sizes(self) -> HiddenState:
        return HiddenState(self.hidden_dim)

    def project(self, step: Step, x: tf.Tensor) -> Tensors:
        return self.internal_inputs(step, x)

    def step(
        self, step: Step, state0: HiddenState, projected: Tensors
    ) -> tuple[HiddenState, Tensors]:
        u, extras = self.internal(step, state0.h, projected)
        return HiddenState(u), extras

    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: HiddenState
    ) -> tuple[HiddenState, Tensors, Tensors]:
        dconstants: Tensors = {}
        dh0, dterms = self.internal_gradient(step, extras, dstate1.h, dconstants)
        return HiddenState(dh0), dterms, dconstants


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiplicativeLSTMCell(InternalSteps, GatedCell):
    """A `MultiplicativeLSTMCell` is an LSTM step whose gates read h through a multiplicative step.

    The cell computes u from h and x as `MultiplicativeRNNCell` does, and passes it to the gates of
    `LSTMCell`:

        h', c' = gates(u recurrent_kernel + x kernel + bias, c)

    The state is `(h, c)`, and the output is h, `[batch, hidden_dim]`.

    Args:
        input_dim: The number of features in each step's input.
        hidden_dim: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure. A
            matrix that the dict leaves out is dense. The matrices are `kernel`, `recurrent_kernel`
            and those of `MultiplicativeRNNCell`.
        use_bias: Whether the cell has `bias`, `m_bias` and `a_bias`.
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
        internal_steps: The number of products with a matrix P in each step, at least 2.
        share_steps: Whether all those products use one matrix, which is then named `internal`.
        input_units: If given, m and a have only this many units, at most `hidden_dim`, and touch
            evenly spaced units of u.
        layer_norm: Whether each internal product and `u recurrent_kernel` are normalised, each with
            a gain and a bias of its own.
        input_to_gates: Whether x enters the gates directly. If not, there is no `kernel`, and x
            reaches the gates through u alone.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> cell = rc.MultiplicativeLSTMCell(4, 8, share_steps=True, input_to_gates=False)
        >>> list(cell.shapes)
        ['recurrent_kernel', 'm_kernel', 'a_kernel', 'internal']
        >>> outputs, final = rc.unroll(cell, cell.init(), tf.ones([5, 2, 4]))
        >>> print(outputs.shape, final.c.shape)
        (5, 2, 8) (2, 8)
    """

    input_to_gates: bool = True

    @property
    def shapes(self) -> dict[str, Shape]:
        kernel = {"kernel": self.to_gates(self.input_dim)} if self.input_to_gates else {}
        return kernel | {"recurrent_kernel": self._recurrent.shape} | self.internal_shapes

    @property
    def vectors(self) -> dict[str, Vector]:
        return super().vectors | self._recurrent.vectors | self.internal_vectors

    @property
    def state_sizes(self) -> LSTMState:
        return LSTMState(self.hidden_dim, self.hidden_dim)

    def project(self, step: Step, x: tf.Tensor) -> Tensors:
        return self.internal_inputs(step, x) | {"z": self.gate_inputs(step, x)}

    def step(self, step: Step, state0: LSTMState, projected: Tensors) -> tuple[LSTMState, Tensors]:
        u, extras = self.internal(step, state0.h, projected)
        z = projected["z"] + self._recurrent.apply(step, u, extras)
        h, c, gates = self.gate(step, z, state0.c)
        return LSTMState(h, c), extras | gates

    def step_gradient(
        self, step: Step, extras: Tensors, dstate1: LSTMState
    ) -> tuple[LSTMState, Tensors, Tensors]:
        dconstants: Tensors = {}
        dz, dc0 = self.gate_gradient(step, extras, dstate1.h, dstate1.c)
        du = self._recurrent.gradient(step, extras, dz, dconstants)
        dh0, dterms = self.internal_gradient(step, extras, du, dconstants)
        return LSTMState(dh0, dc0), dterms | {"z": dz}, dconstants

    @property
    def _recurrent(self) -> StepProduct:
        shape = self.to_gates(self.hidden_dim)
        return StepProduct("recurrent", "recurrent_kernel", shape, self.layer_norm)
