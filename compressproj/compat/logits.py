"""The logits that Keras keeps, under a private name, on the output of a softmax or a sigmoid."""

import functools

import keras
import tensorflow as tf

from compressproj.compat import patching

_NAME = "_keras_logits"


def behind(y: tf.Tensor) -> tf.Tensor | None:
    """The logits that Keras made `y` from, or None if `y` came from anything else."""
    _check_that_keras_keeps_them()
    return getattr(y, _NAME, None)


@functools.cache
def _check_that_keras_keeps_them() -> None:
    with tf.init_scope():
        if not hasattr(keras.activations.softmax(tf.zeros([1, 2])), _NAME):
            raise patching.missing(_NAME, "keras")
