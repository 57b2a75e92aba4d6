"""No compression."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.structures.base import Product, Structure, dense_product


@dataclasses.dataclass(frozen=True, repr=False)
class Dense(Structure):
    """An ordinary matrix `w`: the baseline."""

    def variables(self, shape: Shape) -> dict[str, Variable]:
        return {"w": Variable((shape.inputs, shape.outputs))}

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        return tf.convert_to_tensor(theta["w"])

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        return {"w": draw.matrix(shape)}

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        return {"w": matrix}

    def operand(self, theta: Theta, shape: Shape) -> kernels.Operand:
        return kernels.dense(theta["w"], shape.groups)

    def einsum(self, theta: Theta, shape: Shape, transposed: bool) -> Product:
        return dense_product(self.to_dense(theta, shape), transposed)


def dense_stage(matrix: tf.Tensor, path: str, transposed: bool) -> Product:
    """The product with one factor of another structure."""
    return Dense().product({"w": matrix}, Shape(*matrix.shape), path, transposed)


def chain(stages: Sequence[Product], transposed: bool) -> Product:
    ordered = stages[::-1] if transposed else stages
    return lambda x: functools.reduce(lambda y, stage: stage(y), ordered, x)
