"""How far a model's outputs are from another's: as classes' probabilities, or as plain values."""

import math
from typing import Literal

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.models import symbolic
from compressproj.models.nests import Nest

Kind = Literal["logits", "probabilities", "values"]

_CATEGORICAL = (keras.losses.CategoricalCrossentropy, keras.losses.SparseCategoricalCrossentropy)


def floats(outputs: Nest) -> list[tf.Tensor]:
    return [y for y in keras.tree.flatten(outputs) if tf.is_tensor(y) and y.dtype.is_floating]


def kinds(model: Layer, outputs: Nest) -> list[Kind]:
    """For each of the `floats` of some `outputs`. Only a compiled loss can tell logits."""
    losses = keras.tree.flatten(getattr(model, "loss", None))
    found = floats(outputs)
    losses = losses if len(losses) == len(found) else losses[:1] * len(found) or [None] * len(found)

    def kind(y: np.ndarray, loss: object) -> Kind:
        if isinstance(loss, _CATEGORICAL) and loss.get_config().get("from_logits"):
            return "logits"
        shares = y.ndim > 1 and y.shape[-1] > 1 and (y >= 0).all()
        return "probabilities" if shares and np.allclose(y.sum(-1), 1, atol=1e-2) else "values"

    return [kind(np.asarray(y, np.float32), loss) for y, loss in zip(found, losses, strict=True)]


def real_rows(y: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """`[rows, features]` in float32, without the padding."""
    if mask is not None and mask.shape.rank < y.shape.rank:
        y = tf.boolean_mask(y, mask)
    width = y.shape[-1] if y.shape.rank > 1 else 1
    return tf.reshape(tf.cast(y, tf.float32), [-1, width or tf.shape(y)[-1]])


def distance(kind: Kind, found: tf.Tensor, expected: tf.Tensor) -> tf.Tensor:
    """Kullback and Leibler's divergence, or the squared error over the mean square."""
    mask = symbolic.mask_of(expected)
    found, expected = real_rows(found, mask), real_rows(expected, mask)
    if kind == "values":
        return tf.math.divide_no_nan(tf.nn.l2_loss(found - expected), tf.nn.l2_loss(expected))
    loss = keras.distillation.LogitsDistillation(temperature=1.0)
    return loss.compute_loss(_logits(kind, expected), _logits(kind, found))


def probe(kind: Kind, y: tf.Tensor, rng: np.random.Generator) -> tf.Tensor:
    """A random number whose gradient g has `E[g gᵀ]` = the curvature of `distance` at y."""
    y = real_rows(y, symbolic.mask_of(y))
    signs = tf.constant(rng.integers(2, size=y.shape) * 2 - 1, tf.float32)
    if kind == "values":
        return tf.reduce_sum(y * signs) * math.sqrt(2) / (float(tf.norm(y)) or 1)
    logs = tf.nn.log_softmax(_logits(kind, y))
    return tf.reduce_sum(logs * tf.stop_gradient(tf.exp(logs / 2)) * signs) / math.sqrt(len(y) or 1)


def _logits(kind: Kind, y: tf.Tensor) -> tf.Tensor:
    return y if kind == "logits" else tf.math.log(y + 1e-12)
