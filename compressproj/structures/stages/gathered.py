"""The product of a sparse or a masked stage under XLA, whose work follows the blocks kept.

The gradients of a product are a transposed product and a weight gradient, and so are theirs. So
these two functions of a stage have derivatives of any order.
"""

import abc
import math
from collections.abc import Callable
from typing import Self

import numpy as np
import tensorflow as tf

from compressproj.backend import einsum, paths
from compressproj.backend.einsum import Product
from compressproj.backend.gathering import Batches
from compressproj.compat import tracing
from compressproj.pruning.grid import Grid
from compressproj.structures.stages.base import Stage

_LEAST_WEIGHTS = 2**19  # In a smaller matrix, the loop's own cost outweighs what it saves.
_LEAST_BLOCK = 16  # Smaller blocks, and so n of m, lose to the full matrix at any useful density.
_ACCELERATOR_SIDE = 128  # The side of a TPU's matrix unit, which a smaller block leaves idle.

Pair = tuple[tf.Tensor, tf.Tensor]


class BlockStage(Stage):
    """A stage that keeps some blocks of its `grid`."""

    grid: Grid

    @property
    def sizes(self) -> tuple[int, int]:
        return self.grid.inputs, self.grid.groups * self.grid.units

    @property
    @abc.abstractmethod
    def weights(self) -> tf.Tensor:
        """The tensor that is trained."""

    @property
    @abc.abstractmethod
    def known_count(self) -> int | None:
        """The number of blocks kept, if the shapes tell it."""

    @abc.abstractmethod
    def with_weights(self, weights: tf.Tensor) -> Self: ...

    @abc.abstractmethod
    def matrix(self) -> tf.Tensor: ...

    @abc.abstractmethod
    def blocks(self) -> tf.Tensor:
        """`[count, height, width]`: the blocks kept, and perhaps others."""

    @abc.abstractmethod
    def numbers(self) -> tf.Tensor:
        """`[rows, columns]`: the place of each kept block among `blocks`, and -1 for the others."""

    @abc.abstractmethod
    def picked(self, blocks: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        """The `weights` whose block at each place of the grid is `blocks[places[row, column]]`."""

    @abc.abstractmethod
    def reordered(self, order: np.ndarray) -> Self:
        """The stage whose input i is this one's input `order[i]`, for the native products alone."""

    def einsum(self, transposed: bool) -> Product:
        if capacity := _capacity(self):
            return _gathered(self, transposed, capacity)
        return einsum.computed_product(self.matrix(), transposed)


def _capacity(stage: BlockStage) -> int:
    """The most blocks that are gathered, here and now. With more, the full matrix is the faster."""
    grid, area = stage.grid, math.prod(stage.grid.block)
    if not tracing.compiling() or tracing.exporting():
        return 0
    if math.prod(stage.sizes) < _LEAST_WEIGHTS or area < _LEAST_BLOCK:
        return 0
    if paths.accelerators() and min(grid.block) < _ACCELERATOR_SIDE:
        return 0
    # On the CPU, the density at which the two break even follows the side of a block.
    most = int(grid.rows * grid.columns * min(math.sqrt(area) / 36, 0.35))
    count = stage.known_count
    if count is None:
        return most
    return count if count <= most else 0


def _gathered(stage: BlockStage, transposed: bool, capacity: int) -> Product:
    grid, weights = stage.grid, tf.convert_to_tensor(stage.weights)
    numbers, blocks = stage.numbers(), stage.blocks()
    if transposed:
        numbers, blocks = tf.transpose(numbers), tf.transpose(blocks, [0, 2, 1])
    batches = Batches.of(numbers >= 0, tuple(blocks.shape[1:]), capacity)
    packed, fits = batches.pack(blocks, numbers), _fits(stage, numbers, capacity)
    matrix = None if fits is None else stage.matrix()

    def by_blocks(x: tf.Tensor) -> tf.Tensor:
        y = batches.product(packed, _padded(x, grid, outputs=transposed))
        return _trimmed(y, x, grid, outputs=not transposed)

    @tracing.custom_gradient
    def product(x: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Pair]]:
        def gradient(dy: tf.Tensor) -> Pair:
            dy, own = tf.ensure_shape(dy, y.shape), stage.with_weights(weights)
            pair = (dy, x) if transposed else (x, dy)
            return own.einsum(not transposed)(dy), _weight_gradient(own, *pair, capacity)

        with tracing.unrecorded():
            if fits is None:
                y = by_blocks(x)
            else:
                y = tf.cond(
                    fits, lambda: by_blocks(x), lambda: einsum.matmul(x, matrix, transposed)
                )
        return y, gradient

    return lambda x: product(x, weights)


def _weight_gradient(stage: BlockStage, x: tf.Tensor, dy: tf.Tensor, capacity: int) -> tf.Tensor:
    grid, numbers = stage.grid, stage.numbers()

    @tracing.custom_gradient
    def summed(x: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Pair]]:
        def by_blocks() -> tf.Tensor:
            batches = Batches.of(numbers >= 0, grid.block, capacity)
            sums = batches.gradient(
                _padded(x, grid, outputs=False), _padded(dy, grid, outputs=True)
            )
            return stage.picked(sums, batches.slots)

        def in_full() -> tf.Tensor:
            rows = (tf.reshape(each, [-1, each.shape[-1]]) for each in (x, dy))
            return stage.with_weights(tf.matmul(*rows, transpose_a=True)).matrix()

        def gradient(weights: tf.Tensor) -> Pair:
            own = stage.with_weights(tf.ensure_shape(weights, stage.weights.shape))
            return own.einsum(True)(dy), own.einsum(False)(x)

        fits = _fits(stage, numbers, capacity)
        with tracing.unrecorded():
            return by_blocks() if fits is None else tf.cond(fits, by_blocks, in_full), gradient

    return summed(x, dy)


def _fits(stage: BlockStage, numbers: tf.Tensor, capacity: int) -> tf.Tensor | None:
    """Whether a pruning mask keeps few enough blocks, or None for a stage that is known to."""
    if stage.known_count is not None:
        return None
    return tf.reduce_sum(tf.cast(numbers >= 0, tf.int32)) <= capacity


def _side(grid: Grid, outputs: bool) -> tuple[int, int, int]:
    """The groups of one side of the matrix, their features, and the padding to whole blocks."""
    groups, size = (grid.groups, grid.units) if outputs else (1, grid.inputs)
    return groups, size, -size % grid.block[outputs]


def _padded(x: tf.Tensor, grid: Grid, outputs: bool) -> tf.Tensor:
    groups, size, padding = _side(grid, outputs)
    padded = tf.pad(tf.reshape(x, [-1, groups, size]), [(0, 0), (0, 0), (0, padding)])
    return tf.reshape(padded, [-1, groups * (size + padding)])


def _trimmed(y: tf.Tensor, like: tf.Tensor, grid: Grid, outputs: bool) -> tf.Tensor:
    """The inverse of `_padded`, with the leading axes of `like`."""
    groups, size, padding = _side(grid, outputs)
    y = tf.reshape(y, [-1, groups, size + padding])[:, :, :size]
    y = tf.reshape(y, tf.concat([tf.shape(like)[:-1], [groups * size]], 0))
    return tf.ensure_shape(y, [*like.shape[:-1], groups * size])
