"""What stays the same over all the steps of one call of `unroll`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from compressproj.matrices import part
from compressproj.values import one_of
from recurrent.cells.base import Cell, Multiply, Tensors


@dataclasses.dataclass(frozen=True)
class Plan:
    cell: Cell
    path: str  # resolved
    fields: tuple[str, ...]  # those to stack
    reverse: bool = False
    time_major: bool = True
    key: tf.Tensor | None = None  # of the noise; None unless training
    recurrent_scale: tf.Tensor | None = None  # Keras' recurrent dropout
    stop_fn: Callable[..., Any] | None = None

    @property
    def stops(self) -> bool:
        return self.stop_fn is not None

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else 1

    def scaled(self, matrix: str, x: tf.Tensor) -> tf.Tensor:
        scale = self.recurrent_scale
        return x * scale if scale is not None and matrix == "recurrent_kernel" else x

    def products(self, theta: Tensors, transposed: bool) -> Multiply:
        """By the matrices inside the loop. What depends on `theta` alone is done once, here."""
        products = {
            name: structure.product(part(theta, name), shape, self.path, transposed)
            for name, (structure, shape) in self.cell.matrices.items()
            if name not in self.cell.HOISTED
        }

        def multiply(name: str, x: tf.Tensor) -> tf.Tensor:
            product = products[one_of("matrix of a step", name, products)]
            return self.scaled(name, product(x)) if transposed else product(self.scaled(name, x))

        return multiply
