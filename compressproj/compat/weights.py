"""Adds weights to a Keras layer in the ways that `add_weight` alone does not allow."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from compressproj.compat import patching


def add_checkpointed_weight(layer: keras.layers.Layer, key: str, **options: Any) -> keras.Variable:
    """Adds a weight that `tf.train.Checkpoint` finds under `key`, though it is no attribute."""
    patching.require(layer, "_track_trackable")
    with _creating_variables():
        variable = layer.add_weight(**options)
        layer._track_trackable(variable, key)
    return variable


@contextlib.contextmanager
def unlocked(layer: keras.layers.Layer) -> Iterator[None]:
    """Inside, a layer that is already built takes new weights."""
    patching.require(layer, "_tracker")
    layer._tracker.unlock()
    try:
        yield
    finally:
        layer._tracker.lock()


@contextlib.contextmanager
def _creating_variables() -> Iterator[None]:
    """Variables get their values at once, also while Keras only pretends to run a model.

    A checkpoint that was restored before the model was built can then fill them.
    """
    global_state = patching.find("keras.src.backend.common.global_state")
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        with contextlib.nullcontext() if scope is None else tf.init_scope():
            yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)
