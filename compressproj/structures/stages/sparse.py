"""Stages that keep only some blocks of a grid."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.compat import tracing
from compressproj.core.theta import Tensors
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid
from compressproj.structures import indices
from compressproj.structures.stages import rounding
from compressproj.structures.stages.gathered import BlockStage


@dataclasses.dataclass(frozen=True, eq=False)
class SparseStage(BlockStage):
    """Stores the blocks kept, column by column.

    Column c of the grid holds `values[starts[c]:starts[c + 1]]`, in the rising grid rows
    `block_rows[starts[c]:starts[c + 1]]`.
    """

    grid: Grid
    values: tf.Tensor
    block_rows: tf.Tensor
    starts: tf.Tensor

    @property
    def multiply_adds(self) -> int:
        """The padding of a partial block does not count."""
        with tracing.eagerly():
            rows, starts = np.asarray(self.block_rows), np.asarray(self.starts)
        return int(self.grid.heights()[rows] @ np.repeat(self.grid.widths(), np.diff(starts)))

    def theta(self) -> Tensors:
        """The `theta` of a `BlockSparse` that has this stage."""
        return {"values": self.values, "rows": self.block_rows, "starts": self.starts}

    @property
    def weights(self) -> tf.Tensor:
        return self.values

    @property
    def known_count(self) -> int:
        return self.values.shape[0]

    def with_weights(self, weights: tf.Tensor) -> "SparseStage":
        return dataclasses.replace(self, values=weights)

    def matrix(self) -> tf.Tensor:
        grid = self.grid
        blocks = _placed(self._places(), self.blocks(), [grid.rows, grid.columns], grid.block)
        return grid.join(tf.transpose(blocks, [0, 2, 1, 3]))

    def blocks(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.values)

    def numbers(self) -> tf.Tensor:
        counted = tf.range(1, self.known_count + 1)
        return tf.scatter_nd(self._places(), counted, [self.grid.rows, self.grid.columns]) - 1

    def picked(self, blocks: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        return tf.gather(blocks, tf.gather_nd(places, self._places()))

    def reordered(self, order: np.ndarray) -> "SparseStage":
        """Each row of a block becomes a block. The rows of a column then no longer rise."""
        (height, width), inputs = self.grid.block, self.grid.inputs
        rows = tf.reshape(
            tf.cast(self.block_rows, tf.int32)[:, None] * height + tf.range(height), [-1]
        )
        values = tf.reshape(self.values, [-1, 1, width])
        if inputs % height:  # The rows past the edge multiply the last input by zero.
            values = tf.where(rows[:, None, None] < inputs, values, tf.zeros([], values.dtype))
            rows = tf.minimum(rows, inputs - 1)
        rows = tf.gather(np.argsort(order).astype(np.int32), rows)
        starts = tf.cast(self.starts, tf.int32) * height
        return SparseStage(dataclasses.replace(self.grid, block=(1, width)), values, rows, starts)

    def _places(self) -> tf.Tensor:
        """The grid row and column of each block."""
        rows = tf.cast(self.block_rows, tf.int32)
        return tf.stack([rows, indices.columns(rows, self.starts)], 1)

    def operand(self) -> kernels.Operand:
        sizes = (*self.sizes, self.grid.groups)
        return kernels.sparse(self.values, self.block_rows, self.starts, sizes, self.grid.block)

    def rounded(self) -> "SparseStage":
        values = tf.convert_to_tensor(self.values)
        columns = indices.columns(tf.cast(self.block_rows, tf.int32), self.starts)
        in_block = tf.reduce_max(tf.abs(values), 1, keepdims=True)
        # Until a layer is loaded its `starts` are zeros, which put all blocks past the last column.
        largest = tf.math.unsorted_segment_max(in_block, columns, self.grid.columns + 1)
        return dataclasses.replace(
            self, values=rounding.rounded(values, tf.gather(largest, columns))
        )

    def rows(self, ids: tf.Tensor) -> tf.Tensor | None:
        """Builds only the rows of blocks that are asked for, where sizes may depend on the data."""
        if tracing.compiling():
            return None
        grid, (height, width), (inputs, outputs) = self.grid, self.grid.block, self.sizes
        ids = tf.cast(ids, tf.int32)
        if inputs % height:  # An id in the last blocks' padding must fail like any other.
            ids = tf.where(ids < inputs, ids, grid.rows * height)
        wanted, inverse = tf.unique(tf.reshape(ids, [-1]) // height)
        count, rows = tf.size(wanted), tf.cast(self.block_rows, tf.int32)
        slots = tf.gather(tf.scatter_nd(wanted[:, None], tf.range(count) + 1, [grid.rows]), rows)
        hits = tf.reshape(tf.where(slots > 0), [-1])
        columns = indices.columns(rows, self.starts)
        places = tf.stack([tf.gather(slots, hits) - 1, tf.gather(columns, hits)], 1)
        values = tf.gather(tf.convert_to_tensor(self.values) * 1, hits)  # A dense gradient.
        blocks = _placed(places, values, [count, grid.columns], grid.block)
        padded = [count * height, grid.groups, grid.columns // grid.groups * width]
        table = tf.reshape(tf.transpose(blocks, [0, 2, 1, 3]), padded)[:, :, : grid.units]
        table = tf.reshape(table, [count * height, outputs])
        return tf.gather(table, tf.reshape(inverse, tf.shape(ids)) * height + ids % height)


@dataclasses.dataclass(frozen=True, eq=False)
class MaskedStage(BlockStage):
    """Stores the whole matrix `w`, and a `mask` of one bit a block. Nothing reads under that."""

    grid: Grid
    w: tf.Tensor
    mask: tf.Tensor

    @property
    def multiply_adds(self) -> int:
        with tracing.eagerly():
            flags = masks.unpack(np.asarray(self.mask), self.grid.columns).numpy()
        return int(self.grid.heights() @ flags @ self.grid.widths())

    @property
    def weights(self) -> tf.Tensor:
        return self.w

    @property
    def known_count(self) -> None:
        return None

    def with_weights(self, weights: tf.Tensor) -> "MaskedStage":
        return dataclasses.replace(self, w=weights)

    def matrix(self) -> tf.Tensor:
        w = tf.convert_to_tensor(self.w)
        return tf.where(kept_weights(self.mask, self.grid), w, tf.zeros([], w.dtype))

    def blocks(self) -> tf.Tensor:
        by_block = tf.transpose(self.grid.cut(self.w), [0, 2, 1, 3])
        return tf.reshape(by_block, [-1, *self.grid.block])

    def numbers(self) -> tf.Tensor:
        kept = masks.unpack(self.mask, self.grid.columns)
        return tf.where(kept, tf.reshape(tf.range(tf.size(kept)), kept.shape), -1)

    def picked(self, blocks: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        return self.grid.join(tf.transpose(tf.gather(blocks, places), [0, 2, 1, 3]))

    def reordered(self, order: np.ndarray) -> "MaskedStage":
        """Each row of a block becomes a block."""
        height, width = self.grid.block
        w = tf.gather(tf.convert_to_tensor(self.w) * 1, order)  # This makes its gradient dense.
        grid = dataclasses.replace(self.grid, block=(1, width))
        return MaskedStage(grid, w, tf.gather(self.mask, order // height))

    def operand(self) -> kernels.Operand:
        return kernels.masked(self.w, self.mask, self.grid.groups, self.grid.block)

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(self.w, ids)
        kept = kept_weights(self.mask, self.grid, tf.convert_to_tensor(ids))
        return tf.where(kept, rows, tf.zeros([], rows.dtype))


def kept_weights(mask: tf.Tensor, grid: Grid, ids: tf.Tensor | None = None) -> tf.Tensor:
    """One flag a weight, for the rows `ids` of the matrix or for all of them."""
    rows = (tf.range(grid.inputs) if ids is None else ids) // grid.block[0]
    return grid.spread(masks.unpack(tf.gather(mask, rows), grid.columns))


def _placed(
    places: tf.Tensor, values: tf.Tensor, sizes: Sequence[int | tf.Tensor], block: tuple[int, int]
) -> tf.Tensor:
    """A grid of blocks with `values` at `places`, and zeros elsewhere."""
    if not tracing.exporting():
        return tf.scatter_nd(places, values, [*sizes, *block])
    # Once TFLite has made a model all integers, a scatter fills in a number that is not zero.
    numbers = tf.scatter_nd(places, tf.range(1, tf.shape(places)[0] + 1), sizes)
    return tf.gather(tf.concat([tf.zeros([1, *block], values.dtype), values], 0), numbers)
