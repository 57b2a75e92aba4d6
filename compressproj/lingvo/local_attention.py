"""Cheaper ops for the steps of `LocalSelfAttention`, which give the same results.

Once the matrices are compressed, these steps are the largest part of a training step on the CPU.
TensorFlow's strided slices and einsums on five axes are slow there. Splits, transposes of four axes
and batched products are not.

As in `products`, each function is called with the one of Lingvo's that it replaces.
"""

import contextvars
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from lingvo.core import attention_util, py_utils
from lingvo.core.batch_major_attention import LocalSelfAttention, LocalSelfAttentionXL
from lingvo.core.py_utils import NestedMap

from compressproj.backend import paths
from compressproj.lingvo import slots

_Stock: TypeAlias = Callable[..., Any]
_CHEAPER = contextvars.ContextVar("cheaper", default=False)


def attend(stock: _Stock, self: LocalSelfAttention, *arguments: Any, **named: Any) -> Any:
    """Replaces `_DotAtten`. A dense layer keeps Lingvo's ops, as does one off the native path."""
    is_compressed = any(map(slots.slots, slots.descendants(self)))
    is_native = is_compressed and paths.resolve(slots.path_of(self), tf.float32) == "native"
    token = _CHEAPER.set(is_native)
    try:
        return stock(self, *arguments, **named)
    finally:
        _CHEAPER.reset(token)


def block_context(
    stock: _Stock,
    x: tf.Tensor,
    block_size: int,
    left_context: int,
    right_context: int,
    padding_val: float = 0.0,
) -> tf.Tensor:
    """Replaces `ExtractBlockContext`: each block of steps, between the steps that it sees."""
    left, right = left_context - 1, right_context
    fits = 0 <= left <= block_size and 0 <= right <= block_size
    if not _CHEAPER.get() or padding_val or not fits:
        return stock(x, block_size, left_context, right_context, padding_val)
    blocks = attention_util.ConvertToBlocks(x, block_size)  # [batch, blocks, block_size, ...]
    parts = [blocks]
    if left:
        earlier, last = tf.split(tf.split(blocks, [-1, left], 2)[1], [-1, 1], 1)
        parts.insert(0, tf.concat([tf.zeros_like(last), earlier], 1))
    if right:
        first, later = tf.split(tf.split(blocks, [right, -1], 2)[0], [1, -1], 1)
        parts.append(tf.concat([later, tf.zeros_like(first)], 1))
    return tf.concat(parts, 2)


def logits(
    stock: _Stock, self: LocalSelfAttention, theta: NestedMap, query: tf.Tensor, key: tf.Tensor
) -> tf.Tensor:
    """Replaces `_AttenLogits`, which gives `[batch, heads, blocks, queries, keys]`."""
    if not _CHEAPER.get():
        return stock(self, theta, query, key)
    return tf.matmul(_heads_first(query), _heads_first(key), transpose_b=True)


def relative_logits(
    stock: _Stock, self: LocalSelfAttentionXL, theta: NestedMap, query: tf.Tensor, key: tf.Tensor
) -> tf.Tensor:
    """Replaces Transformer-XL's `_AttenLogits`: (q + u) · key + (q + v) · position."""
    p = self.params
    if not _CHEAPER.get() or p.skip_term_b:
        return stock(self, theta, query, key)
    by_content = tf.matmul(_heads_first(query + theta.u), _heads_first(key), transpose_b=True)
    batch, heads, blocks, queries, keys = py_utils.GetShape(by_content, 5)
    distances = tf.range(p.left_context - 1, -p.right_context - 1, -1)[None]
    sinusoids = self.pos_emb.FPropWithPosition(theta.pos_emb, distances)
    positions = tf.transpose(self.pos_proj.FProp(theta.pos_proj, sinusoids), [0, 2, 3, 1])
    size = py_utils.GetShape(query)[-1]
    rows = tf.reshape(_heads_first(query + theta.v), [batch, heads, blocks * queries, size])
    window = p.left_context + p.right_context
    by_distance = tf.reshape(tf.matmul(rows, positions), [-1, window])
    # Rows of keys + 1 numbers, read as rows of keys numbers, each start one place further right.
    padded = tf.pad(by_distance, [(0, 0), (0, keys + 1 - window)])
    runs = tf.reshape(padded, [-1, queries * (keys + 1)])
    by_key = tf.split(runs, [queries * keys, queries], 1)[0]
    return by_content + tf.reshape(by_key, [batch, heads, blocks, queries, keys])


def weighted_values(
    stock: _Stock, self: LocalSelfAttention, theta: NestedMap, probs: tf.Tensor, value: tf.Tensor
) -> tf.Tensor:
    """Replaces `_AttenContext`, which gives `[batch, steps, heads, size]`."""
    if not _CHEAPER.get():
        return stock(self, theta, probs, value)
    p = self.params
    seen = attention_util.ExtractBlockContext(value, p.block_size, p.left_context, p.right_context)
    sums = tf.matmul(probs, _heads_first(seen))
    batch, heads, blocks, queries, size = py_utils.GetShape(sums, 5)
    sums = tf.transpose(tf.reshape(sums, [batch, heads, blocks * queries, size]), [0, 2, 1, 3])
    real = -(-py_utils.GetShape(value)[1] // p.query_stride)  # The last block was filled up.
    return tf.split(sums, [real, blocks * queries - real], 1)[0]


def _heads_first(x: tf.Tensor) -> tf.Tensor:
    """From `[batch, blocks, steps, heads, size]` to `[batch, heads, blocks, steps, size]`."""
    batch, blocks, steps, heads, size = py_utils.GetShape(x, 5)
    x = tf.transpose(tf.reshape(x, [batch, blocks * steps, heads, size]), [0, 2, 1, 3])
    return tf.reshape(x, [batch, heads, blocks, steps, size])
