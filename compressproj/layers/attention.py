"""Attention over queries, keys and values that other layers have projected."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.core.checks import whole_number
from compressproj.layers.options import Config

_LEAST_BLOCK = 16  # Smaller blocks of queries would make products too small to be fast.


@keras.saving.register_keras_serializable("compressproj")
class Attend(keras.layers.Layer):
    """Query i takes a mean of the values j from i - `before` to i + `after`, by their scores.

    Queries, keys and values are `[batch, steps, heads, size]`. Keys and values may have fewer
    heads, each of which then serves neighbouring heads of queries. With d = i - j -
    `first_distance`, clipped to the tables of `distances` rows,

        score = scale * q[i] . (k[j] + relative_keys[d]) + relative_bias[d]

    and a `cap` makes that cap * tanh(score / cap). `key_mask` is `[batch, steps]`, and 0 for
    padding. A query without keys gives zeros. This is the runtime's attention, as a Keras layer.
    """

    def __init__(
        self,
        scale: float | None = None,
        before: int | None = None,
        after: int | None = None,
        cap: float | None = None,
        first_distance: int = 0,
        distances: int = 0,
        relative_keys: bool = False,
        relative_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for name, steps in {"before": before, "after": after}.items():
            if steps is not None:
                whole_number(name, steps, minimum=0)
        if relative_keys or relative_bias:
            whole_number("distances", distances)
        self.scale, self.before, self.after, self.cap = scale, before, after, cap
        self.first_distance, self.distances = first_distance, distances
        self._tables = {"relative_keys": bool(relative_keys), "relative_bias": bool(relative_bias)}
        self.supports_masking = True

    def build(self, query_shape: tuple[int, ...], key_shape: tuple[int, ...]) -> None:
        if not len(query_shape) == len(key_shape) == 4 or query_shape[2] % key_shape[2]:
            raise ValueError(
                f"{self.name} takes [batch, steps, heads, size], with a whole number of query "
                f"heads for each key head, got queries {query_shape} and keys {key_shape}."
            )

        def table(name: str, *shape: int) -> keras.Variable | None:
            if not self._tables[name]:
                return None
            return self.add_weight(shape=(self.distances, *shape), initializer="zeros", name=name)

        self.relative_keys = table("relative_keys", *query_shape[2:])
        self.relative_bias = table("relative_bias", query_shape[2])

    def call(
        self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, key_mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        repeats = query.shape[2] // key.shape[2]
        if repeats > 1:
            key, value = (tf.repeat(x, repeats, 2) for x in (key, value))
        steps, before, after = query.shape[1], self.before, self.after
        if before is None or after is None or not steps or steps != key.shape[1]:
            return self._mixed(query, key, value, key_mask)
        if steps < 4 * max(before + after, _LEAST_BLOCK):  # Blocks would save too little.
            return self._mixed(query, key, value, key_mask)
        return self._in_blocks(query, key, value, key_mask, before, after)

    def _in_blocks(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        key_mask: tf.Tensor | None,
        before: int,
        after: int,
    ) -> tf.Tensor:
        """Scores each block of queries against the keys near it, in time linear in the steps."""
        steps, block = query.shape[1], max(before + after, _LEAST_BLOCK)
        spare = -steps % block

        def cut(x: tf.Tensor, left: int, right: int) -> tf.Tensor:
            """`[batch * blocks, left + block + right, ...]`"""
            padded = tf.pad(x, [[0, 0], [left, spare + right]] + [[0, 0]] * (len(x.shape) - 2))
            places = np.arange(0, steps, block)[:, None] + np.arange(left + block + right)
            return tf.reshape(
                tf.gather(padded, places, axis=1), [-1, places.shape[1], *x.shape[2:]]
            )

        real = tf.ones_like(key[:, :, 0, 0]) if key_mask is None else tf.cast(key_mask, key.dtype)
        near = [cut(x, before, after) for x in (key, value, real)]
        mixed = self._mixed(cut(query, 0, 0), *near, first_query=before)
        return tf.reshape(mixed, [-1, steps + spare, *mixed.shape[2:]])[:, :steps]

    def _mixed(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        key_mask: tf.Tensor | None,
        *,
        first_query: int = 0,
    ) -> tf.Tensor:
        """`first_query` is the step of the first query among those of the keys."""
        queries = first_query + tf.range(tf.shape(query)[1])
        behind = tf.expand_dims(queries, 1) - tf.range(tf.shape(key)[1])  # i - j
        allowed = tf.ones_like(behind, tf.bool)
        if self.before is not None:
            allowed = tf.logical_and(allowed, behind <= self.before)
        if self.after is not None:
            allowed = tf.logical_and(allowed, behind >= -self.after)
        if key_mask is not None:
            real = tf.reshape(key_mask, [-1, 1, 1, tf.shape(key)[1]])
            allowed = tf.logical_and(allowed, tf.cast(real, tf.bool))
        scores = self._scores(query, key, behind)
        shares = tf.nn.softmax(tf.where(allowed, scores, scores.dtype.min))
        shares = shares * tf.cast(allowed, shares.dtype)
        return tf.einsum("bhij,bjhd->bihd", shares, value)

    def _scores(self, query: tf.Tensor, key: tf.Tensor, behind: tf.Tensor) -> tf.Tensor:
        """`[batch, heads, queries, keys]`"""
        query = query * (query.shape[3] ** -0.5 if self.scale is None else self.scale)
        scores = tf.einsum("bihd,bjhd->bhij", query, key)
        rows = tf.clip_by_value(behind - self.first_distance, 0, max(self.distances - 1, 0))
        if self.relative_keys is not None:
            by_row = tf.einsum("bihd,rhd->irbh", query, tf.convert_to_tensor(self.relative_keys))
            scores += tf.transpose(tf.gather(by_row, rows, batch_dims=1), [2, 3, 0, 1])
        if self.relative_bias is not None:
            scores += tf.gather(tf.transpose(self.relative_bias), rows, axis=1)
        return self.cap * tf.tanh(scores / self.cap) if self.cap else scores

    def compute_output_shape(
        self, query_shape: tuple[int, ...], key_shape: tuple[int, ...], value_shape: tuple[int, ...]
    ) -> tuple[int, ...]:
        return (*query_shape[:3], value_shape[3])

    def get_config(self) -> Config:
        names = ("scale", "before", "after", "cap", "first_distance", "distances")
        return super().get_config() | {name: getattr(self, name) for name in names} | self._tables
