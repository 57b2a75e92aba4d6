"""A fixed pattern of blocks, of which only those kept are stored."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from compressproj.compat import tracing
from compressproj.compat.tracing import arrays
from compressproj.core.checks import check_blocks, fraction
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid, block_shape
from compressproj.structures import indices, patterns, solving
from compressproj.structures.base import Cost, Pruning
from compressproj.structures.compact import Sparse
from compressproj.structures.objective import Objective
from compressproj.structures.stages.base import Chain
from compressproj.structures.stages.sparse import SparseStage

if TYPE_CHECKING:  # SciPy is slow to import.
    from scipy.sparse import csr_array, sparray


@dataclasses.dataclass(frozen=True, repr=False)
class BlockSparse(Pruning):
    """This structure keeps a fixed pattern of blocks, and stores only those blocks.

    Use it to train without ever holding the dense matrix. `cp.freeze` turns `Pruned` into it too.

    The matrix is cut into a grid of blocks, which may be partial at the edges. The blocks kept are
    stored column by column: column c of the grid holds `values[starts[c]:starts[c + 1]]`, in the
    rising grid rows `rows[starts[c]:starts[c + 1]]`.

    Args:
        sparsity: The share of the blocks that are left out, in `[0, 1)`.
        block: The size of a block, as `(inputs, outputs)`.
        pattern: Which blocks are kept. `"random"` draws them with the columns equally full, but
            keeps the largest blocks of a dense matrix that is loaded. `"banded"` keeps a band along
            the diagonal of each group (a cell's gate), which wraps round. `"small_world"` is that
            band with a fifth of its blocks moved to random places. A pattern of your own is rows
            of 0 and 1, one digit a block, such as `("110", "011")`; `BlockSparse.of` writes them.

    Raises:
        ValueError: If `sparsity` is out of its range, `block` is not two positive whole numbers, or
            `pattern` is none of those. Building a layer raises it if a pattern of your own does not
            match the grid or `sparsity`.

    Examples:
        >>> layer = cp.ProjectionLayer(4, cp.BlockSparse(0.5, block=(1, 2)))
        >>> layer.load_dense(np.array([[1.0, 2.0, 7.0, 8.0], [5.0, 6.0, 3.0, 4.0]]))
        >>> print(layer.to_dense().numpy())
        [[0. 0. 7. 8.]
         [5. 6. 0. 0.]]
    """

    sparsity: float
    block: tuple[int, int] = (1, 1)
    _: dataclasses.KW_ONLY
    pattern: str | tuple[str, ...] = "random"

    def __post_init__(self) -> None:
        self._set(sparsity=fraction("sparsity", self.sparsity), block=block_shape(self.block))
        self._set(pattern=patterns.checked(self.pattern))

    @classmethod
    def of(cls, flags: ArrayLike, block: tuple[int, int] = (1, 1)) -> "BlockSparse":
        """Builds the structure that has a pattern of your own.

        Args:
            flags: One entry for each block, `[grid rows, grid columns]`. A block is kept where its
                entry is not zero.
            block: The size of a block, as `(inputs, outputs)`.

        Returns:
            A `BlockSparse` with that pattern, and the sparsity that follows from it.

        Raises:
            ValueError: If `flags` does not have two axes, or `block` is not two positive whole
                numbers.
        """
        flags = np.asarray(flags) != 0
        if not flags.size:
            raise ValueError(f"flags has the shape {flags.shape}; give at least one block.")
        return cls(sparsity_of(int(flags.sum()), flags.size), block, pattern=patterns.spell(flags))

    @classmethod
    def keeping(cls, count: int, grid: Grid) -> "BlockSparse":
        """The structure that keeps `count` blocks of `grid`."""
        return cls(sparsity_of(count, grid.rows * grid.columns), grid.block)

    @classmethod
    def from_scipy(
        cls, matrix: "sparray", block: tuple[int, int] = (1, 1)
    ) -> tuple["BlockSparse", Arrays]:
        """Converts a SciPy sparse matrix, keeping each block in which it has a stored entry.

        Args:
            matrix: A matrix or array of `scipy.sparse`, `[inputs, outputs]`.
            block: The size of a block, as `(inputs, outputs)`.

        Returns:
            The structure and its `theta`, which holds the NumPy arrays `values` (in float32),
                `rows` and `starts`.

        Raises:
            ValueError: If `matrix` is not a SciPy sparse matrix with two axes, or `block` is not
                two positive whole numbers.
        """
        from scipy import sparse

        if not sparse.issparse(matrix) or matrix.ndim != 2:
            raise ValueError(f"Expected a matrix of scipy.sparse, got {type(matrix).__name__}.")
        entries, (height, width) = sparse.coo_array(matrix), block_shape(block)
        grid = Grid(matrix.shape[0], 1, matrix.shape[1], (height, width))
        places = entries.col.astype(np.int64) // width * grid.rows + entries.row // height
        kept, index = np.unique(places, return_inverse=True)
        values = np.zeros([len(kept), height, width], np.float32)
        np.add.at(values, (index, entries.row % height, entries.col % width), entries.data)
        return cls.keeping(len(kept), grid), {"values": values} | indices.from_places(kept, grid)

    def to_scipy(self, theta: Theta, shape: Shape) -> "csr_array":
        """Converts the weights kept to a SciPy sparse array.

        Args:
            theta: The matrix's `values`, `rows` and `starts`, by name.
            shape: The sizes of the matrix.

        Returns:
            A `scipy.sparse.csr_array`, `[inputs, outputs]`.
        """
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
        kept = int(grid.kept(self.sparsity))
        check_blocks("that a sparse matrix keeps", kept)
        patterns.check_fits(self.pattern, grid, kept)
        scale = math.sqrt(grid.rows * grid.columns / max(kept, 1))
        return {
            "values": Variable((kept, *self.block), scale=scale),
            "rows": Variable((kept,), "int64", trainable=False, role="index"),
            "starts": Variable((grid.columns + 1,), "int64", trainable=False),
        }

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        return self._stage(theta, shape).matrix()

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        return (self._stage(theta, shape),)

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        grid, values = self.grid(shape), self.variables(shape)["values"]
        places = patterns.places(self.pattern, grid, values.shape[0], draw.rng)
        return {"values": draw.variable(values)} | indices.from_places(places, grid)

    def refit(self, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None) -> Arrays:
        return gather_blocks(matrix, self._largest(matrix, shape, unpruned), self.grid(shape))

    def calibrated(self, theta: Arrays, shape: Shape, objective: Objective) -> Arrays:
        grid, flags = self.grid(shape), np.zeros(0, bool)

        def choose(scores: np.ndarray) -> np.ndarray:
            nonlocal flags
            flags = self._largest(scores, shape, objective.allowed)
            with tracing.eagerly():
                return grid.weights(flags).numpy()

        matrix = solving.pruned(objective, choose)
        return gather_blocks(matrix, flags, grid)

    def unpruned(self, theta: Theta, shape: Shape) -> np.ndarray:
        stored = arrays(theta)
        ones = np.ones(stored["values"].shape, np.float32)
        with tracing.eagerly():
            return self._stage(stored | {"values": ones}, shape).matrix().numpy() != 0

    def emptied_on_purpose(self, shape: Shape) -> list[int]:
        return list(range(shape.groups)) if isinstance(self.pattern, tuple) else []

    def fan_in(self, theta: Theta, shape: Shape, key: str) -> float:
        return math.prod(theta["values"].shape) / shape.outputs

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        stored = arrays(theta)
        packed = indices.encode(stored["rows"], stored["starts"], self.grid(shape))
        return {"values": stored["values"]} | packed

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        return {"values": stored["values"]} | indices.decode(stored, self.grid(shape))

    def scale_owners(self, stored: Arrays, shape: Shape) -> Arrays:
        grid, width = self.grid(shape), self.block[1]
        columns = np.repeat(
            np.arange(grid.columns), np.diff(indices.decode(stored, grid)["starts"])
        )
        return {"values": columns[:, None, None] * width + np.arange(width)}

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        count = self._stage(theta, shape).multiply_adds
        return super().cost(theta, shape)._replace(parameters=count, multiply_adds=count)

    def compact(self, theta: Arrays, shape: Shape) -> Sparse:
        """Blocks that are stored column by column are SciPy's BSR format of the transpose."""
        from scipy import sparse

        grid, (height, width) = self.grid(shape), self.block
        parts = theta["values"].transpose(0, 2, 1), theta["rows"], theta["starts"]
        padded = sparse.bsr_array(parts, (grid.columns * width, grid.rows * height))
        padded.check_format()  # SciPy would follow a wrong index out of its arrays.
        inside = np.flatnonzero(np.arange(width) < grid.widths()[:, None])
        return Sparse(padded.tocsr()[inside].T.tocsr()[: shape.inputs])

    def _largest(self, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None) -> np.ndarray:
        """Flags the blocks to keep of `matrix`, unless the pattern is fixed."""
        grid, kept = self.grid(shape), self.variables(shape)["rows"].shape[0]
        if self.pattern != "random":
            return grid.flags(patterns.places(self.pattern, grid, kept, None))
        with tracing.eagerly():
            scores = grid.magnitudes(tf.constant(matrix))
            return masks.keep_largest(scores, kept, blocks_of(unpruned, grid)).numpy()

    def _stage(self, theta: Theta, shape: Shape) -> SparseStage:
        return SparseStage(self.grid(shape), theta["values"], theta["rows"], theta["starts"])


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
