"""Which position of its input each tap of a convolution reads, for each of its outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf


class Axis(NamedTuple):
    size: tf.Tensor  # of the input
    taps: int
    stride: int
    rate: int
    padding: str

    def positions(self) -> tf.Tensor:
        """`[outputs, taps]`. Those in the padding lie outside `[0, size)`."""
        reach = self.rate * (self.taps - 1)
        starts = self.size - reach if self.padding == "valid" else self.size
        outputs = tf.maximum((starts + self.stride - 1) // self.stride, 0)
        needed = tf.maximum((outputs - 1) * self.stride + reach + 1 - self.size, 0)
        before = {"valid": 0, "same": needed // 2, "causal": reach}[self.padding]
        return tf.range(outputs)[:, None] * self.stride + tf.range(self.taps) * self.rate - before


def places(axes: Sequence[Axis]) -> tf.Tensor:
    """`[*outputs, taps]`: a position of the input, counted row by row, or -1 for padding."""
    flat, inside = tf.constant(0), tf.constant(True)
    for number, axis in enumerate(axes):
        # The outputs of all axes come first, and then their taps.
        sizes = [1] * (2 * len(axes))
        sizes[number], sizes[len(axes) + number] = -1, axis.taps
        own = tf.reshape(axis.positions(), sizes)
        flat, inside = flat * axis.size + own, inside & (own >= 0) & (own < axis.size)
    found = tf.where(inside, flat, -1)
    taps = tf.reduce_prod([axis.taps for axis in axes], keepdims=True)
    return tf.reshape(found, tf.concat([tf.shape(found)[: len(axes)], taps], 0))
