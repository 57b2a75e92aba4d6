"""The stage whose weights are entries of a codebook."""

import dataclasses
import math

import tensorflow as tf

from compressproj import kernels
from compressproj.backend.einsum import Product
from compressproj.pruning.grid import Grid
from compressproj.structures.stages import rounding
from compressproj.structures.stages.base import Stage
from compressproj.structures.stages.dense import DenseStage
from compressproj.structures.stages.sparse import SparseStage


@dataclasses.dataclass(frozen=True, eq=False)
class CodebookStage(Stage):
    """Each block of the grid, one row high, is `codebook[code]`.

    `codes` run through all blocks row by row. With `kept`, which is the `block_rows` and the
    `starts` of a `SparseStage`, they run through the blocks of that stage instead. Without it,
    each output may be multiplied by one of `scales`.
    """

    grid: Grid
    codebook: tf.Tensor
    codes: tf.Tensor
    kept: tuple[tf.Tensor, tf.Tensor] | None = None
    scales: tf.Tensor | None = None

    @property
    def sizes(self) -> tuple[int, int]:
        return self.grid.inputs, self.grid.groups * self.grid.units

    @property
    def multiply_adds(self) -> int:
        return self.codes.shape[0] * math.prod(self.grid.block)

    def looked_up(self) -> DenseStage | SparseStage:
        """The same matrix, with each weight written out."""
        codebook = tf.convert_to_tensor(self.codebook) * 1  # This makes its gradient dense.
        codes = tf.convert_to_tensor(self.codes)
        weights = tf.gather(
            codebook, codes if codes.dtype == tf.int64 else tf.cast(codes, tf.int32)
        )
        if self.kept is None:
            matrix = tf.reshape(weights, self.sizes)
            return DenseStage(
                matrix if self.scales is None else matrix * self.scales, self.grid.groups
            )
        blocks = tf.reshape(weights, [self.codes.shape[0], *self.grid.block])
        return SparseStage(self.grid, blocks, *self.kept)

    def einsum(self, transposed: bool) -> Product:
        return self.looked_up().einsum(transposed)

    def operand(self) -> kernels.Operand:
        return self.looked_up().operand()

    def rounded(self) -> "CodebookStage":
        return dataclasses.replace(self, codebook=rounding.rounded_along(self.codebook, None))
