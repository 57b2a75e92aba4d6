"""The `cell` of a recurrent layer, for code that was written for a layer of Keras."""

from typing import Any

import keras
import tensorflow as tf

from recurrent.cells.base import TensorLike
from recurrent.drivers.arguments import StateLike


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
