"""Lets calibration see the rows that each matrix multiplies, during an eager run."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator

import keras
import numpy as np
import tensorflow as tf

# For the `id` of a layer and the name of its matrix, the input of each product and its mask. An
# embedding has the ids that it looks up instead.
Seen = dict[tuple[int, str], list[tuple[tf.Tensor, tf.Tensor | None]]]

_watch = contextvars.ContextVar[tuple[Collection[int], Seen] | None]("watch", default=None)


@contextlib.contextmanager
def layers(watched: Collection[keras.layers.Layer]) -> Iterator[Seen]:
    """Yields a dict that fills as those layers are called."""
    seen: Seen = {}
    token = _watch.set(({id(layer) for layer in watched}, seen))
    try:
        yield seen
    finally:
        _watch.reset(token)


def is_watched(layer: keras.layers.Layer) -> bool:
    watch = _watch.get()
    return watch is not None and id(layer) in watch[0] and tf.executing_eagerly()


def show(layer: keras.layers.Layer, name: str, x: tf.Tensor, mask: tf.Tensor | None) -> None:
    """Notes the `[..., inputs]` of one product, and the mask of its rows."""
    watch = _watch.get()
    assert watch is not None
    watch[1].setdefault((id(layer), name), []).append((x, mask))


def real_rows(x: tf.Tensor, mask: tf.Tensor | np.ndarray | None) -> tf.Tensor:
    """The rows of `x` that are no padding. A mask of other sizes says nothing about them."""
    if mask is not None and x.shape[: min(len(mask.shape), x.shape.rank - 1)] == mask.shape:
        x = tf.boolean_mask(x, tf.cast(mask, tf.bool))
    return tf.reshape(x, [-1, x.shape[-1]])
