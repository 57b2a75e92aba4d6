"""Products with the kept blocks of a grid, as padded gathers and batched matmuls that XLA compiles.

XLA needs fixed shapes, but the columns of a grid keep different numbers of blocks. So the columns
are sorted by that number, and taken a *bunch* at a time. A *batch* holds the next few blocks of
each column of one bunch, padded with zeros:

    column     3 0 5 | 1 4 2        With bunches of 3 columns and a depth of 2,
    batch 0    x x x | x x .  2     these 15 blocks make three batches.
               x x x | x . .
    batch 1    x x x |
               x . . |

A loop takes one batch at a time, so its memory is bounded, and its length follows the blocks kept.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

_BUNCH = 32  # The most columns in a bunch. A larger one means fewer turns, but more padding.
_INPUTS = 128  # A column of a batch reads about this many inputs.


@dataclasses.dataclass(frozen=True)
class Batches:
    """Where the kept blocks of a grid lie among the batches. A *slot* is a place in a batch."""

    block: tuple[int, int]
    slots: tf.Tensor  # [rows, columns]: each block's slot, or for one not kept the last slot
    rows: tf.Tensor  # [batches, bunch, depth]: each slot's grid row, or one past the last
    bunches: tf.Tensor  # [batches]: the bunch of each
    order: tf.Tensor  # the columns, the fullest first
    ranks: tf.Tensor  # the inverse of `order`
    count: tf.Tensor  # the batches in use

    @classmethod
    def of(cls, kept: tf.Tensor, block: tuple[int, int], capacity: int) -> "Batches":
        """`kept` is `bool[rows, columns]`. The result is void if more than `capacity` are."""
        (rows, columns), depth = kept.shape, -(-_INPUTS // block[0])
        bunches = -(-columns // _BUNCH)
        size = -(-columns // bunches)
        flags = tf.cast(kept, tf.int32)
        counts = tf.reduce_sum(flags, 0)
        order = tf.argsort(counts, direction="DESCENDING", stable=True)
        ranks = tf.math.invert_permutation(order)
        own = (tf.gather(counts, order[::size]) + depth - 1) // depth
        # A bunch's longest column is no longer than the mean of the bunch before it.
        most = capacity // (size * depth) + rows // depth + bunches + 2
        place = tf.cumsum(flags, 0, exclusive=True)
        batch = tf.gather(tf.cumsum(own, exclusive=True), ranks // size) + place // depth
        last = most * size * depth - 1
        slots = tf.minimum((batch * size + ranks % size) * depth + place % depth, last)
        slots = tf.where(kept, slots, last)
        row_of = _by_slot(slots, tf.range(rows)[:, None] + tf.zeros_like(slots), rows, last + 1)
        bunch_of = tf.reduce_sum(tf.cast(tf.range(most)[:, None] >= tf.cumsum(own), tf.int32), 1)
        row_of = tf.reshape(row_of, [most, size, depth])
        return cls(block, slots, row_of, bunch_of, order, ranks, tf.reduce_sum(own))

    @property
    def size(self) -> int:
        """The columns in each bunch."""
        return self.rows.shape[1]

    def pack(self, blocks: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        """Lays out `blocks[numbers[row, column]]` as `[batches, bunch, width, depth · height]`."""
        number_of = _by_slot(self.slots, numbers, 0, self.rows.shape.num_elements())
        packed = tf.gather(blocks, tf.reshape(number_of, self.rows.shape))
        used = self.rows < self.slots.shape[0]
        packed = tf.where(used[..., None, None], packed, tf.zeros([], blocks.dtype))
        packed = tf.reshape(packed, [*self.rows.shape[:2], -1, self.block[1]])
        return tf.transpose(packed, [0, 1, 3, 2])

    def product(self, packed: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """From `x[examples, rows · height]` to `[examples, columns · width]`."""
        read, width, examples = self._reader(x), self.block[1], tf.shape(x)[0]

        def add(batch: tf.Tensor, sums: tf.Tensor) -> tf.Tensor:
            term = tf.cast(tf.matmul(tf.gather(packed, batch), read(batch)), sums.dtype)
            bunch = tf.gather(self.bunches, batch)
            return _with_entry(sums, bunch, tf.gather(sums, bunch) + term)

        bunches = -(-self.slots.shape[1] // self.size)
        wide = tf.float32 if x.dtype.size == 2 else x.dtype
        sums = self._loop(add, tf.zeros([bunches, self.size, width, examples], wide))
        y = tf.gather(tf.reshape(sums, [bunches * self.size, width, examples]), self.ranks)
        return tf.cast(
            tf.transpose(tf.reshape(y, [self.slots.shape[1] * width, examples])), x.dtype
        )

    def gradient(self, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        """`xᵀ dy` for each slot, as `[slots, height, width]`. That of the last slot is zero."""
        read, (height, width), examples = self._reader(x), self.block, tf.shape(x)[0]
        columns = self.slots.shape[1]
        by_column = tf.transpose(tf.reshape(dy, [examples, columns, width]), [1, 0, 2])
        order = tf.reshape(tf.pad(self.order, [(0, -columns % self.size)]), [-1, self.size])

        def write(batch: tf.Tensor, sums: tf.Tensor) -> tf.Tensor:
            given = tf.gather(by_column, tf.gather(order, tf.gather(self.bunches, batch)))
            return _with_entry(sums, batch, tf.matmul(read(batch), given))

        most, _, depth = self.rows.shape
        sums = self._loop(write, tf.zeros([most, self.size, depth * height, width], x.dtype))
        return tf.reshape(sums, [-1, height, width])

    def _reader(self, x: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
        """A function from a batch to its inputs, `[bunch, depth · height, examples]`."""
        rows, height, examples = self.slots.shape[0], self.block[0], tf.shape(x)[0]
        # A row of zeros for the padding would be simpler, but XLA transposes slowly into a pad.
        table = tf.reshape(tf.transpose(x), [rows, height, examples])

        def read(batch: tf.Tensor) -> tf.Tensor:
            wanted = tf.gather(self.rows, batch)
            found = tf.gather(table, tf.minimum(wanted, rows - 1))
            found = tf.where(wanted[..., None, None] < rows, found, tf.zeros([], x.dtype))
            return tf.reshape(found, [self.size, self.rows.shape[2] * height, examples])

        return read

    def _loop(
        self, step: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], sums: tf.Tensor
    ) -> tf.Tensor:
        return tf.while_loop(
            lambda batch, _: batch < self.count,
            lambda batch, sums: (batch + 1, tf.ensure_shape(step(batch, sums), sums.shape)),
            (0, sums),
        )[1]


def _by_slot(slots: tf.Tensor, values: tf.Tensor, default: int, count: int) -> tf.Tensor:
    """For each slot, the value of the block in it. The last slot has none."""
    filled = tf.tensor_scatter_nd_update(
        tf.fill([count], default), tf.reshape(slots, [-1, 1]), tf.reshape(values, [-1])
    )
    return tf.concat([filled[:-1], [default]], 0)


def _with_entry(array: tf.Tensor, index: tf.Tensor, entry: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(array, tf.reshape(index, [1, 1]), entry[None])
