"""The random masks of each step. They follow from the key and the step, so they can be redrawn."""

from typing import NotRequired, TypedDict

import tensorflow as tf

from compressproj.core.theta import Tensors
from recurrent.cells.base import TensorLike
from recurrent.drivers.arguments import Settings

_PHILOX = 1  # This algorithm's counter gives four numbers at a time.


class Drawn(TypedDict):
    """Masks of the shape `[time, batch, size]`."""

    noise: Tensors  # one for each of the cell's `dropouts`
    zoneout: NotRequired[list[tf.Tensor]]  # one for each field of the state


def key(seed: TensorLike | None) -> tf.Tensor:
    """The key for a whole number or a tensor of them. None gives a new key at each call."""
    seed = tf.random.uniform([], 0, 2**62, tf.int64) if seed is None else tf.cast(seed, tf.int64)
    words = tf.reshape(seed, [-1])
    mixed = tf.reduce_sum(words * (1 + 2_654_435_761 * tf.range(tf.size(words, tf.int64))))
    return tf.cast(mixed, tf.uint64)[None]


def draw(settings: Settings, first: tf.Tensor | int, x: tf.Tensor) -> Drawn:
    """The masks for the steps of `x`, which begin at the time `first`."""
    if settings.key is None:
        return {"noise": {}}
    cell, sizes = settings.cell, tf.shape(x)
    steps, batch = sizes[settings.time_axis], sizes[1 - settings.time_axis]

    def below(stream: int, size: int, rate: float) -> tf.Tensor:
        fours = -(-size // 4)
        offset = tf.cast(first, tf.int64) * tf.cast(batch, tf.int64) * fours
        counter = tf.cast(tf.stack([offset, stream]), tf.uint64)
        uniform = tf.raw_ops.StatelessRandomUniformV2(
            shape=[steps, batch, 4 * fours], key=settings.key, counter=counter, alg=_PHILOX
        )
        return tf.cast(uniform[:, :, :size] < rate, x.dtype)

    noise = {
        name: (1 - below(stream, size, rate)) / (1 - rate)
        for stream, (name, (size, rate)) in enumerate(cell.dropouts.items())
    }
    fields = enumerate(cell.state_sizes if cell.zoneout else (), len(noise))
    zoneout = [below(stream, size, cell.zoneout) for stream, size in fields]
    return {"noise": noise, "zoneout": zoneout} if zoneout else {"noise": noise}
