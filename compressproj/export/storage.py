"""The form in which each export format stores a frozen matrix best, read from its stages."""

import dataclasses
import warnings

import numpy as np
import tensorflow as tf

from compressproj.backend.einsum import Product
from compressproj.compat.tracing import arrays
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Theta
from compressproj.structures import BlockSparse, Clustered, Dense, Structure
from compressproj.structures.matrices import Held
from compressproj.structures.stages.codebook import CodebookStage
from compressproj.structures.stages.sparse import SparseStage


def for_saved_model(matrix: Held) -> tuple[Structure, Arrays]:
    """A SavedModel stores variables as they are, so codes get a narrower type."""
    structure, theta = matrix.structure, arrays(matrix.theta)
    if type(structure) is Clustered:
        structure = structure.with_narrow_codes()
    return structure, theta


def for_tflite(matrix: Held) -> tuple[Structure, Arrays]:
    """A codebook is written out, and a sparse matrix becomes a constant with zeros in it."""
    stage = matrix.only_stage()
    if isinstance(stage, CodebookStage):
        warnings.warn(
            f"TFLite has no codebooks, so it stores each weight of {matrix.structure} in full; "
            "use quantize='int8' to make it smaller.",
            stacklevel=1,
        )
        stage = stage.looked_up()
        if not isinstance(stage, SparseStage):
            return Dense(), arrays({"w": stage.matrix})
    if isinstance(stage, SparseStage):
        sparse = BlockSparse.keeping(stage.values.shape[0], stage.grid)
        constant = _SparseConstant(sparse.sparsity, sparse.block, matrix=np.asarray(stage.matrix()))
        return constant, arrays(stage.theta())
    return matrix.structure, arrays(matrix.theta)


def sparse_block(matrix: Held) -> tuple[int, int] | None:
    """The shape of the blocks, if the matrix stores only those that it keeps."""
    stage = matrix.only_stage()
    return stage.grid.block if isinstance(stage, SparseStage) else None


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class _SparseConstant(BlockSparse):
    """Multiplies by a constant with zeros in it, which TFLite's converter stores as sparse."""

    matrix: np.ndarray

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<{BlockSparse(self.sparsity, self.block)} as a constant>"

    def product(self, theta: Theta, shape: Shape, path: str, transposed: bool = False) -> Product:
        matrix = self.matrix.T if transposed else self.matrix

        # TFLite's sparse kernels read the inputs in runs, and go wrong if the last is partial.
        missing = -len(matrix) % (4 if self.block[0] % 16 else 16)
        # The padding meets zeros in x. Zeros inside a kept block would hide it from the converter.
        whole_blocks = self.block[0] > 1 and not transposed
        padded = np.pad(matrix, [(0, missing), (0, 0)], "edge" if whole_blocks else "constant")

        def product(x: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(x, [-1, len(matrix)])
            rows = tf.pad(rows, [(0, 0), (0, missing)]) if missing else rows
            y = rows @ tf.cast(padded, x.dtype)
            y = tf.reshape(y, tf.concat([tf.shape(x)[:-1], matrix.shape[1:]], 0))
            y.set_shape([*x.shape[:-1], matrix.shape[1]])
            return y

        return product
