"""Block-diagonal matrices: Lingvo's compression option 10."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from compressproj.core.checks import one_of, whole_number
from compressproj.core.shapes import Shape, require_divisible
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.structures import solving
from compressproj.structures.base import Cost, Structure
from compressproj.structures.compact import Sparse
from compressproj.structures.objective import Objective
from compressproj.structures.stages import DiagonalStage
from compressproj.structures.stages.base import Chain


@dataclasses.dataclass(frozen=True, repr=False)
class BlockDiagonal(Structure):
    """This structure keeps only k blocks on the diagonal, which hold `1 / k` of the weights.

    The inputs are cut into k equal blocks, and so are the outputs of each group (a cell's gate).
    Input block j feeds only block j of each group's outputs, so another layer must mix the blocks.

    Args:
        num_blocks: The number of blocks, k.
        method: How a layer holds the weights. With `"loop"`, `c_matrix` is
            `[k, inputs / k, outputs / k]`, and the columns of a block run through the groups in
            turn. With `"mask"`, `c_matrix` is `[inputs, outputs]`, beside a fixed `c_mask` of that
            shape. Both methods multiply by the blocks alone, and store only those in a file.

    Raises:
        ValueError: If `num_blocks` is not a positive whole number, or `method` is unknown. Building
            a layer raises it if k does not divide the inputs and each group's outputs.

    Examples:
        >>> layer = cp.ProjectionLayer(4, cp.BlockDiagonal(2))
        >>> layer.load_dense(np.ones((4, 4)))
        >>> print(layer.to_dense().numpy())
        [[1. 1. 0. 0.]
         [1. 1. 0. 0.]
         [0. 0. 1. 1.]
         [0. 0. 1. 1.]]
    """

    num_blocks: int
    method: str = "loop"

    def __post_init__(self) -> None:
        self._set(num_blocks=whole_number("num_blocks", self.num_blocks))
        one_of("method", self.method, ("loop", "mask"))

    def variables(self, shape: Shape) -> dict[str, Variable]:
        k = self.num_blocks
        require_divisible(self, shape, [shape.inputs, shape.units], k, "num_blocks")
        if self.method == "loop":
            sizes = (k, shape.inputs // k, shape.outputs // k)
            return {"c_matrix": Variable(sizes, scale=math.sqrt(k))}
        full = (shape.inputs, shape.outputs)
        mask = Variable(full, "int64", trainable=False, role="mask")
        return {"c_matrix": Variable(full), "c_mask": mask}

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        matrix = tf.convert_to_tensor(theta["c_matrix"])
        if self.method == "mask":
            return tf.where(tf.cast(theta["c_mask"], tf.bool), matrix, tf.zeros([], matrix.dtype))
        k = self.num_blocks
        blocks = tf.reshape(matrix, [k, shape.inputs // k, shape.groups, 1, shape.units // k])
        on_diagonal = np.eye(k, dtype=bool).reshape(k, 1, 1, k, 1)
        spread = tf.where(on_diagonal, blocks, tf.zeros([], matrix.dtype))
        return tf.reshape(spread, [shape.inputs, shape.outputs])

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        self.variables(shape)
        return self.decode(
            {"c_matrix": draw.variable(self._looped.variables(shape)["c_matrix"])}, shape
        )

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        return self.decode({"c_matrix": self._diagonal(matrix, shape)}, shape)

    def calibrated(self, theta: Arrays, shape: Shape, objective: Objective) -> Arrays:
        ones = self._looped.from_dense(np.ones_like(objective.target), shape)
        kept = BlockDiagonal(self.num_blocks, "mask").decode(ones, shape)["c_mask"] != 0
        return self.from_dense(solving.on_mask(objective, kept), shape)

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        if self.method == "loop":
            return (DiagonalStage(theta["c_matrix"], shape.groups),)
        k = self.num_blocks
        bands = tf.reshape(theta["c_matrix"], [k, -1, k, shape.units // k])
        blocks = tf.stack([band[:, j] for j, band in enumerate(tf.unstack(bands))])
        blocks = tf.reshape(blocks, [k, shape.inputs // k, shape.outputs // k])
        return (DiagonalStage(blocks, shape.groups),)

    def freeze(self, theta: Theta, shape: Shape) -> tuple[Structure, Arrays]:
        return self._looped, self.encode(theta, shape)

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        matrix = np.asarray(theta["c_matrix"])
        return {"c_matrix": matrix if self.method == "loop" else self._diagonal(matrix, shape)}

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        if self.method == "loop":
            return stored
        k, blocks = self.num_blocks, stored["c_matrix"]
        matrix = np.zeros([k, shape.inputs // k, shape.groups, k, shape.units // k], blocks.dtype)
        mask = np.zeros(matrix.shape, np.int64)
        for j in range(k):
            matrix[j, :, :, j] = blocks[j].reshape(matrix[j, :, :, j].shape)
            mask[j, :, :, j] = 1
        full = (shape.inputs, shape.outputs)
        return {"c_matrix": matrix.reshape(full), "c_mask": mask.reshape(full)}

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        blocks = self.encode(theta, shape)["c_matrix"]
        return Cost(blocks.size, blocks.nbytes, blocks.size)

    def compact(self, theta: Arrays, shape: Shape) -> Sparse | None:
        from scipy import sparse

        if self.method == "mask":
            return None
        k, blocks = self.num_blocks, theta["c_matrix"]
        outputs = np.arange(shape.outputs).reshape(shape.groups, k, -1).swapaxes(0, 1)
        columns = np.broadcast_to(outputs.reshape(k, 1, -1), blocks.shape).ravel()
        parts = blocks.ravel(), columns, np.arange(shape.inputs + 1) * blocks.shape[2]
        return Sparse(sparse.csr_array(parts, (shape.inputs, shape.outputs)))

    @property
    def _looped(self) -> "BlockDiagonal":
        return BlockDiagonal(self.num_blocks)

    def _diagonal(self, matrix: np.ndarray, shape: Shape) -> np.ndarray:
        """The `[k, inputs / k, outputs / k]` blocks of a full matrix."""
        k = self.num_blocks
        return tiles(matrix, shape, k)[range(k), range(k)]


def tiles(matrix: np.ndarray, shape: Shape, k: int) -> np.ndarray:
    """`[input block, output block, inputs / k, outputs / k]`, with all groups in each tile."""
    cut = matrix.reshape(k, shape.inputs // k, shape.groups, k, shape.units // k)
    return cut.transpose(0, 3, 1, 2, 4).reshape(k, k, shape.inputs // k, shape.outputs // k)
