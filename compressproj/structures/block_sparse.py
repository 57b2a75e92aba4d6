"""A fixed pattern of blocks, of which only those kept are stored."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from compressproj import kernels, tracing
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid, block_shape
from compressproj.structures.base import (
    Arrays,
    Cost,
    Draw,
    Shape,
    Structure,
    Theta,
    Variable,
    arrays,
)
from compressproj.values import fraction


@dataclasses.dataclass(frozen=True, repr=False)
class BlockSparse(Structure):
    """Blocks of `block = (inputs, outputs)`, stored column by column.

    Column c of the grid holds `values[starts[c]:starts[c + 1]]`, in the rising grid rows
    `rows[starts[c]:starts[c + 1]]`. A new pattern is random, with columns equally full. Loading a
    dense matrix keeps its blocks of largest mean magnitude.
    """

    sparsity: float
    block: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        self._set(sparsity=fraction("sparsity", self.sparsity), block=block_shape(self.block))

    def grid(self, shape: Shape) -> Grid:
        return Grid(shape.inputs, shape.groups, shape.units, self.block)

    def variables(self, shape: Shape) -> dict[str, Variable]:
        grid = self.grid(shape)
        kept = grid.kept(self.sparsity)
        scale = math.sqrt(grid.rows * grid.columns / max(kept, 1))
        return {
            "values": Variable((kept, *self.block), scale=scale),
            "rows": Variable((kept,), "int32", trainable=False),
            "starts": Variable((grid.columns + 1,), "int32", trainable=False),
        }

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        grid = self.grid(shape)
        values, starts = (tf.convert_to_tensor(theta[name]) for name in ("values", "starts"))
        kept = values.shape[0]
        # A block's column is the number of columns that end at or before it.
        ends = tf.math.unsorted_segment_sum(tf.ones_like(starts[1:]), starts[1:], kept + 1)
        places = tf.stack([tf.convert_to_tensor(theta["rows"]), tf.cumsum(ends)[:kept]], 1)
        blocks = tf.scatter_nd(places, values, [grid.rows, grid.columns, *self.block])
        return grid.join(tf.transpose(blocks, [0, 2, 1, 3]))

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        grid = self.grid(shape)
        each, extra = divmod(grid.kept(self.sparsity), grid.columns)
        counts = each + (draw.rng.permutation(grid.columns) < extra)
        rows = [np.sort(draw.rng.choice(grid.rows, n, replace=False)) for n in counts]
        return {
            "values": draw.variable(self.variables(shape)["values"]),
            "rows": np.concatenate(rows, dtype=np.int32),
            "starts": np.cumsum([0, *counts], dtype=np.int32),
        }

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        grid = self.grid(shape)
        with tracing.eagerly():
            scores = grid.magnitudes(tf.constant(matrix))
            flags = masks.keep_largest(scores, grid.kept(self.sparsity)).numpy()
        return gather_blocks(matrix, flags, grid)

    def operand(self, theta: Theta, shape: Shape) -> kernels.Operand:
        sizes = (shape.inputs, shape.outputs, shape.groups)
        return kernels.sparse(theta["values"], theta["rows"], theta["starts"], sizes, self.block)

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        """Indices take the narrowest dtype that holds them, and `starts` becomes `counts`."""
        stored, rows = arrays(theta), self.grid(shape).rows
        return {
            "values": stored["values"],
            "rows": stored["rows"].astype(np.min_scalar_type(rows - 1)),
            "counts": np.diff(stored["starts"]).astype(np.min_scalar_type(rows)),
        }

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        grid, rows, counts = self.grid(shape), stored["rows"], stored["counts"]
        if not (rows.dtype.kind == counts.dtype.kind == "u" and counts.shape == (grid.columns,)):
            raise ValueError(f"The indices are not those of a {shape} matrix in {self}.")
        if (
            rows.shape != (counts.sum(),)
            or max(rows.max(initial=0) + 1.0, counts.max()) > grid.rows
        ):
            raise ValueError(f"The indices point outside a {shape} matrix in {self}.")
        starts = np.cumsum([0, *counts.tolist()], dtype=np.int32)
        if not np.isin(np.flatnonzero(rows[1:] <= rows[:-1]) + 1, starts).all():
            raise ValueError(f"The indices of {self} do not rise within a column.")
        return {"values": stored["values"], "rows": rows.astype(np.int32), "starts": starts}

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        grid, stored = self.grid(shape), self.encode(theta, shape)
        widths = np.repeat(grid.widths(), stored["counts"].astype(np.int64))
        count = int(grid.heights()[stored["rows"]] @ widths)
        return Cost(count, sum(array.nbytes for array in stored.values()), count)


def gather_blocks(matrix: np.ndarray, flags: np.ndarray, grid: Grid) -> Arrays:
    """The `theta` of a `BlockSparse` that keeps the blocks of `matrix` where `flags` is set."""
    columns, rows = np.nonzero(flags.T)
    with tracing.eagerly():
        blocks = grid.cut(tf.constant(matrix)).numpy()
    return {
        "values": blocks[rows, :, columns, :],
        "rows": rows.astype(np.int32),
        "starts": np.cumsum([0, *flags.sum(0)], dtype=np.int32),
    }
