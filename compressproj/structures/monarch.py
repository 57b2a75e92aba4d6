"""Monarch matrices (Dao et al., 2022)."""

import dataclasses

import numpy as np
import tensorflow as tf

from compressproj.core.checks import whole_number
from compressproj.core.shapes import Shape, require_divisible
from compressproj.core.theta import Arrays, Theta, Variable
from compressproj.structures.base import Structure
from compressproj.structures.block_diagonal import tiles
from compressproj.structures.factored import Factored
from compressproj.structures.fitting import truncated_svd
from compressproj.structures.stages import DiagonalStage, PermutationStage
from compressproj.structures.stages.base import Chain


@dataclasses.dataclass(frozen=True, repr=False)
class Monarch(Structure):
    """This structure multiplies by two block-diagonal factors, with a permutation between them.

    Each factor has k blocks, and each of the k² tiles of their product has the rank
    `r = max(min(inputs, outputs) // k², 1)`. So a square matrix keeps about `2 / k` of its weights,
    and every input reaches every output (Dao et al., 2022). The factor `left` is
    `[k, inputs / k, k · r]`, and `right` is `[k, k · r, outputs / k]`.

    Args:
        num_blocks: The number of blocks in each factor, k.

    Raises:
        ValueError: If `num_blocks` is not a positive whole number. Building a layer raises it if k
            does not divide the inputs and the outputs of each group (a cell's gate).

    Examples:
        >>> layer = cp.ProjectionLayer(64, cp.Monarch(8), input_dim=64, use_bias=False)
        >>> layer.count_params() / (64 * 64)
        0.25
    """

    num_blocks: int

    def __post_init__(self) -> None:
        self._set(num_blocks=whole_number("num_blocks", self.num_blocks))

    def rank_of(self, shape: Shape) -> int:
        return max(min(shape.inputs, shape.outputs) // self.num_blocks**2, 1)

    def variables(self, shape: Shape) -> dict[str, Variable]:
        k, rank = self.num_blocks, self.rank_of(shape)
        require_divisible(self, shape, [shape.inputs, shape.units], k, "num_blocks")
        sizes = {
            "left": (k, shape.inputs // k, k * rank),
            "right": (k, k * rank, shape.outputs // k),
        }
        return {name: Variable(size, scale=rank**-0.25, power=0.5) for name, size in sizes.items()}

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        k, rank = self.num_blocks, self.rank_of(shape)
        left = tf.reshape(theta["left"], [k, -1, k, rank])
        right = tf.reshape(theta["right"], [k, k, rank, shape.groups, -1])
        return tf.reshape(
            tf.einsum("jair,ijrgu->jagiu", left, right), [shape.inputs, shape.outputs]
        )

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        """No two tiles share a weight, so the SVD of each is the best fit of the whole."""
        left, right = truncated_svd(tiles(matrix, shape, self.num_blocks), self.rank_of(shape))
        fitted = {"left": left.transpose(0, 2, 1, 3), "right": right.transpose(1, 0, 2, 3)}
        return {name: fitted[name].reshape(v.shape) for name, v in self.variables(shape).items()}

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        k = self.num_blocks
        return (
            DiagonalStage(theta["left"]),
            PermutationStage((k, k, self.rank_of(shape)), (1, 0, 2)),
            DiagonalStage(theta["right"], shape.groups),
        )

    def compact(self, theta: Arrays, shape: Shape) -> Factored:
        k, rank = self.num_blocks, self.rank_of(shape)
        left = theta["left"].reshape(k, -1, k, rank)
        right = theta["right"].reshape(k, k, rank, shape.groups, -1)
        return Factored("jair,ijrgu->ja,giu", left, right)
