"""Keras' masks, and what its recurrent layers output on the steps that are masked."""

import tensorflow as tf

from recurrent.drivers.loop import Nest


def as_flags(mask: Nest) -> tf.Tensor | None:
    """Keras' mask as `bool[batch, time]`. Keras may give it in a list, or with a last axis of 1."""
    mask = tf.nest.flatten(mask)[0]
    if mask is None:
        return None
    mask = tf.cast(mask, tf.bool)
    return mask[:, :, 0] if mask.shape.rank == 3 and mask.shape[2] == 1 else mask


def sequence(
    outputs: tf.Tensor, mask: tf.Tensor | None, backwards: bool, zero_masked: bool
) -> tf.Tensor:
    """Keras gives outputs in the order computed, and zeros before the first real step.

    With `zero_masked`, it gives zeros on every masked step.
    """
    if mask is not None:
        if not zero_masked:
            mask = tf.cumsum(tf.cast(mask, tf.int32), 1, reverse=backwards) > 0
        outputs = tf.where(tf.expand_dims(mask, 2), outputs, tf.zeros([], outputs.dtype))
    return tf.reverse(outputs, [1]) if backwards else outputs


def last(final: tf.Tensor, mask: tf.Tensor | None, backwards: bool, zero_masked: bool) -> tf.Tensor:
    """The last step of `sequence`, from the output that the final state holds."""
    if mask is None:
        return final
    if zero_masked:
        mask = mask[:, :1] if backwards else mask[:, -1:]
    real = tf.reduce_any(mask, 1, keepdims=True)
    return tf.where(real, final, tf.zeros([], final.dtype))
