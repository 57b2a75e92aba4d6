"""Layers without weights that go before or after a converted layer, for what Keras 3's lacks."""

from typing import Any

import keras
import tensorflow as tf

from compressproj.converting.legacy.functions import register


class _Adapter(keras.layers.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})

    def build(self, inputs_shape: Any) -> None:
        """It has no weights. Without this method Keras would run it on floats to find any."""

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@register
class DropMask(_Adapter):
    """Follows a layer that hands a mask on in Keras 3 only."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.identity(inputs)


@register
class MaskOf(_Adapter):
    """A recurrent layer of Keras 3 that is given a state obeys only a mask that it is given too."""

    def call(self, inputs: tf.Tensor, mask: Any = None) -> Any:
        return mask

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape[:2], "bool")


@register
class SwapTime(_Adapter):
    """Swaps the first two axes, the mask's too, around a recurrent layer that was time-major."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return keras.ops.swapaxes(inputs, 0, 1)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None if mask is None else keras.ops.swapaxes(mask, 0, 1)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        first, second, *rest = inputs.shape
        return keras.KerasTensor((second, first, *rest), inputs.dtype)


@register
class Pad(_Adapter):
    """A ragged tensor as a dense one. With `masked` it has a mask for the rows' lengths."""

    def __init__(self, masked: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.masked = masked

    def call(self, inputs: tf.RaggedTensor) -> tf.Tensor:
        dense = inputs.to_tensor()
        if self.masked:
            dense._keras_mask = tf.sequence_mask(inputs.row_lengths(), tf.shape(dense)[1])
        return dense

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"masked": self.masked}


@register
class Unpad(_Adapter):
    """`[dense, ragged]` → `dense` in the rows of `ragged`. `backwards` has the padding first."""

    def __init__(self, backwards: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backwards = backwards

    def call(self, inputs: list[Any]) -> tf.RaggedTensor:
        dense, ragged = inputs
        if self.backwards:
            real = tf.sequence_mask(ragged.row_lengths(), tf.shape(dense)[1])
            return tf.ragged.boolean_mask(dense, real[:, ::-1])
        lengths = ragged.nested_row_lengths()[: len(dense.shape) - 2]
        return tf.RaggedTensor.from_tensor(dense, lengths)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype, ragged=True)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"backwards": self.backwards}


@register
class AddLoss(_Adapter):
    """`[output, *losses]` → `output`. A graph of Keras 3 runs only what leads to an output."""

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        for loss in inputs[1:]:
            self.add_loss(loss)
        return inputs[0]

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        return super().compute_output_spec(inputs[0])
