"""The grid of blocks in which pruning counts."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from compressproj.core.checks import whole_number, within_limit
from compressproj.core.shapes import Patch
from compressproj.core.theta import Number

WHOLE = -1  # As the side of a block, this stands for all the inputs, or all the units of a group.


def block_shape(block: object, whole: bool = False) -> tuple[int, int]:
    """Checks the sides of a block. With `whole`, a side may be `WHOLE`."""
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise ValueError(f"block must be a pair (inputs, outputs) such as (1, 16), got {block!r}.")
    height, width = (
        WHOLE
        if whole and type(side) is int and side == WHOLE
        else whole_number(f"A block's {name}", side)
        for name, side in zip(("height", "width"), block, strict=True)
    )
    return height, width


@dataclasses.dataclass(frozen=True)
class Grid:
    """Blocks over an `[inputs, groups · units]` matrix.

    No block straddles two groups, so the last row of blocks and each group's last column may be
    partial. A partial block counts as one block.
    """

    inputs: int
    groups: int
    units: int
    block: tuple[int, int]
    patch: Patch | None = None

    def __post_init__(self) -> None:
        padded = self.rows * self.columns * math.prod(self.block)
        room = max(4 * self.inputs * self.groups * self.units, 2**28)
        what = f"The weights in whole blocks of {self.block}"
        within_limit(what, padded, room, "use blocks that are no larger than the matrix")

    @property
    def rows(self) -> int:
        return -(-self.inputs // self.block[0])

    @property
    def columns(self) -> int:
        return self.groups * -(-self.units // self.block[1])

    @property
    def gate(self) -> "Grid":
        """The grid of one group."""
        return dataclasses.replace(self, groups=1)

    @property
    def axes(self) -> tuple[int, ...]:
        """The sizes of the weight as a tensor: a convolution's patch, then both sides."""
        size = self.patch.size if self.patch else ()
        return (*size, self.inputs // math.prod(size), self.groups * self.units)

    def kept(self, sparsity: Number) -> Number:
        """The blocks left at `sparsity`; the number pruned is rounded to the nearest."""
        count = self.rows * self.columns
        if tf.is_tensor(sparsity):
            return count - tf.cast(tf.floor(sparsity * count + 0.5), tf.int64)
        return count - math.floor(sparsity * count + 0.5)

    def heights(self) -> np.ndarray:
        """The inputs in each row of blocks."""
        return np.minimum(self.block[0], self.inputs - np.arange(0, self.inputs, self.block[0]))

    def widths(self) -> np.ndarray:
        """The outputs in each column of blocks."""
        widths = np.minimum(self.block[1], self.units - np.arange(0, self.units, self.block[1]))
        return np.tile(widths, self.groups)

    def cut(self, matrix: tf.Tensor) -> tf.Tensor:
        """`[inputs, outputs] → [rows, height, columns, width]`, with zeros past the edges."""
        height, width = self.block
        grouped = tf.reshape(matrix, [self.inputs, self.groups, self.units])
        padded = tf.pad(grouped, [(0, -self.inputs % height), (0, 0), (0, -self.units % width)])
        return tf.reshape(padded, [self.rows, height, self.columns, width])

    def join(self, blocks: tf.Tensor) -> tf.Tensor:
        """The inverse of `cut`."""
        padded = tf.reshape(blocks, [self.rows * self.block[0], self.groups, -1])
        grouped = padded[: self.inputs, :, : self.units]
        return tf.reshape(grouped, [self.inputs, self.groups * self.units])

    def spread(self, flags: tf.Tensor) -> tf.Tensor:
        """Repeats `[..., columns]`, one entry a block, to `[..., outputs]`."""
        if self.block[1] == 1:
            return flags
        return tf.gather(flags, np.repeat(np.arange(self.columns), self.widths()), axis=-1)

    def magnitudes(self, matrix: tf.Tensor) -> tf.Tensor:
        """The mean |w| of each block."""
        return self.pool(tf.abs(matrix))

    def pool(self, values: tf.Tensor, pooling: str = "mean") -> tf.Tensor:
        """From one value a weight to one a block, `[rows, columns]`. "max" takes none below 0."""
        if values.dtype != tf.float64:
            values = tf.cast(values, tf.float32)
        if self.block == (1, 1):
            return values
        if pooling == "max":
            return tf.reduce_max(self.cut(values), [1, 3])
        sums = tf.reduce_sum(self.cut(values), [1, 3])
        return sums / tf.cast(tf.constant(self.heights()[:, None]) * self.widths(), sums.dtype)

    def weights(self, flags: tf.Tensor) -> tf.Tensor:
        """From one flag a block to one a weight."""
        return self.spread(tf.gather(flags, np.arange(self.inputs) // self.block[0]))

    def flags(self, places: np.ndarray) -> np.ndarray:
        """One flag a block, from the numbers `column · rows + row` of those that are set."""
        flags = np.zeros([self.columns, self.rows], bool)
        flags.flat[places] = True
        return flags.T

    def diagonal(self) -> np.ndarray:
        """Flags the blocks that hold the diagonal of a group."""
        flags = np.zeros([self.rows, self.columns // self.groups], bool)
        units = np.arange(self.units)
        flags[units // self.block[0], units // self.block[1]] = True
        return np.tile(flags, self.groups)
