"""A fixed pattern of blocks, of which only those kept are stored."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import tracing
from compressproj.core.limits import check_blocks
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.core.values import fraction
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid, block_shape
from compressproj.structures import indices, patterns
from compressproj.structures.base import Cost, Product, Structure, arrays
from compressproj.structures.forms import Sparse


@dataclasses.dataclass(frozen=True, repr=False)
class BlockSparse(Structure):
    """Blocks of `block = (inputs, outputs)`, stored column by column.

    Column c of the grid holds `values[starts[c]:starts[c + 1]]`, in the rising grid rows
    `rows[starts[c]:starts[c + 1]]`.

    `pattern` is one of:
      "random": with columns equally full. Loading a dense matrix keeps its largest blocks instead.
      "banded": the blocks nearest the diagonal of each group, which wraps round.
      "small_world": that band, with a fifth of its blocks moved to random places.
      rows of 0 and 1, one digit a block, such as `("110", "011")`. `BlockSparse.of` writes them.
    """

    sparsity: float
    block: tuple[int, int] = (1, 1)
    _: dataclasses.KW_ONLY
    pattern: str | tuple[str, ...] = "random"

    def __post_init__(self) -> None:
        self._set(sparsity=fraction("sparsity", self.sparsity), block=block_shape(self.block))
        self._set(pattern=patterns.checked(self.pattern))

    @classmethod
    def of(cls, flags: Any, block: tuple[int, int] = (1, 1)) -> "BlockSparse":
        """With a pattern of one's own: an array with one flag a block."""
        flags = np.asarray(flags) != 0
        return cls(sparsity_of(int(flags.sum()), flags.size), block, pattern=patterns.spell(flags))

    @classmethod
    def from_scipy(
        cls, matrix: Any, block: tuple[int, int] = (1, 1)
    ) -> tuple["BlockSparse", Arrays]:
        """The structure and `theta` that keep each block in which `matrix` has a stored entry."""
        from scipy import sparse

        if not sparse.issparse(matrix) or matrix.ndim != 2:
            raise ValueError(f"Expected a matrix of scipy.sparse, got {type(matrix).__name__}.")
        entries, (height, width) = sparse.coo_array(matrix), block_shape(block)
        grid = Grid(matrix.shape[0], 1, matrix.shape[1], (height, width))
        places = entries.col.astype(np.int64) // width * grid.rows + entries.row // height
        kept, index = np.unique(places, return_inverse=True)
        values = np.zeros([len(kept), height, width], np.float32)
        np.add.at(values, (index, entries.row % height, entries.col % width), entries.data)
        structure = cls(sparsity_of(len(kept), grid.rows * grid.columns), block)
        return structure, {"values": values} | indices.from_places(kept, grid)

    def to_scipy(self, theta: Theta, shape: Shape) -> Any:
        """A `scipy.sparse.csr_array` of the weights kept."""
        from scipy import sparse

        grid, stored = self.grid(shape), arrays(theta)
        columns = np.repeat(np.arange(grid.columns), np.diff(stored["starts"]))
        k, i, j = np.nonzero(indices.inside(stored["rows"], stored["starts"], grid))
        outputs = (np.cumsum(grid.widths()) - grid.widths())[columns[k]] + j
        places = (stored["rows"][k] * self.block[0] + i, outputs)
        return sparse.csr_array((stored["values"][k, i, j], places), (shape.inputs, shape.outputs))

    def grid(self, shape: Shape) -> Grid:
        return Grid(shape.inputs, shape.groups, shape.units, self.block)

    def variables(self, shape: Shape) -> dict[str, Variable]:
        grid = self.grid(shape)
        kept = grid.kept(self.sparsity)
        check_blocks("that a sparse matrix keeps", kept)
        patterns.check_fits(self.pattern, grid, kept)
        scale = math.sqrt(grid.rows * grid.columns / max(kept, 1))
        return {
            "values": Variable((kept, *self.block), scale=scale),
            "rows": Variable((kept,), "int32", trainable=False),
            "starts": Variable((grid.columns + 1,), "int32", trainable=False),
        }

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        grid, values = self.grid(shape), tf.convert_to_tensor(theta["values"])
        places = tf.stack([tf.convert_to_tensor(theta["rows"]), indices.columns(theta)], 1)
        blocks = _placed(places, values, [grid.rows, grid.columns], self.block)
        return grid.join(tf.transpose(blocks, [0, 2, 1, 3]))

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        grid, values = self.grid(shape), self.variables(shape)["values"]
        places = patterns.places(self.pattern, grid, values.shape[0], draw.rng)
        return {"values": draw.variable(values)} | indices.from_places(places, grid)

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        return self.refit(matrix, shape, None)

    def refit(self, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None) -> Arrays:
        grid, kept = self.grid(shape), self.variables(shape)["rows"].shape[0]
        if self.pattern == "random":
            with tracing.eagerly():
                scores = grid.magnitudes(tf.constant(matrix))
                flags = masks.keep_largest(scores, kept, blocks_of(unpruned, grid)).numpy()
        else:
            flags = grid.flags(patterns.places(self.pattern, grid, kept, None))
        return gather_blocks(matrix, flags, grid)

    def unpruned(self, theta: Theta, shape: Shape) -> np.ndarray:
        stored = arrays(theta)
        ones = np.ones(stored["values"].shape, np.float32)
        with tracing.eagerly():
            return BlockSparse.to_dense(self, stored | {"values": ones}, shape).numpy() != 0

    def lookup(self, theta: Theta, ids: tf.Tensor, shape: Shape) -> tf.Tensor:
        """Builds only the rows of blocks that are asked for, where sizes may depend on the data."""
        if tracing.compiling():
            return super().lookup(theta, ids, shape)
        grid, (height, width) = self.grid(shape), self.block
        ids = tf.cast(ids, tf.int32)
        if shape.inputs % height:  # An id in the last blocks' padding must fail like any other.
            ids = tf.where(ids < shape.inputs, ids, grid.rows * height)
        wanted, inverse = tf.unique(tf.reshape(ids, [-1]) // height)
        count, rows = tf.size(wanted), tf.convert_to_tensor(theta["rows"])
        slots = tf.gather(tf.scatter_nd(wanted[:, None], tf.range(count) + 1, [grid.rows]), rows)
        hits = tf.reshape(tf.where(slots > 0), [-1])
        places = tf.stack([tf.gather(slots, hits) - 1, tf.gather(indices.columns(theta), hits)], 1)
        values = tf.gather(tf.convert_to_tensor(theta["values"]) * 1, hits)  # A dense gradient.
        blocks = _placed(places, values, [count, grid.columns], self.block)
        padded = [count * height, shape.groups, grid.columns // shape.groups * width]
        table = tf.reshape(tf.transpose(blocks, [0, 2, 1, 3]), padded)[:, :, : shape.units]
        table = tf.reshape(table, [count * height, shape.outputs])
        return tf.gather(table, tf.reshape(inverse, tf.shape(ids)) * height + ids % height)

    def operand(self, theta: Theta, shape: Shape) -> kernels.Operand:
        sizes = (shape.inputs, shape.outputs, shape.groups)
        return kernels.sparse(theta["values"], theta["rows"], theta["starts"], sizes, self.block)

    def for_export(self, theta: Theta, shape: Shape, format: str) -> tuple[Structure, Arrays]:
        stored = arrays(theta)
        if format != "tflite":
            return self, stored
        matrix = np.asarray(self.to_dense(stored, shape))
        return _SparseConstant(self.sparsity, self.block, matrix=matrix), stored

    @property
    def stored_block(self) -> tuple[int, int]:
        return self.block

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        stored = arrays(theta)
        packed = indices.encode(stored["rows"], stored["starts"], self.grid(shape))
        return {"values": stored["values"]} | packed

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        return {"values": stored["values"]} | indices.decode(stored, self.grid(shape))

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        grid, stored = self.grid(shape), arrays(theta)
        widths = np.repeat(grid.widths(), np.diff(stored["starts"]))
        count = int(grid.heights()[stored["rows"]] @ widths)
        return Cost(count, sum(a.nbytes for a in self.encode(stored, shape).values()), count)

    def compact(self, theta: Arrays, shape: Shape) -> Sparse:
        """Blocks that are stored column by column are SciPy's BSR format of the transpose."""
        from scipy import sparse

        grid, (height, width) = self.grid(shape), self.block
        parts = theta["values"].transpose(0, 2, 1), theta["rows"], theta["starts"]
        padded = sparse.bsr_array(parts, (grid.columns * width, grid.rows * height))
        padded.check_format()  # SciPy would follow a wrong index out of its arrays.
        inside = np.flatnonzero(np.arange(width) < grid.widths()[:, None])
        return Sparse(padded.tocsr()[inside].T.tocsr()[: shape.inputs])


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class _SparseConstant(BlockSparse):
    """Multiplies by a constant with zeros in it, which TFLite's converter stores as sparse."""

    matrix: np.ndarray

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<{BlockSparse(self.sparsity, self.block)} as a constant>"

    def einsum(self, theta: Theta, shape: Shape, transposed: bool) -> Product:
        matrix = self.matrix.T if transposed else self.matrix

        # TFLite's sparse kernels read the inputs in runs, and go wrong if the last is partial.
        missing = -len(matrix) % (4 if self.block[0] % 16 else 16)
        padded = np.pad(matrix, [(0, missing), (0, 0)])

        def product(x: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(x, [-1, len(matrix)])
            rows = tf.pad(rows, [(0, 0), (0, missing)]) if missing else rows
            y = rows @ tf.cast(padded, x.dtype)
            y = tf.reshape(y, tf.concat([tf.shape(x)[:-1], matrix.shape[1:]], 0))
            y.set_shape([*x.shape[:-1], matrix.shape[1]])
            return y

        return product


def _placed(places: tf.Tensor, values: tf.Tensor, sizes: Any, block: tuple[int, int]) -> tf.Tensor:
    """A grid of blocks with `values` at `places`, and zeros elsewhere."""
    if not tracing.exporting():
        return tf.scatter_nd(places, values, [*sizes, *block])
    # Once TFLite has made a model all integers, a scatter fills in a number that is not zero.
    numbers = tf.scatter_nd(places, tf.range(1, tf.shape(places)[0] + 1), sizes)
    return tf.gather(tf.concat([tf.zeros([1, *block], values.dtype), values], 0), numbers)


def sparsity_of(kept: int, blocks: int) -> float:
    """The shortest decimal, from whole percents on, that keeps so many blocks."""
    exact = 1 - max(kept, 0.25) / blocks  # A sparsity is below 1 even with none kept.
    rounded = (round(exact, digits) for digits in range(2, 17))
    return next(
        (s for s in rounded if s < 1 and blocks - math.floor(s * blocks + 0.5) == kept), exact
    )


def blocks_of(unpruned: np.ndarray | None, grid: Grid) -> tf.Tensor | None:
    """Flags the blocks in which a weight is left."""
    return None if unpruned is None else grid.pool(tf.constant(unpruned), "max") > 0


def gather_blocks(matrix: np.ndarray, flags: np.ndarray, grid: Grid) -> Arrays:
    """The `theta` of a `BlockSparse` that keeps the blocks of `matrix` where `flags` is set."""
    columns, rows = np.nonzero(flags.T)
    with tracing.eagerly():
        blocks = grid.cut(tf.constant(matrix)).numpy()
    places = columns * grid.rows + rows
    return {"values": blocks[rows, :, columns, :]} | indices.from_places(places, grid)
