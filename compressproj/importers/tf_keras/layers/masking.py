"""Layers of Keras 3, changed to treat a mask as those of tf_keras do.

A model without masks gets Keras' own layers in their place.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from compressproj.compat import attention, symbolic
from compressproj.importers.tf_keras.layers.functions import register
from compressproj.importers.tf_keras.layers.tensors import Mask, Nest, Tensor
from compressproj.models import nodes


class _Merge:
    """Merges as tf_keras does: a step is real only if all masks say so.

    In Keras 3 one mask is enough to make a step real, and the masks change the values.
    """

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        return super().call([_without_mask(x) for x in inputs])  # type: ignore[misc]

    def compute_mask(self, inputs: list[Tensor], mask: list[Mask] | None = None) -> Mask:
        masks = [each for each in mask or () if each is not None]
        return functools.reduce(keras.ops.logical_and, masks) if masks else None


@register
class Concatenate(keras.layers.Concatenate):
    """Concatenates as tf_keras does: a step is real only if all masks say so."""

    def compute_mask(self, inputs: list[Tensor], mask: list[Mask] | None = None) -> Mask:
        if mask is None or all(each is None for each in mask):
            return None
        parts = [
            keras.ops.ones_like(x, "bool") if each is None else each
            for x, each in zip(inputs, mask, strict=True)
        ]
        rank = len(inputs[0].shape)
        parts = [keras.ops.all(p, axis=-1) if len(p.shape) == rank else p for p in parts]
        if self.axis % rank == rank - 1:
            return functools.reduce(keras.ops.logical_and, parts)
        return keras.ops.concatenate(parts, self.axis % rank)


class _Recurrent:
    """Makes a recurrent layer hand its mask on."""

    def __init__(self, *positional: Any, **named: Any) -> None:
        super().__init__(*positional, **named)
        self.supports_masking = True


@register
class RNN(_Recurrent, keras.layers.RNN):
    def reset_state(self) -> None:
        """Zeroes the states. Keras' own method fails on the nested states of stacked cells."""
        for state in keras.tree.flatten(self.states or []):
            state.assign(keras.ops.zeros_like(state))


@register
class Bidirectional(_Recurrent, keras.layers.Bidirectional):
    def __init__(self, *positional: Any, **named: Any) -> None:
        super().__init__(*positional, **named)
        # Without this the two layers would warn that the mask is lost.
        self.forward_layer.supports_masking = self.backward_layer.supports_masking = True

    def compute_mask(self, _: Nest[Tensor], mask: Mask) -> list[Mask] | None:
        """Returns the masks of the output sequences. The states that follow them have none."""
        return [mask] * (1 if self.merge_mode else 2) if self.return_sequences else None


@register
class Softmax(keras.layers.Softmax):
    """Gives equal shares where everything is masked. Keras 3 gives zeros there."""

    def __init__(
        self, axis: int | Sequence[int] = -1, robust_masking: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(axis, **kwargs)
        self.robust_masking = robust_masking

    def call(self, inputs: tf.Tensor, mask: Mask = None) -> tf.Tensor:
        return super().call(_lowered(inputs, mask, self.robust_masking))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"robust_masking": self.robust_masking}


class _Attention(attention.ScoreMasking):
    """Lets a query for which every key is masked attend to all keys alike."""

    def masked_scores(self, scores: tf.Tensor, mask: Mask) -> tf.Tensor:
        return _lowered(scores, mask)


@register
class MultiHeadAttention(attention.ScoreMasking, keras.layers.MultiHeadAttention):
    """Lets a query for which every key is masked attend to all keys alike.

    The layer also leaves the masks on its inputs, for the other layers that read those inputs.
    """

    def __init__(self, *positional: Any, softmax_robust_masking: bool = False, **named: Any):
        # Keras 3 would also put the regularizer on the queries, keys and values.
        regularizer = keras.regularizers.get(named.pop("activity_regularizer", None))
        super().__init__(*positional, **named)
        self.activity_regularizer = regularizer
        self.softmax_robust_masking = softmax_robust_masking

    def call(
        self,
        query: tf.Tensor,
        value: tf.Tensor,
        key: tf.Tensor | None = None,
        query_mask: Mask = None,
        value_mask: Mask = None,
        key_mask: Mask = None,
        attention_mask: Mask = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
    ) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        query, value = _without_mask(query), _without_mask(value)
        masks = {"query_mask": query_mask, "value_mask": value_mask, "key_mask": key_mask}
        mask = self.joint_mask(
            query, value, **masks, attention_mask=attention_mask, use_causal_mask=use_causal_mask
        )
        outputs = super().call(
            query,
            value,
            None if key is None else _without_mask(key),
            attention_mask=mask,
            return_attention_scores=True,  # Otherwise Keras would not use `masked_scores`.
            training=training,
        )
        return outputs if return_attention_scores else outputs[0]

    def masked_scores(self, scores: tf.Tensor, mask: Mask) -> tf.Tensor:
        return _lowered(scores, mask, self.softmax_robust_masking)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "softmax_robust_masking": self.softmax_robust_masking,
            "activity_regularizer": keras.regularizers.serialize(self.activity_regularizer),
        }


nodes.register(MultiHeadAttention)(nodes.LayerNode)  # An export has a rule for it.


def _mixed(mixin: type, *names: str) -> list[type]:
    """Makes and registers a subclass with `mixin` for each of these layers of Keras 3."""
    members = {"__module__": __name__, "__doc__": mixin.__doc__}
    made = [type(name, (mixin, getattr(keras.layers, name)), members) for name in names]
    globals().update(zip(names, made, strict=True))  # Pickle looks for a class in its module.
    return [register(cls) for cls in made]


CLASSES: dict[str, type[keras.layers.Layer]] = {
    cls.__name__: cls
    for cls in (
        *(Bidirectional, Concatenate, MultiHeadAttention, RNN, Softmax),
        *_mixed(_Merge, "Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract"),
        *_mixed(_Recurrent, "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"),
        *_mixed(_Attention, "Attention", "AdditiveAttention"),
    )
}


def _lowered(scores: tf.Tensor, mask: Mask, robust: bool = False) -> tf.Tensor:
    """Lowers the masked scores so far that a softmax gives them no share."""
    if mask is None:
        return scores
    lowest = tf.constant(tf.float16.min if scores.dtype == tf.float16 else -1e9, scores.dtype)
    kept = tf.cast(mask, scores.dtype)
    return tf.where(kept > 0.5, scores, lowest) if robust else scores + (1 - kept) * lowest


def _without_mask(x: tf.Tensor) -> tf.Tensor:
    return x if symbolic.mask_of(x) is None else tf.identity(x)
