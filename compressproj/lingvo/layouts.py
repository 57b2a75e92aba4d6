"""How a Lingvo layer lays out a dense weight, beside the matrix that a structure stores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
from lingvo.core import batch_major_attention, py_utils
from lingvo.core.base_layer import BaseLayer

from compressproj.core.theta import TensorLike


class Layout(NamedTuple):
    """A matrix is always `[inputs, outputs]`, and so are most weights.

    Attention's weights are `[width, heads, size]`. The matrix of a query, a key or a value is
    `[width, heads * size]`, and that of the output projection is `[heads * size, width]`.
    """

    sizes: tuple[int, ...]  # of the dense weight
    outputs_first: bool = False

    @classmethod
    def of(cls, layer: BaseLayer, sizes: Sequence[int]) -> "Layout":
        """The layout of a weight of `layer`, whose `sizes` may be symbolic."""
        outputs_first = projects_heads(layer) and layer.params.is_output_projection
        return cls(tuple(map(int, py_utils.ToStaticShape(list(sizes)))), outputs_first)

    @property
    def matrix_sizes(self) -> tuple[int, int]:
        first, rest = self.sizes[0], math.prod(self.sizes[1:])
        return (rest, first) if self.outputs_first else (first, rest)

    def matrix(self, weight: TensorLike) -> tf.Tensor:
        flat = tf.reshape(weight, [self.sizes[0], -1])
        return tf.transpose(flat) if self.outputs_first else flat

    def weight(self, matrix: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.transpose(matrix) if self.outputs_first else matrix, self.sizes)


def projects_heads(layer: BaseLayer) -> bool:
    return isinstance(layer, batch_major_attention.MultiHeadedProjectionLayer)
