"""Pruning masks of one bit a block, and the exact choice of the blocks to keep.

Column c of a row is bit `c % 32` of word `c // 32`. A word is an int32, which a variable holds as
an int64 of the same value.
"""

import numpy as np
import tensorflow as tf

from compressproj.backend import einsum
from compressproj.compat import tracing
from compressproj.core.checks import check_blocks
from compressproj.core.theta import Number

_BITS = (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32)


def words(columns: int) -> int:
    return -(-columns // 32)


def pack(flags: tf.Tensor) -> tf.Tensor:
    """`bool[rows, columns] → int64[rows, words]`."""
    rows, columns = flags.shape
    padded = tf.pad(tf.cast(flags, tf.int32), [(0, 0), (0, -columns % 32)])
    return tf.cast(tf.reduce_sum(tf.reshape(padded, [rows, -1, 32]) * _BITS, -1), tf.int64)


def unpack(mask: tf.Tensor, columns: int) -> tf.Tensor:
    """`int64[..., words] → bool[..., columns]`."""
    mask = tf.cast(mask, tf.int32)
    if tracing.exporting():
        flags = _bits_by_subtraction(mask)
    else:
        flags = tf.not_equal(tf.bitwise.bitwise_and(tf.expand_dims(mask, -1), _BITS), 0)
    return einsum.reshape_last(flags, 2, [32 * words(columns)])[..., :columns]


def _bits_by_subtraction(mask: tf.Tensor) -> tf.Tensor:
    """TFLite and ONNX lack bitwise ops, and runtimes differ in how they divide whole numbers."""
    bits = [mask < 0]
    rest = mask - tf.cast(bits[0], tf.int32) * _BITS[31]
    for value in _BITS[30::-1]:
        bits.append(rest >= value)
        rest -= tf.cast(bits[-1], tf.int32) * value
    return tf.stack([tf.cast(bit, tf.int32) for bit in reversed(bits)], -1) > 0


def count(mask: tf.Tensor) -> tf.Tensor:
    bits = tf.raw_ops.PopulationCount(x=tf.cast(mask, tf.int32))
    return tf.reduce_sum(tf.cast(bits, tf.int64))


def keep_largest(scores: tf.Tensor, kept: Number, allowed: tf.Tensor | None = None) -> tf.Tensor:
    """Flags exactly `kept` of the `scores`, those not `allowed` last.

    Ties go to the lower row, then the lower column. NaN ranks highest, so that pruning cannot
    hide a run that has diverged.
    """
    check_blocks("that are ranked together", scores.shape.num_elements())
    scores = tf.where(tf.math.is_nan(scores), tf.constant(np.inf, scores.dtype), scores)
    if allowed is not None:
        lowest = tf.constant(-np.inf, scores.dtype)
        scores = tf.where(allowed, tf.maximum(scores, scores.dtype.min), lowest)
    flat = tf.reshape(scores, [-1])
    kept = tf.cast(kept, tf.int32)
    position = tf.maximum(kept - 1, 0)
    if tracing.compiling():
        threshold = tf.gather(tf.sort(flat, direction="DESCENDING"), position)
    else:
        threshold = tf.raw_ops.NthElement(input=flat, n=position, reverse=True)
    above, tied = flat > threshold, tf.equal(flat, threshold)
    room = kept - tf.reduce_sum(tf.cast(above, tf.int32))
    flags = above | (tied & (tf.cumsum(tf.cast(tied, tf.int32)) <= room))
    return tf.reshape(flags, scores.shape)
