"""Advances the schedules of a model, from a custom loop or from `fit`."""

import numbers
import warnings
from typing import Any

import keras
import tensorflow as tf

from compressproj.layers import StructuredLayer
from compressproj.matrices import part, updates
from compressproj.values import whole_number


def structured_layers(model: keras.layers.Layer) -> list[StructuredLayer]:
    """The built layers with structured matrices in `model`, itself included, each once."""
    if not isinstance(model, keras.layers.Layer):
        raise ValueError(
            f"Expected a Keras 3 model or layer, got {type(model).__name__}; "
            "for a cell's theta use cell.update(theta, step)."
        )
    layers = model._flatten_layers()
    return [layer for layer in layers if isinstance(layer, StructuredLayer) and layer.built]


def update(model: keras.layers.Layer, step: Any, *, optimizer: Any = None) -> None:
    """Applies what the schedules in `model` ask for at `step`. Works inside `tf.function`.

    Call it after each training step, with the number of steps taken. A mask update that fell
    between two calls happens at the second. Layers with `trainable=False` keep their masks.

    `optimizer` is the one that trains the model. Magnitude pruning leaves it alone, because no
    product reads a pruned weight again.
    """
    if isinstance(step, numbers.Number):
        step = whole_number("step", step, minimum=0)
    for layer in structured_layers(model):
        if layer.trainable:
            layer.assign(updates(layer.matrices, layer.theta, tf.convert_to_tensor(step)))


def shortfalls(model: keras.layers.Layer) -> list[str]:
    """One sentence for each matrix whose schedule has not finished."""
    return [
        f"{layer.name}/{name} is {shortfall}."
        for layer in structured_layers(model)
        for name, (structure, shape) in layer.matrices.items()
        if (shortfall := structure.shortfall(part(layer.theta, name), shape))
    ]


class PruningCallback(keras.callbacks.Callback):
    """Advances the schedules during `fit`, and warns if it ends before they do.

    Each layer counts the steps that it has trained since it was built, so a second `fit`, a new
    optimizer and a reloaded model all go on from where the schedule was.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        self._seen = int(self.model.optimizer.iterations)
        self._advance = tf.function(self._advance_layers, autograph=False)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # One call may stand for several steps (steps_per_execution), or for none.
        iterations = int(self.model.optimizer.iterations)
        self._advance(tf.constant(iterations - self._seen, tf.int32))
        self._seen = iterations

    def on_train_end(self, logs: Any = None) -> None:
        if unfinished := shortfalls(self.model):
            warnings.warn(
                f"Training ended before pruning did. {' '.join(unfinished)} "
                "Train for longer, or lower end_step.",
                stacklevel=2,
            )

    def _advance_layers(self, steps: tf.Tensor) -> None:
        for layer in structured_layers(self.model):
            counters = [value for key, value in layer.theta.items() if key.endswith("/step")]
            if counters and layer.trainable:
                layer.assign(updates(layer.matrices, layer.theta, counters[0] + steps))
