"""The private methods of Keras' attention layers that subclasses override or call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from compressproj.compat import patching


class ScoreMasking(keras.layers.Layer):
    """Lets a subclass choose how a mask acts on the scores, by defining `masked_scores`.

    Multi-head attention uses that method if it is asked for the scores.
    """

    def __init__(self, *positional: Any, **named: Any) -> None:
        patching.require(keras.layers.Attention, "_apply_scores")
        patching.require(keras.layers.MultiHeadAttention, "_masked_softmax")
        super().__init__(*positional, **named)

    def masked_scores(self, scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        raise NotImplementedError

    def _apply_scores(
        self,
        scores: tf.Tensor,
        value: tf.Tensor,
        scores_mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if scores_mask is not None and len(scores_mask.shape) < len(scores.shape):
            scores_mask = tf.expand_dims(scores_mask, -2)
        scores = self.masked_scores(scores, scores_mask)
        return super()._apply_scores(scores, value, None, training)

    def joint_mask(self, query: tf.Tensor, value: tf.Tensor, **masks: Any) -> tf.Tensor | None:
        """One mask for the scores, from the masks among a multi-head layer's arguments."""
        return self._compute_attention_mask(query, value, **masks)

    def _masked_softmax(
        self, attention_scores: tf.Tensor, attention_mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        mask = attention_mask
        while mask is not None and len(mask.shape) < len(attention_scores.shape):
            mask = tf.expand_dims(mask, -2 * len(self._attention_axes) - 1)
        shares = super()._masked_softmax(self.masked_scores(attention_scores, mask))
        if mask is not None:
            shares._keras_mask = mask
        return shares


class AttentionOfHeads(keras.Operation):
    """What a multi-head `layer` does between its projections, as one call in a model's graph."""

    def __init__(self, layer: keras.layers.MultiHeadAttention, is_causal: bool) -> None:
        super().__init__()
        self.layer, self.is_causal = layer, is_causal

    def call(
        self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, mask: tf.Tensor | None
    ) -> tf.Tensor:
        options = {"use_causal_mask": True} if self.is_causal else {}
        attend = keras.layers.MultiHeadAttention._compute_attention
        return attend(self.layer, query, key, value, mask, False, **options)[0]

    def compute_output_spec(self, *given: keras.KerasTensor) -> keras.KerasTensor:
        query, _, value, _ = given
        return keras.KerasTensor((*query.shape[:-1], value.shape[-1]), query.dtype)


@contextlib.contextmanager
def taking_symbolic_tensors() -> Iterator[None]:
    """Inside, a subclass's own `call` can hand symbolic tensors to `_compute_attention`."""
    cls = keras.layers.MultiHeadAttention
    if (stock := vars(cls).get("_compute_attention")) is None:  # Such a layer is then opaque.
        yield
        return

    def attend(
        layer: keras.layers.MultiHeadAttention,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
        **options: bool,
    ) -> tuple[Any, Any]:
        given = query, key, value, attention_mask
        if not isinstance(query, keras.KerasTensor) or training or return_attention_scores:
            return stock(layer, *given, training, return_attention_scores, **options)
        operation = AttentionOfHeads(layer, options.get("use_causal_mask", False))
        return operation.symbolic_call(*given), None

    cls._compute_attention = attend
    try:
        yield
    finally:
        cls._compute_attention = stock
