"""The Elman cell."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from compressproj import kernels
from compressproj.structures import Dense, Shape, Structure
from compressproj.structures.base import Product
from recurrent.cells.activations import Activation
from recurrent.cells.base import Cell, StepGradient, Tensors


class ElmanState(NamedTuple):
    h: Any


@dataclasses.dataclass(frozen=True)
class ElmanCell(Cell):
    """`h' = activation(x kernel + h recurrent_kernel + bias)`, with Lingvo's sigmoid by default.

    `structure` may be a dict from a matrix's name to its structure.
    """

    input_dim: int
    hidden_dim: int
    structure: Structure | Mapping[str, Structure] = Dense()
    _: dataclasses.KW_ONLY
    activation: Any = "sigmoid"
    use_bias: bool = True

    def __post_init__(self) -> None:
        self._check()
        Activation.get(self.activation)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {
            "kernel": Shape(self.input_dim, self.hidden_dim),
            "recurrent_kernel": Shape(self.hidden_dim, self.hidden_dim),
        }

    @property
    def state_sizes(self) -> ElmanState:
        return ElmanState(self.hidden_dim)

    @property
    def gates(self) -> kernels.Gates | None:
        name = Activation.get(self.activation).name
        return kernels.Gates("elman", name) if name else None

    def step(
        self, products: Mapping[str, Product], state0: ElmanState, projected: tf.Tensor
    ) -> tuple[ElmanState, Tensors]:
        activation = Activation.get(self.activation)
        z = projected + products["recurrent_kernel"](state0.h)
        h = activation(z)
        return ElmanState(h), {"recurrent_kernel": state0.h, "h": activation.saved(z, h)}

    def step_gradient(
        self, transposed: Mapping[str, Product], extras: Tensors, dstate1: ElmanState
    ) -> StepGradient:
        dz = Activation.get(self.activation).gradient(extras["h"], dstate1.h)
        dstate0 = ElmanState(transposed["recurrent_kernel"](dz))
        return StepGradient(dstate0, dz, {"recurrent_kernel": dz})
