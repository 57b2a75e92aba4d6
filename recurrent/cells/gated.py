"""The gates of an LSTM, which the plain, multiplicative and attention cells share."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core.checks import fraction
from compressproj.core.shapes import Shape
from compressproj.core.theta import Tensors
from compressproj.layers.options import ActivationLike
from recurrent.cells.activations import Activation
from recurrent.cells.base import Cell, Projected, Step, Vector


class LSTMState(NamedTuple):
    h: tf.Tensor
    c: tf.Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedCell(Cell):
    """From pre-activations in Keras' order to the new c and the output m.

        c' = σ(f + forget_gate_bias) · c + σ(i) · dropout(tanh(g)), clipped to ±cell_value_cap
        m  = σ(o) · tanh(c'), or σ(o) · c' without output_nonlinearity

    `activation` stands for tanh and `recurrent_activation` for σ. With `coupled_gates` there is no
    i, and 1 − σ(f) takes its place. `update_dropout` is the rate of the dropout on g.
    `gradient_clip` clips the gradient of the pre-activations at every step, before any use.
    """

    STEP_METHODS: ClassVar[tuple[str, ...]] = (
        *Cell.STEP_METHODS,
        *("gate_inputs", "gate", "gate_gradient"),
    )

    activation: ActivationLike = "tanh"
    recurrent_activation: ActivationLike = "sigmoid"
    forget_gate_bias: float = 0.0
    cell_value_cap: float | None = None
    output_nonlinearity: bool = True
    coupled_gates: bool = False
    update_dropout: float = 0.0
    gradient_clip: float | None = None

    def __post_init__(self) -> None:
        for name in ("cell_value_cap", "gradient_clip"):
            limit = getattr(self, name)
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} must be positive or None, got {limit}.")
        fraction("update_dropout", self.update_dropout)
        super().__post_init__()
        self.activations()

    @property
    def gate_names(self) -> str:
        return "fgo" if self.coupled_gates else "ifgo"

    @property
    def gate_titles(self) -> tuple[str, ...]:
        titles = {"i": "input", "f": "forget", "g": "candidate", "o": "output"}
        return tuple(titles[name] for name in self.gate_names)

    def to_gates(self, inputs: int) -> Shape:
        gates = len(self.gate_names)
        return Shape(inputs, gates * self.hidden_dim, gates)

    @property
    def vectors(self) -> dict[str, Vector]:
        return {"bias": Vector((self.to_gates(1).outputs,))} if self.use_bias else {}

    @property
    def dropouts(self) -> dict[str, tuple[int, float]]:
        return {"update": (self.hidden_dim, self.update_dropout)} if self.update_dropout else {}

    def bias(self, constants: Tensors, dtype: tf.DType) -> tf.Tensor:
        offsets = [float(self.forget_gate_bias) * (name == "f") for name in self.gate_names]
        fixed = tf.cast(np.repeat(offsets, self.hidden_dim), dtype)
        return constants["bias"] + fixed if self.use_bias else fixed

    def gate_inputs(self, step: Step, x: tf.Tensor) -> tf.Tensor:
        """The bias, plus the input's term if the cell has a kernel."""
        bias = self.bias(step.constants, x.dtype)
        if "kernel" in self.shapes:
            return step.multiply("kernel", x) + bias
        return tf.zeros([*tf.unstack(tf.shape(x)[:2]), bias.shape[0]], x.dtype) + bias

    def project(self, step: Step, x: tf.Tensor) -> Projected:
        return self.gate_inputs(step, x)

    def gate(self, step: Step, z: tf.Tensor, c0: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
        """Returns m, c and extras."""
        activations, extras = self.activations(), {"c0": c0}

        def activate(name: str, x: tf.Tensor) -> tf.Tensor:
            y = activations[name](x)
            extras[name] = activations[name].saved(x, y)
            return y

        if self.gradient_clip:
            z = _with_clipped_gradient(z, self.gradient_clip)
        *i, f, g, o = map(activate, self.gate_names, tf.split(z, len(self.gate_names), -1))
        c = f * c0 + (i[0] if i else 1 - f) * step.dropout("update", g)
        if cap := self.cell_value_cap:
            c = tf.clip_by_value(c, -cap, cap)
        return o * activate("squashed", c), c, extras

    def gate_gradient(
        self, step: Step, extras: Tensors, dm: tf.Tensor, dc: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns dz and dc0."""
        activations, c0 = self.activations(), extras["c0"]
        *given, f, g, o, squashed = (a.restore(extras[name]) for name, a in activations.items())
        i, update = given[0] if given else 1 - f, step.dropout("update", g)

        def back(name: str, dy: tf.Tensor) -> tf.Tensor:
            return activations[name].gradient(extras[name], dy)

        dc += back("squashed", dm * o)
        if cap := self.cell_value_cap:
            dc = tf.where(tf.abs(f * c0 + i * update) > cap, tf.zeros_like(dc), dc)
        di, df, dg, do = dc * update, dc * c0, step.dropout("update", dc * i), dm * squashed
        dgates = (df - di, dg, do) if self.coupled_gates else (di, df, dg, do)
        dz = tf.concat(list(map(back, self.gate_names, dgates)), -1)
        if clip := self.gradient_clip:
            dz = tf.clip_by_value(dz, -clip, clip)
        return dz, dc * f

    def activations(self) -> dict[str, Activation]:
        gate, update = Activation.get(self.recurrent_activation), Activation.get(self.activation)
        squash = update if self.output_nonlinearity else Activation.get("linear")
        return {n: update if n == "g" else gate for n in self.gate_names} | {"squashed": squash}


def _with_clipped_gradient(z: tf.Tensor, clip: float) -> tf.Tensor:
    """The reference path takes its gradient by autodiff, which this function tells to clip."""

    @tracing.custom_gradient
    def identity(z: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.identity(z), lambda dz: tf.clip_by_value(dz, -clip, clip)

    return identity(z)
