"""The random masks of each step. They follow from the key and the step, so can be redrawn."""

from typing import Any

import tensorflow as tf

from recurrent.cells.base import Cell

_PHILOX = 1  # Its counter gives four numbers at a time.


def key(seed: Any) -> tf.Tensor:
    """From a whole number or a tensor of them. With None, a new one at each call."""
    seed = tf.random.uniform([], 0, 2**62, tf.int64) if seed is None else tf.cast(seed, tf.int64)
    words = tf.reshape(seed, [-1])
    mixed = tf.reduce_sum(words * (1 + 2_654_435_761 * tf.range(tf.size(words, tf.int64))))
    return tf.cast(mixed, tf.uint64)[None]


def draw(cell: Cell, key: Any, first: Any, steps: Any, batch: Any, dtype: Any) -> dict[str, Any]:
    """The controls "noise" and "zoneout", time-major, for the steps from `first` on."""
    if key is None:
        return {"noise": {}}

    def below(stream: int, size: int, rate: float) -> tf.Tensor:
        fours = -(-size // 4)
        offset = tf.cast(first, tf.int64) * tf.cast(batch, tf.int64) * fours
        counter = tf.cast(tf.stack([offset, stream]), tf.uint64)
        uniform = tf.raw_ops.StatelessRandomUniformV2(
            shape=[steps, batch, 4 * fours], key=key, counter=counter, alg=_PHILOX
        )
        return tf.cast(uniform[:, :, :size] < rate, dtype)

    noise = {
        name: (1 - below(stream, size, rate)) / (1 - rate)
        for stream, (name, (size, rate)) in enumerate(cell.dropouts.items())
    }
    fields = enumerate(cell.state_sizes if cell.zoneout else (), len(noise))
    zoneout = [below(stream, size, cell.zoneout) for stream, size in fields]
    return {"noise": noise} | ({"zoneout": zoneout} if zoneout else {})
