"""The stage that rounds each row as the runtime does before an int8 product."""

import dataclasses
from typing import ClassVar

import tensorflow as tf

from compressproj.backend.einsum import Product
from compressproj.core import int8
from compressproj.structures.stages.base import Stage


@dataclasses.dataclass(frozen=True, eq=False)
class RoundingStage(Stage):
    """As a linear map it is the identity. Each part of a row has its own scale.

    `runs` and `stride` cut the row into parts as a `SharedStage` does.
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
        return tf.ensure_shape(tf.reshape(int8.rounded_along(runs, 1), tf.shape(x)), x.shape)
