"""What stays the same over all the steps of one call of `unroll`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from compressproj.backend.einsum import Product
from compressproj.core.theta import part
from compressproj.core.values import one_of
from recurrent.cells.base import Cell, Multiply, Tensors
from recurrent.drivers import gatewise


@dataclasses.dataclass(frozen=True)
class Plan:
    cell: Cell
    path: str  # resolved
    fields: tuple[str, ...]  # those to stack
    reverse: bool = False
    time_major: bool = True
    key: tf.Tensor | None = None  # of the noise; None unless training
    # Keras' dropout: what multiplies the input of a matrix, as [batch, size] or one such a gate.
    scales: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    stop_fn: Callable[..., Any] | None = None
    written_out: bool = False  # whether an export holds each step, and no loop

    @property
    def stops(self) -> bool:
        return self.stop_fn is not None

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else 1

    def products(self, theta: Tensors, transposed: bool) -> Multiply:
        """By the matrices inside the loop. What depends on `theta` alone is done once, here."""
        inside = [name for name in self.cell.matrices if name not in self.cell.HOISTED]
        products = {name: self._product(name, theta, transposed) for name in inside}
        return lambda name, x: products[one_of("matrix of a step", name, products)](x)

    def hoisted_product(self, name: str, theta: Tensors, x: tf.Tensor, time_axis: int) -> tf.Tensor:
        """The product of a whole sequence."""
        matrix, own = self.cell.matrices[name], part(theta, name)
        scale = self.scales.get(name)
        if scale is None:
            return matrix.structure.apply(own, x, matrix.shape, self.path)
        scale = tf.expand_dims(scale, time_axis - 3)
        if scale.shape.rank == 4:
            return gatewise.product(matrix, own, self.path, scale)(x)
        return matrix.structure.apply(own, x * scale, matrix.shape, self.path)

    def weight_gradient(self, name: str, theta: Tensors, x: tf.Tensor, dy: tf.Tensor) -> Tensors:
        """Of a matrix inside the loop, from the time-major sequences of its products."""
        matrix, own, scale = self.cell.matrices[name], part(theta, name), self.scales.get(name)
        if scale is not None and scale.shape.rank == 3:
            return gatewise.weight_gradient(matrix, own, self.path, scale, x, dy)
        x = x if scale is None else x * scale
        return matrix.structure.weight_gradient(own, x, dy, matrix.shape, self.path)

    def _product(self, name: str, theta: Tensors, transposed: bool) -> Product:
        matrix, own, scale = self.cell.matrices[name], part(theta, name), self.scales.get(name)
        if scale is not None and scale.shape.rank == 3:
            return gatewise.product(matrix, own, self.path, scale, transposed)
        product = matrix.structure.product(own, matrix.shape, self.path, transposed)
        if scale is None:
            return product
        return lambda x: product(x) * scale if transposed else product(x * scale)
