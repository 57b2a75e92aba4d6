"""The stage for a matrix that is on its way from one chain to another."""

import dataclasses

import tensorflow as tf

from compressproj.backend.einsum import Product
from compressproj.structures.stages.base import (
    Chain,
    Stage,
    chain_multiply_adds,
    chain_rows,
    composed,
)


@dataclasses.dataclass(frozen=True, eq=False)
class BlendStage(Stage):
    """`alpha · old + (1 − alpha) · new`, for two chains of the same sizes."""

    alpha: tf.Tensor
    old: Chain
    new: Chain

    @property
    def sizes(self) -> tuple[int, int]:
        return self.old[0].sizes[0], self.old[-1].sizes[1]

    @property
    def multiply_adds(self) -> int:
        return chain_multiply_adds(self.old + self.new)

    def einsum(self, transposed: bool) -> Product:
        return self._blended("einsum", transposed)

    def native(self, transposed: bool) -> Product:
        return self._blended("native", transposed)

    def _blended(self, path: str, transposed: bool) -> Product:
        old = composed([stage.product(path, transposed) for stage in self.old], transposed)
        new = composed([stage.product(path, transposed) for stage in self.new], transposed)
        return lambda x: blend(self.alpha, old(x), new(x))

    def rows(self, ids: tf.Tensor) -> tf.Tensor | None:
        old, new = chain_rows(self.old, ids), chain_rows(self.new, ids)
        return None if old is None or new is None else blend(self.alpha, old, new)


def blend(alpha: tf.Tensor, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    alpha = tf.stop_gradient(tf.convert_to_tensor(alpha))
    return old * alpha + new * (1 - alpha)
