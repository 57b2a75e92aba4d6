"""What calling a model may change, and putting it back."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from compressproj.compat import tracking
from compressproj.compat.tracking import Layer


def of(model: Layer) -> list[keras.Variable]:
    """Moving averages, seeds, metrics, and the state that Keras' RNNs keep out of `variables`."""
    carried = [
        variable
        for layer in tracking.all_layers(model)
        if isinstance(layer, keras.layers.RNN) and layer.stateful
        for variable in keras.tree.flatten(layer.states or [])
    ]
    return [*model.non_trainable_variables, *model.metrics_variables, *carried]


@contextlib.contextmanager
def preserved(*models: Layer) -> Iterator[None]:
    state = [variable for model in models for variable in of(model)]
    values = [tf.identity(tf.convert_to_tensor(variable)) for variable in state]
    try:
        yield
    finally:
        for variable, value in zip(state, values, strict=True):
            variable.assign(value)
