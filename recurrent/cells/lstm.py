"""The LSTM cell."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.structures import Dense, Shape, Structure
from compressproj.structures.base import Product, Theta
from compressproj.values import whole_number
from recurrent.cells.activations import Activation
from recurrent.cells.base import Cell, StepGradient, Tensors


class LSTMState(NamedTuple):
    h: Any
    c: Any


@dataclasses.dataclass(frozen=True)
class LSTMCell(Cell):
    """An LSTM with its gates in Keras' order.

        i, f, g, o = split(x kernel + h recurrent_kernel + bias)
        c' = σ(f + forget_gate_bias) · c + σ(i) · tanh(g), clipped to ±cell_value_cap
        m  = σ(o) · tanh(c'), or σ(o) · c' without output_nonlinearity
        h' = m, or with `projection` the product of m and a matrix of that many columns

    `activation` stands for tanh and `recurrent_activation` for σ. `structure` may be a dict from
    a matrix's name ("kernel", "recurrent_kernel", "projection") to its structure.
    """

    input_dim: int
    hidden_dim: int
    structure: Structure | Mapping[str, Structure] = Dense()
    _: dataclasses.KW_ONLY
    projection: int | None = None
    activation: Any = "tanh"
    recurrent_activation: Any = "sigmoid"
    use_bias: bool = True
    forget_gate_bias: float = 0.0
    cell_value_cap: float | None = None
    output_nonlinearity: bool = True

    def __post_init__(self) -> None:
        if self.projection is not None:
            whole_number("projection", self.projection)
        if self.cell_value_cap is not None and not self.cell_value_cap > 0:
            raise ValueError(f"cell_value_cap must be positive or None, got {self.cell_value_cap}.")
        self._check()
        self._activations()

    @property
    def shapes(self) -> dict[str, Shape]:
        shapes = {
            "kernel": Shape(self.input_dim, 4 * self.hidden_dim, 4),
            "recurrent_kernel": Shape(self.state_sizes.h, 4 * self.hidden_dim, 4),
        }
        if self.projection:
            shapes["projection"] = Shape(self.hidden_dim, self.projection)
        return shapes

    @property
    def state_sizes(self) -> LSTMState:
        return LSTMState(self.projection or self.hidden_dim, self.hidden_dim)

    @property
    def gates(self) -> kernels.Gates | None:
        names = {gate: activation.name for gate, activation in self._activations().items()}
        if (names["i"], names["g"]) != ("sigmoid", "tanh"):
            return None
        return kernels.Gates("lstm", str(names["squashed"]), self.cell_value_cap or 0.0)

    def bias(self, theta: Theta, dtype: tf.DType) -> tf.Tensor:
        bias = super().bias(theta, dtype)
        if self.forget_gate_bias:
            bias += tf.cast(np.repeat([0.0, self.forget_gate_bias, 0, 0], self.hidden_dim), dtype)
        return bias

    def step(
        self, products: Mapping[str, Product], state0: LSTMState, projected: tf.Tensor
    ) -> tuple[LSTMState, Tensors]:
        activations = self._activations()
        extras = {"recurrent_kernel": state0.h, "c0": state0.c}

        def activate(name: str, x: tf.Tensor) -> tf.Tensor:
            y = activations[name](x)
            extras[name] = activations[name].saved(x, y)
            return y

        z = projected + products["recurrent_kernel"](state0.h)
        i, f, g, o = map(activate, "ifgo", tf.split(z, 4, -1))
        c = f * state0.c + i * g
        if cap := self.cell_value_cap:
            c = tf.clip_by_value(c, -cap, cap)
        h = m = o * activate("squashed", c)
        if self.projection:
            extras["projection"] = m
            h = products["projection"](m)
        return LSTMState(h, c), extras

    def step_gradient(
        self, transposed: Mapping[str, Product], extras: Tensors, dstate1: LSTMState
    ) -> StepGradient:
        activations = self._activations()
        i, f, g, o, squashed = (a.restore(extras[name]) for name, a in activations.items())

        def back(name: str, dy: tf.Tensor) -> tf.Tensor:
            return activations[name].gradient(extras[name], dy)

        dm, dproducts = dstate1.h, {}
        if self.projection:
            dproducts["projection"] = dstate1.h
            dm = transposed["projection"](dstate1.h)
        dc = dstate1.c + back("squashed", dm * o)
        if cap := self.cell_value_cap:
            dc = tf.where(tf.abs(f * extras["c0"] + i * g) > cap, tf.zeros_like(dc), dc)
        di, df, dg, do = dc * g, dc * extras["c0"], dc * i, dm * squashed
        dz = tf.concat(list(map(back, "ifgo", (di, df, dg, do))), -1)
        dstate0 = LSTMState(transposed["recurrent_kernel"](dz), dc * f)
        return StepGradient(dstate0, dz, dproducts | {"recurrent_kernel": dz})

    def _activations(self) -> dict[str, Activation]:
        gate, update = Activation.get(self.recurrent_activation), Activation.get(self.activation)
        squash = update if self.output_nonlinearity else Activation.get("linear")
        return {"i": gate, "f": gate, "g": update, "o": gate, "squashed": squash}
