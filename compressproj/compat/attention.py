"""Lets a subclass of Keras' attention layers choose how a mask acts on the scores.

Keras applies the mask in private methods. This mixin overrides them, and calls a public one.
"""

from typing import Any

import keras
import tensorflow as tf

from compressproj.compat import patching


class ScoreMasking(keras.layers.Layer):
    """A subclass defines `masked_scores`. Multi-head attention uses it if asked for the scores."""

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
