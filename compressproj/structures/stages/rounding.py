"""The rounding of int8 inside a forward pass, so that training can adapt to it."""

import dataclasses
from typing import ClassVar

import tensorflow as tf

from compressproj.backend.einsum import Product
from compressproj.program.int8 import LARGEST, SMALLEST_RANGE
from compressproj.structures.stages.base import Stage


@dataclasses.dataclass(frozen=True, eq=False)
class RoundingStage(Stage):
    """Rounds each row as the runtime does before an int8 product, each part by its own scale.

    `runs` and `stride` cut the row into parts as a `SharedStage` does. As a linear map, the stage
    is the identity.
    """

    LINEAR: ClassVar[bool] = False

    features: int
    runs: int = 1
    stride: int = 1

    @property
    def sizes(self) -> tuple[int, int]:
        return self.features, self.features

    @property
    def multiply_adds(self) -> int:
        return 0

    def einsum(self, transposed: bool) -> Product:
        return tf.identity if transposed else self._rounded_runs

    def _rounded_runs(self, x: tf.Tensor) -> tf.Tensor:
        runs = tf.reshape(x, [-1, self.features // self.runs // self.stride, self.stride])
        return tf.ensure_shape(tf.reshape(rounded_along(runs, 1), tf.shape(x)), x.shape)


def rounded(values: tf.Tensor, largest: tf.Tensor) -> tf.Tensor:
    """The nearest values that int8 holds. The gradient passes through as if there were no rounding.

    `largest` broadcasts to the largest magnitude among those that share a value's scale.
    """
    scales = tf.maximum(tf.cast(largest, tf.float32), SMALLEST_RANGE) / LARGEST
    nearest = tf.cast(tf.round(tf.cast(values, tf.float32) / scales) * scales, values.dtype)
    return tf.stop_gradient(nearest) + (values - tf.stop_gradient(values))


def rounded_along(values: tf.Tensor, axis: int | None) -> tf.Tensor:
    """`rounded` with one scale for each line along `axis`, or with None one for all."""
    values = tf.convert_to_tensor(values)
    return rounded(values, tf.reduce_max(tf.abs(values), axis, keepdims=True))
