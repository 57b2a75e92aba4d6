"""What code written for Keras expects of a recurrent layer: its masking, `cell` and `states`."""

from collections.abc import MutableMapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from compressproj.compat.weights import add_checkpointed_weight
from compressproj.core.nests import Nest
from recurrent.cells.base import TensorLike
from recurrent.drivers.arguments import StateLike


def mask_flags(mask: Nest) -> tf.Tensor | None:
    """Keras' mask as `bool[batch, time]`. Keras may give it in a list, or with a last axis of 1."""
    mask = tf.nest.flatten(mask)[0]
    if mask is None:
        return None
    mask = tf.cast(mask, tf.bool)
    return mask[:, :, 0] if mask.shape.rank == 3 and mask.shape[2] == 1 else mask


def masked_sequence(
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


def masked_last(
    final: tf.Tensor, mask: tf.Tensor | None, backwards: bool, zero_masked: bool
) -> tf.Tensor:
    """The last step of `masked_sequence`, from the output that the final state holds."""
    if mask is None:
        return final
    if zero_masked:
        mask = mask[:, :1] if backwards else mask[:, -1:]
    real = tf.reduce_any(mask, 1, keepdims=True)
    return tf.where(real, final, tf.zeros([], final.dtype))


class CellView:
    """`output, states = layer.cell(x, states)` takes one step, with the layer's weights."""

    def __init__(self, layer: keras.layers.Layer) -> None:
        self._layer = layer
        sizes = layer.state_size
        self.state_size, self.output_size = sizes if len(sizes) > 1 else sizes[0], sizes[0]

    def __getattr__(self, name: str) -> Any:
        """Keras' layers and their cells share `units`, `kernel`, `get_initial_state` and more."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._layer, name)

    def call(
        self, inputs: TensorLike, states: StateLike, training: bool = False
    ) -> tuple[tf.Tensor, list[tf.Tensor] | tf.Tensor]:
        x = keras.ops.convert_to_tensor(inputs)[:, None]
        self._layer.add_weights(x.shape[-1])
        _, final = self._layer.unrolled(x, states, None, training)
        return final[0], list(final) if keras.tree.is_nested(states) else final[0]

    __call__ = call


class CarriedState(keras.layers.Layer):
    """What a stateful layer carries to its next call: one variable a field, saved with the model.

    As in Keras they are no `weights`, so weights can move between models of any batch size.
    """

    def __init__(self, batch: int, sizes: list[int], dtype: str) -> None:
        super().__init__(name="state", dtype=dtype)
        for index, size in enumerate(sizes):
            options = {"shape": (batch, size), "initializer": "zeros", "trainable": False}
            add_checkpointed_weight(self, str(index), **options)
        self.built = True

    @property
    def weights(self) -> list[keras.Variable]:
        return []

    def save_own_variables(self, store: MutableMapping[str, ArrayLike]) -> None:
        for index, field in enumerate(self.variables):
            store[str(index)] = field

    def load_own_variables(self, store: MutableMapping[str, ArrayLike]) -> None:
        """A state that was saved for another batch size cannot go on, so this one starts anew."""
        for index, field in enumerate(self.variables):
            stored = np.asarray(store[str(index)]) if str(index) in store.keys() else None  # noqa: SIM118
            fits = stored is not None and stored.shape == tuple(field.shape)
            field.assign(stored if fits else np.zeros(field.shape))
