"""Layers without weights that go around a converted layer, and do what its Keras 3 class cannot."""

from typing import Any

import keras
import tensorflow as tf

from compressproj.compat import symbolic
from compressproj.importers.tf_keras.layers.functions import register
from compressproj.importers.tf_keras.layers.tensors import Mask, Nest, Sizes, Symbolic, Tensor


class Adapter(keras.layers.Layer):
    """Takes its inputs in their own dtypes, and hands no mask on."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})

    def build(self, inputs_shape: Nest[Sizes]) -> None:
        """Builds nothing. Without this method Keras would run the layer on floats to build it."""

    def compute_mask(self, inputs: Nest[Tensor], mask: Nest[Mask] = None) -> Mask:
        return None

    def compute_output_spec(self, inputs: Symbolic) -> Symbolic:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


@register
class DropMask(Adapter):
    """Ends the mask after a layer that hands it on in Keras 3, but did not in tf_keras."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.identity(inputs)


@register
class MaskOf(Adapter):
    """Gives the mask of its input as a tensor.

    When a recurrent layer of Keras 3 is called with a state, it obeys only a mask that is among the
    arguments of that call.
    """

    def call(self, inputs: tf.Tensor, mask: Mask = None) -> Mask:
        return mask

    def compute_output_spec(self, inputs: Symbolic, mask: Mask = None) -> Symbolic:
        return keras.KerasTensor(inputs.shape[:2], "bool")


@register
class SwapTime(Adapter):
    """Swaps the first two axes, the mask's too, around a recurrent layer that was time-major."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return keras.ops.swapaxes(inputs, 0, 1)

    def compute_mask(self, inputs: Tensor, mask: Mask = None) -> Mask:
        return None if mask is None else keras.ops.swapaxes(mask, 0, 1)

    def compute_output_spec(self, inputs: Symbolic) -> Symbolic:
        first, second, *rest = inputs.shape
        return keras.KerasTensor((second, first, *rest), inputs.dtype)


@register
class Pad(Adapter):
    """Turns a ragged tensor into a dense one. With `masked`, a mask marks the padding."""

    def __init__(self, masked: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.masked = masked

    def call(self, inputs: tf.RaggedTensor) -> tf.Tensor:
        dense = inputs.to_tensor()
        if self.masked:
            symbolic.with_mask(dense, tf.sequence_mask(inputs.row_lengths(), tf.shape(dense)[1]))
        return dense


@register
class Unpad(Adapter):
    """Takes `[dense, ragged]`, and cuts the rows of `dense` to the lengths of those of `ragged`.

    With `backwards`, the padding is at the start of each row of `dense`.
    """

    def __init__(self, backwards: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backwards = backwards

    def call(self, inputs: list[tf.Tensor | tf.RaggedTensor]) -> tf.RaggedTensor:
        dense, ragged = inputs
        if self.backwards:
            real = tf.sequence_mask(ragged.row_lengths(), tf.shape(dense)[1])
            return tf.ragged.boolean_mask(dense, real[:, ::-1])
        lengths = ragged.nested_row_lengths()[: len(dense.shape) - 2]
        return tf.RaggedTensor.from_tensor(dense, lengths)

    def compute_output_spec(self, inputs: list[Symbolic]) -> Symbolic:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype, ragged=True)


@register
class AddLoss(Adapter):
    """Takes `[output, *losses]`, adds the losses to the model's, and returns `output`.

    The losses must pass through a layer on the way to an output, since a graph of Keras 3 runs
    nothing else.
    """

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        for loss in inputs[1:]:
            self.add_loss(loss)
        return inputs[0]

    def compute_output_spec(self, inputs: list[Symbolic]) -> Symbolic:
        return super().compute_output_spec(inputs[0])
