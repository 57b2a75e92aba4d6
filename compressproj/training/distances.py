"""How far a model's outputs are from another's: as classes' probabilities, or as plain values."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import logits, symbolic
from compressproj.core.nests import Nest

# The last axis holds rival classes, or under "binary" a yes or no of its own in each place.
Kind = Literal["logits", "probabilities", "binary logits", "binary probabilities", "values"]

_ROUNDING = 0.02  # of a probability in 16 bits


def floats(outputs: Nest) -> list[tf.Tensor]:
    """The outputs that are compared: the tensors of floats, in Keras' flat order."""
    return [y for y in keras.tree.flatten(outputs) if _is_float(y)]


def for_each(model: Layer, outputs: Nest, given: Nest) -> list[Nest]:
    """A loss or a sample weight for each of the `floats`, from one for all or one for each."""
    flat = keras.tree.flatten(outputs)
    if isinstance(given, Mapping):
        if isinstance(outputs, Mapping):
            names = sorted(outputs)
        else:  # A functional model names its outputs, and a user may name those of a subclass.
            names = getattr(model, "output_names", sorted(given))
        given = [given.get(name) for name in names]
    each = keras.tree.flatten(given)
    if len(each) != len(flat):
        each = [each[0] if each else None] * len(flat)
    return [own for own, y in zip(each, flat, strict=True) if _is_float(y)]


def distance(
    kinds: tuple[Kind, Kind], found: tf.Tensor, expected: tf.Tensor, weights: tf.Tensor | None
) -> tf.Tensor:
    """Kullback and Leibler's divergence, or the squared error over the mean square.

    `kinds` are those of `found` and of `expected`, which gets no gradient.
    """
    if kinds[1] == "values":
        x, y = tf.cast(found, tf.float32), tf.stop_gradient(tf.cast(expected, tf.float32))
        return relative_error(x, y, *importance(y, symbolic.mask_of(expected), weights))
    ours, theirs = _logarithms(kinds[0], found), tf.stop_gradient(_logarithms(kinds[1], expected))
    each = tf.reduce_sum(tf.math.multiply_no_nan(theirs - ours, tf.exp(theirs)), -1)
    shares, count = importance(each, symbolic.mask_of(expected), weights)
    return tf.math.divide_no_nan(tf.reduce_sum(tf.math.multiply_no_nan(each, shares)), count)


def importance(
    y: tf.Tensor, mask: tf.Tensor | None, weights: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The weight of each number in `y`, which is 0 for padding; and how many are no padding."""
    real = tf.ones(tf.shape(y)) if mask is None else tf.ones(tf.shape(y)) * _along(mask, y)
    return real if weights is None else real * _along(weights, y), tf.reduce_sum(real)


def relative_error(x: tf.Tensor, y: tf.Tensor, shares: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The squared error over the square of `y`. Like Keras' losses, it scales with the weights."""
    error, size = (tf.reduce_sum(shares * tf.where(shares != 0, z, 0.0) ** 2) for z in (x - y, y))
    return tf.math.divide_no_nan(error, size) * tf.math.divide_no_nan(tf.reduce_sum(shares), count)


def probe(kind: Kind, y: tf.Tensor, rng: np.random.Generator) -> tf.Tensor:
    """A random number whose gradient g has `E[g gᵀ]` = the curvature of `distance` at y."""
    y = _real_rows(y, symbolic.mask_of(y))
    signs = tf.constant(rng.integers(2, size=y.shape) * 2 - 1, tf.float32)
    if kind == "values":
        return tf.reduce_sum(y * signs) * math.sqrt(2) / (float(tf.norm(y)) or 1)
    logs = _logarithms(kind, y)[:, 0]
    return tf.reduce_sum(logs * tf.stop_gradient(tf.exp(logs / 2)) * signs) / math.sqrt(len(y) or 1)


def _is_float(y: object) -> bool:
    return tf.is_tensor(y) and y.dtype.is_floating  # type: ignore[attr-defined]


def _real_rows(y: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """`[rows, features]` in float32, without the padding."""
    if mask is not None and mask.shape.rank < y.shape.rank:
        y = tf.boolean_mask(y, mask)
    return tf.reshape(tf.cast(y, tf.float32), [-1, y.shape[-1] if y.shape.rank > 1 else 1])


def _along(weights: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Weights by example, or by example and step, with the rank of `y`."""
    weights = tf.cast(weights, tf.float32)
    while weights.shape.rank > y.shape.rank:
        weights = tf.reduce_mean(weights, -1)
    return weights[(..., *[None] * (y.shape.rank - weights.shape.rank))]


def _logarithms(kind: Kind, y: tf.Tensor) -> tf.Tensor:
    """The log-probabilities, as `[..., 1, classes]`, or for a binary kind `[..., width, 2]`."""
    is_binary = kind.startswith("binary")

    def of_logits(z: tf.Tensor) -> tf.Tensor:
        z = tf.cast(z, tf.float32)
        if is_binary:
            return tf.stack([tf.math.log_sigmoid(-z), tf.math.log_sigmoid(z)], -1)
        return tf.nn.log_softmax(z)[..., None, :]

    if kind.endswith("logits"):
        return of_logits(y)
    # The floor keeps the gradient within what the type can hold.
    floor = 1e-4 if y.dtype == tf.float16 else 1e-7 if is_binary else 1e-30
    p = tf.cast(y, tf.float32)
    shares = tf.stack([1 - p, p], -1) if is_binary else p[..., None, :]
    return _exactly(tf.math.log(shares + floor), shares, y, of_logits)


def _exactly(
    logs: tf.Tensor, shares: tf.Tensor, y: tf.Tensor, of_logits: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Takes the logarithms from the logits behind `y`, if Keras kept them and they agree with it.

    A probability that has rounded to 0 has no gradient, but its logit does.
    """
    z = logits.behind(y)
    if z is None:
        return logs
    exact = of_logits(z)
    return tf.where(tf.reduce_all(tf.abs(tf.exp(exact) - shares) < _ROUNDING), exact, logs)
