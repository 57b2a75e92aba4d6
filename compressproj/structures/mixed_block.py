"""Diagonal blocks whose results are mixed: Lingvo's compression option 12."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from compressproj.core.checks import whole_number
from compressproj.core.shapes import Shape, require_divisible
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.structures.base import Structure
from compressproj.structures.block_diagonal import tiles
from compressproj.structures.factored import Factored
from compressproj.structures.fitting import truncated_svd
from compressproj.structures.stages import DiagonalStage, SharedStage
from compressproj.structures.stages.base import Chain


@dataclasses.dataclass(frozen=True, repr=False)
class MixedBlock(Structure):
    """This structure multiplies by k diagonal blocks, and then mixes their results.

    The inputs are cut into k contiguous blocks, and so are the outputs of each group (a cell's
    gate). With `x_j` for input block j, output block i is the sum over j and b of
    `linear_mixer[i, j, b] · (x_j block_matrices[:, :, j])`. The variable `block_matrices` is
    `[inputs / k, outputs / k, k]`, and `linear_mixer` is `[k, k, num_bases]`. This is Lingvo's
    compression option 12.

    Args:
        num_blocks: The number of blocks, k.
        num_bases: The number of mixers that are summed. Further bases add weights, but no
            expressive power.

    Raises:
        ValueError: If an argument is not a positive whole number. Building a layer raises it if k
            does not divide the inputs and each group's outputs.

    Examples:
        >>> variables = cp.MixedBlock(4).variables(cp.Shape(32, 64))
        >>> {name: variable.shape for name, variable in variables.items()}
        {'block_matrices': (8, 16, 4), 'linear_mixer': (4, 4, 1)}
    """

    num_blocks: int
    num_bases: int = 1

    def __post_init__(self) -> None:
        self._set(**{n: whole_number(n, getattr(self, n)) for n in ("num_blocks", "num_bases")})

    def variables(self, shape: Shape) -> dict[str, Variable]:
        k = self.num_blocks
        require_divisible(self, shape, [shape.inputs, shape.units], k, "num_blocks")
        return {
            "block_matrices": Variable(
                (shape.inputs // k, shape.outputs // k, k), scale=math.sqrt(k)
            ),
            "linear_mixer": Variable((k, k, self.num_bases), power=0),
        }

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        k = self.num_blocks
        blocks = tf.reshape(theta["block_matrices"], [shape.inputs // k, shape.groups, -1, k])
        matrix = tf.einsum("aguj,ij->jagiu", blocks, tf.reduce_sum(theta["linear_mixer"], 2))
        return tf.reshape(matrix, [shape.inputs, shape.outputs])

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        """The mixer is orthogonal: a random draw of so few entries would miss the variance."""
        theta = super().init(shape, draw)
        return theta | self._over_bases(np.linalg.qr(theta["linear_mixer"][:, :, 0])[0])

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        """The tiles that one input block feeds are multiples of one matrix: an SVD of rank 1."""
        k = self.num_blocks
        mixers, blocks = truncated_svd(tiles(matrix, shape, k).reshape(k, k, -1), 1)
        norms = np.linalg.norm(mixers, axis=1, keepdims=True)
        mixers = np.where(norms > 0, mixers, 1) / np.where(norms > 0, norms, 1)
        blocks = (blocks * norms).reshape(k, shape.inputs // k, -1).transpose(1, 2, 0)
        return {"block_matrices": blocks} | self._over_bases(mixers[:, :, 0].T)

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        mixer = tf.transpose(tf.reduce_sum(theta["linear_mixer"], 2))
        return (
            DiagonalStage(tf.transpose(theta["block_matrices"], [2, 0, 1]), shape.groups),
            SharedStage(mixer, shape.groups, stride=shape.units // self.num_blocks),
        )

    def compact(self, theta: Arrays, shape: Shape) -> Factored:
        k = self.num_blocks
        blocks = theta["block_matrices"].reshape(shape.inputs // k, shape.groups, -1, k)
        return Factored("aguj,ij->ja,giu", blocks, theta["linear_mixer"].sum(2))

    def _over_bases(self, mixer: np.ndarray) -> Arrays:
        return {"linear_mixer": np.repeat(mixer[:, :, None] / self.num_bases, self.num_bases, 2)}
