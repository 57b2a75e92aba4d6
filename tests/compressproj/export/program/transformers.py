"""Models with attention and positions, written in the ways that users write them."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
from compressproj.importers.tf_keras.layers import masking
from compressproj.layers.attention import Attend

WIDTH, IDS, STEPS = 8, 9, 12
RATES = (100.0 ** -(np.arange(WIDTH // 2) / (WIDTH // 2))).astype("float32")


def heads(count=2, **options):
    return layers.MultiHeadAttention(count, 4, **options)


def causal(x, **options):
    return heads(**options)(x, x, use_causal_mask=True)


def projected(x, count=2):
    return layers.Reshape((-1, count, 4))(layers.Dense(4 * count)(x))


class Own(layers.Layer):
    """A user's layer, whose `call` is `function(self, x)`."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def build(self, _):
        self.attention, self.dense = heads(), layers.Dense(3 * WIDTH)
        self.attention.build((None, None, WIDTH), (None, None, WIDTH))
        self.dense.build((None, None, WIDTH))
        self.embedding = layers.Embedding(STEPS + 3, WIDTH)
        self.embedding.build()
        self.table = self.add_weight(shape=(STEPS + 3, WIDTH))

    def call(self, x):
        return self.function(self, x)


def own(function):
    return lambda x: Own(function, name="own")(x)


def behind(x):
    """i - j"""
    steps = ops.arange(ops.shape(x)[1])
    return steps[:, None] - steps[None, :]


def split(layer, x):
    batch, steps, _ = ops.shape(x)
    return [ops.reshape(y, (batch, steps, 2, -1)) for y in ops.split(layer.dense(x), 3, -1)]


def tiled_causal_mask(layer, x):
    batch, steps = ops.shape(x)[0], ops.shape(x)[1]
    mask = ops.reshape(ops.cast(behind(x) >= 0, "int32"), (1, steps, steps))
    copies = ops.concatenate([ops.expand_dims(batch, -1), ops.convert_to_tensor([1, 1])], 0)
    return layer.attention(x, x, attention_mask=tf.tile(mask, copies))


def band_mask(layer, x):
    ones = ops.ones((ops.shape(x)[1], ops.shape(x)[1]))
    return layer.attention(x, x, attention_mask=ops.triu(ops.tril(ones), -3))


def padding_and_causal_mask(layer, x):
    padding = ops.cast(ops.any(ops.not_equal(x, 0), -1)[:, None, :], "int32")
    mask = ops.minimum(padding, ops.cast(behind(x) >= 0, "int32")[None])
    return layer.attention(x, x, attention_mask=mask)


def angles(x):
    return ops.cast(ops.arange(ops.shape(x)[1]), "float32")[:, None] * RATES


def rotary_by_hand(layer, x):
    def turned(y):
        cos, sin = (f(angles(x)[:, :2])[None, :, None, :] for f in (ops.cos, ops.sin))
        a, b = ops.split(y, 2, -1)
        return ops.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    q, k, v = split(layer, x)
    y = ops.dot_product_attention(turned(q), turned(k), v, is_causal=True)
    return ops.reshape(y, (ops.shape(x)[0], -1, WIDTH))


def alibi(layer, x):
    bias = -ops.cast(behind(x), "float32") * np.float32([0.5, 0.1])[:, None, None]
    return ops.dot_product_attention(*split(layer, x), bias=bias[None], is_causal=True)


def clipped_bias(layer, x):
    bias = ops.take(layer.table[:, :2], ops.clip(behind(x), -2, 4) + 2, axis=0)
    return ops.dot_product_attention(*split(layer, x), bias=ops.transpose(bias, (2, 0, 1)))


def real(x):
    return ops.any(ops.not_equal(x, 0), -1)


def padded_blocks(x, **options):
    x = layers.Masking()(x)
    for _ in range(2):
        h = layers.LayerNormalization()(x)
        x = layers.Add()([x, heads(**options)(h, h, use_causal_mask=True)])
    return x


class Turning(layers.MultiHeadAttention):
    """A subclass with a `call` of its own, as keras_hub has one."""

    def call(self, query, value, key=None, attention_mask=None):
        q, k, v = self.query_dense(query), self.key_dense(value), self.value_dense(value)
        return self.output_dense(self._compute_attention(ops.tanh(q), k, v, attention_mask)[0])


def with_tables(x):
    q, k = cp.Rotary(RATES[:1], interleaved=True)(projected(x)), cp.Rotary()(projected(x, 1))
    tables = {"distances": 3, "first_distance": 1, "relative_keys": True, "relative_bias": True}
    return Attend(0.7, 4, 0, cap=2.0, **tables)(q, k, projected(x, 1), key_mask=real(x))


# Each takes `[batch, steps, WIDTH]`, in which steps of zeros are padding.
CAUSAL = {
    "every option": lambda x: heads(
        value_dim=3, output_shape=(2, 3), sliding_window=3, use_gate=True, use_bias=False
    )(x, ops.tanh(x), x[..., :5], use_causal_mask=True),
    "grouped": lambda x: layers.GroupQueryAttention(4, 4, 2, use_gate=True)(
        x, x, use_causal_mask=True
    ),
    "function": lambda x: ops.dot_product_attention(
        projected(x, 4), projected(x), projected(x), scale=0.9, is_causal=True
    ),
    "our own layer": with_tables,
    "padded, with dropout": lambda x: padded_blocks(x, dropout=0.1),
    "a tiled mask": own(tiled_causal_mask),
    "a band": own(band_mask),
    "alibi": own(alibi),
    "rotary by hand": own(rotary_by_hand),
    "an embedding of a range": own(lambda s, x: x + s.embedding(ops.arange(ops.shape(x)[1]))),
    "TensorFlow's range": own(lambda s, x: s.embedding(tf.range(tf.shape(x)[1])) + x),
    "a slice of a table": own(lambda s, x: x + s.table[: ops.shape(x)[1]]),
    "sinusoids by hand": own(
        lambda _, x: x + 2 * ops.concatenate([ops.sin(angles(x)), ops.cos(angles(x))], -1)
    ),
    "our positions": lambda x: (
        cp.Sinusoids(RATES)(x) + layers.Embedding(STEPS, WIDTH)(cp.Positions()(x))
    ),
    "running sums": lambda x: (
        ops.cumsum(x, 1)
        + layers.Embedding(STEPS, WIDTH)(ops.cumsum(ops.ones_like(real(x), "int32"), 1) - 1)
    ),
    "groups within a step": lambda x: layers.TimeDistributed(layers.GroupNormalization(2))(x),
    "gated units": lambda x: ops.glu(x) + keras.activations.glu(x),
}

# These stream, and give other numbers than Keras at padded steps.
PADDED = {
    "by Keras' masks": padded_blocks,
    "with a window": lambda x: padded_blocks(x, sliding_window=2),
    "by a mask of one's own": own(padding_and_causal_mask),
    "before a recurrent layer": lambda x: layers.GRU(3, return_sequences=True)(padded_blocks(x)),
}

WHOLE = {
    "a window to each side": lambda x: heads(sliding_window=3)(x, x),
    "padded": lambda x: heads()(*[layers.Masking()(x)] * 2),
    "padded keys, in a window": lambda x: heads(sliding_window=2)(x, x, value_mask=real(x)),
    "padded queries": lambda x: layers.GroupQueryAttention(4, 2, 1)(x, x, query_mask=real(x)),
    "cross, with fewer keys": lambda x: heads(sliding_window=2)(x, x[:, ::3], use_causal_mask=True),
    "unread scores": lambda x: heads()(*[layers.Masking()(x)] * 2, return_attention_scores=True)[0],
    "a spread mask": lambda x: heads()(
        query=x, value=x, attention_mask=ops.expand_dims(real(x), 1) & real(x)[:, :, None]
    ),
    "a mask of padding": lambda x: ops.dot_product_attention(
        *[projected(x)] * 3, mask=ops.equal(1 - ops.cast(real(x), "float32")[:, None, None, :], 0)
    ),
    "a bias of padding": lambda x: ops.dot_product_attention(
        *[projected(x)] * 3, bias=(1 - ops.cast(real(x)[:, None, None, :], "float32")) * -1e9
    ),
    "a subclass": lambda x: Turning(2, 4)(x, x, attention_mask=real(x)[:, None]),
    "from tf_keras": lambda x: masking.MultiHeadAttention(2, 4, dropout=0.1)(
        *[layers.Masking()(x)] * 2
    ),
    "a clipped bias": own(clipped_bias),
    "a convolution that reads padded steps": lambda x: layers.Conv1D(2, 3, padding="causal")(
        ops.copy(padded_blocks(x))
    ),
    "a gate as an activation": lambda x: layers.Activation("glu")(x),
    "groups": lambda x: [layers.GroupNormalization(g)(layers.Masking()(x)) for g in (1, 2, -1)],
}


def named_length(x):
    x = x + np.sin(np.arange(STEPS * WIDTH, dtype="float32")).reshape(1, STEPS, WIDTH)
    q, k, v = (ops.reshape(y, (-1, STEPS, 2, 4)) for y in ops.split(layers.Dense(24)(x), 3, -1))
    return layers.Reshape((STEPS, WIDTH))(ops.dot_product_attention(q, k, v, is_causal=True))


# These are causal, and name their length.
FIXED = {
    "in a table and a reshape": named_length,
    "in a constant mask": lambda x: heads()(
        x, x, attention_mask=np.triu(np.tri(STEPS, dtype=bool), -2)[None]
    ),
    "in a static shape": own(
        lambda s, x: s.attention(
            *[x + s.embedding(ops.arange(x.shape[1]))] * 2, attention_mask=ops.tri(x.shape[1])
        )
    ),
}


def build(function, steps=None):
    x = keras.Input((steps, WIDTH))
    return keras.Model(x, function(x))
