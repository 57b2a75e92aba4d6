"""Layers that know the number of each step. In an exported stream, that count goes on."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.layers.options import Config

_USUAL_BASE = 10_000.0  # of rotary positions (Su et al. 2021)


@keras.saving.register_keras_serializable("compressproj")
class Positions(keras.layers.Layer):
    """Numbers the steps of a sequence from 0. An `Embedding` of these is a learned position.

    It takes `[batch, steps, ...]`, whatever that holds, and gives int32 `[batch, steps]`.

    Args:
        **kwargs: Those of any Keras layer, such as `name`.

    Examples:
        >>> cp.Positions()(np.zeros((1, 3, 8))).numpy().tolist()
        [[0, 1, 2]]
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return _numbers(x)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(x.shape[:2], "int32")


@keras.saving.register_keras_serializable("compressproj")
class Sinusoids(keras.layers.Layer):
    """Gives the sines, and then the cosines, of each step's number times each rate.

    It takes `[batch, steps, ...]`, whatever that holds, and gives `[batch, steps, 2 * len(rates)]`.

    Args:
        rates: How far each angle turns in a step, in radians.
        **kwargs: Those of any Keras layer, such as `name`.

    Examples:
        >>> x = keras.Input((None, 8))
        >>> (x + cp.Sinusoids(10_000 ** -(np.arange(4) / 4))(x)).shape
        (None, None, 8)
    """

    def __init__(self, rates: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rates = _checked(rates)
        self.supports_masking = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        angles = tf.expand_dims(tf.cast(_numbers(x), tf.float32), 2) * self.rates
        return tf.cast(tf.concat([tf.sin(angles), tf.cos(angles)], 2), self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape[:2], 2 * len(self.rates))

    def get_config(self) -> Config:
        return super().get_config() | {"rates": self.rates.tolist()}


@keras.saving.register_keras_serializable("compressproj")
class Rotary(keras.layers.Layer):
    """Turns pairs of features of queries or keys, by each step's number times a rate for each pair.

    It takes `[batch, steps, heads, size]`, or `[batch, steps, size]`. A pair (a, b) becomes
    (a cos - b sin, b cos + a sin). With n rates, features after the first 2n stay as they are.

    Args:
        rates: How far each pair turns in a step, in radians. The default for pair i is
            `10000 ** (-2 * i / size)`.
        interleaved: Whether pair i is the features 2i and 2i + 1. Otherwise it is i and n + i.
        **kwargs: Those of any Keras layer, such as `name`.

    Examples:
        >>> cp.Rotary([np.pi / 2])(np.array([[[1.0, 2.0], [1.0, 2.0]]])).numpy().round().tolist()
        [[[1.0, 2.0], [-2.0, 1.0]]]
    """

    def __init__(
        self, rates: Sequence[float] | None = None, interleaved: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rates = None if rates is None else _checked(rates)
        self.interleaved = interleaved
        self.supports_masking = True

    def build(self, input_shape: tuple[int, ...]) -> None:
        pairs = 1 if self.rates is None else len(self.rates)
        if len(input_shape) < 3 or input_shape[-1] < 2 * pairs:
            raise ValueError(
                f"{self.name} takes [batch, steps, ..., size] with a size of at least {2 * pairs}, "
                f"got {input_shape}."
            )

    def pairing(self, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each feature's rate, partner and sign: `y = x * cos + sign * x[partner] * sin`."""
        rates = self.rates
        if rates is None:
            rates = _USUAL_BASE ** (-2 * np.arange(size // 2) / size)
        turned = np.arange(2 * len(rates))
        first, second = turned.reshape(-1, 2).T if self.interleaved else turned.reshape(2, -1)
        rate, sign = np.zeros((2, size), np.float32)
        partner = np.arange(size)
        rate[first], partner[first], sign[first] = rates, second, -1
        rate[second], partner[second], sign[second] = rates, first, 1
        return rate, partner, sign

    def call(self, x: tf.Tensor) -> tf.Tensor:
        rate, partner, sign = self.pairing(x.shape[-1])
        numbers = tf.cast(tf.range(tf.shape(x)[1]), tf.float32)
        angles = tf.reshape(numbers, [-1] + [1] * (len(x.shape) - 2)) * rate
        cos, sin = tf.cast(tf.cos(angles), x.dtype), tf.cast(tf.sin(angles) * sign, x.dtype)
        return x * cos + tf.gather(x, partner, axis=-1) * sin

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> Config:
        rates = None if self.rates is None else self.rates.tolist()
        return super().get_config() | {"rates": rates, "interleaved": self.interleaved}


def _numbers(x: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tf.range(tf.shape(x)[1]), tf.shape(x)[:2])


def _checked(rates: Sequence[float]) -> np.ndarray:
    array = np.asarray(rates, np.float32)
    if array.ndim != 1 or not array.size or not np.isfinite(array).all():
        raise ValueError(f"rates must be a list of finite numbers, got {rates!r}.")
    return array
