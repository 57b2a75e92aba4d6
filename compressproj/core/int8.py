"""Rounding to 8 bits: whole numbers from -127 to 127, times a scale that many of them share."""

import numpy as np
import tensorflow as tf

LARGEST = 127
SMALLEST_RANGE = 2.0**-100  # Smaller numbers are scaled as if this were the largest among them.


def largest(weights: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """The largest magnitude of each of `count` owners. `owners` broadcasts to each weight's."""
    shared = tuple(axis for axis, size in enumerate(owners.shape) if size == 1)
    magnitudes = np.abs(weights, dtype=np.float32).max(shared, keepdims=True, initial=0)
    found = np.zeros(count, np.float32)
    np.maximum.at(found, np.broadcast_to(owners, magnitudes.shape).ravel(), magnitudes.ravel())
    return found


def quantized(weights: np.ndarray, owners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The whole numbers, and a scale for each owner."""
    ranges = np.maximum(largest(weights, owners, count), np.float32(SMALLEST_RANGE))
    scales = ranges / np.float32(LARGEST)
    return np.rint(weights / scales[owners]).astype(np.int8), scales


def rounded(values: tf.Tensor, largest: tf.Tensor) -> tf.Tensor:
    """The nearest values that int8 holds. The gradient passes through as if there were no rounding.

    `largest` broadcasts to the largest magnitude among those that share a value's scale.
    """
    scales = tf.maximum(tf.cast(largest, tf.float32), SMALLEST_RANGE) / LARGEST
    nearest = tf.cast(tf.round(tf.cast(values, tf.float32) / scales) * scales, values.dtype)
    return tf.stop_gradient(nearest) + (values - tf.stop_gradient(values))


def rounded_along(values: tf.Tensor, axis: int | None) -> tf.Tensor:
    """With one scale for each line along `axis`, or with None one for all."""
    values = tf.convert_to_tensor(values)
    return rounded(values, tf.reduce_max(tf.abs(values), axis, keepdims=True))
