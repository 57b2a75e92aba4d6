"""Keras models of every make, each with a batch of its inputs."""

import keras
import numpy as np
from keras import layers

from tests.helpers import normal


@keras.saving.register_keras_serializable("tests")
class Gate(layers.Layer):
    def build(self, shape):
        self.mixer = self.add_weight(name="mixer", shape=(shape[-1], shape[-1]))

    def call(self, x):
        return x * keras.ops.sigmoid(keras.ops.matmul(x, self.mixer))


@keras.saving.register_keras_serializable("tests")
class OwnCell(layers.Layer):
    state_size = 8

    def build(self, shape):
        self.loop = self.add_weight(name="loop", shape=(8, 8))

    def call(self, x, states):
        h = keras.ops.tanh(x + keras.ops.matmul(states[0], self.loop))
        return h, [h]


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, units=8, **options):
        super().__init__(**options)
        self.first = layers.LSTM(units, return_sequences=True, name="first")
        self.blocks = [layers.Dense(units, "relu", name=f"block_{i}") for i in range(2)]
        self.attention = layers.MultiHeadAttention(2, 4, name="attention")

    def call(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.attention(x, x)


@keras.saving.register_keras_serializable("tests")
class Tagger(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.lstm, self.head = layers.LSTM(8, return_sequences=True), layers.Dense(3)

    def call(self, x):
        return self.head(2 * self.lstm(x))


def sequential():
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(16, 8, mask_zero=True, name="embedding"),
            layers.LSTM(8, return_sequences=True, dropout=0.1, name="lstm"),
            layers.GRU(8, return_sequences=True, name="gru"),
            layers.SimpleRNN(8, "relu", go_backwards=True, name="rnn"),
            layers.Dense(4, "softmax", name="head"),
        ]
    )


def wrappers():
    return keras.Sequential(
        [
            keras.Input((5, 8)),
            layers.Bidirectional(layers.LSTM(8, return_sequences=True), name="both"),
            layers.TimeDistributed(layers.Dense(8), name="each"),
            layers.RNN(layers.GRUCell(8, reset_after=False), name="cell"),
        ]
    )


def nested_and_shared():
    inner = keras.Sequential(
        [keras.Input((5, 8)), layers.Dense(8, name="dense"), layers.BatchNormalization()],
        name="encoder",
    )
    x, twice = keras.Input((5, 8)), layers.Dense(8, "tanh", name="twice")
    return keras.Model(x, twice(twice(inner(x))) + x)


def attention():
    x = keras.Input((5, 8))
    y = layers.MultiHeadAttention(2, 4, name="attention")(x, x, use_causal_mask=True)
    return keras.Model(
        x, layers.EinsumDense("abc,cde->abde", (5, 2, 4), bias_axes="de", name="einsum")(y)
    )


def convolutions():
    return keras.Sequential(
        [
            keras.Input((5, 8)),
            layers.Conv1D(8, 3, padding="causal", dilation_rate=2, name="causal"),
            layers.Conv1D(8, 1, name="pointwise"),
            layers.Reshape((5, 2, 4)),
            layers.Conv2D(8, (3, 2), strides=2, padding="same", name="square"),
        ]
    )


def tied():
    ids, embedding = (
        keras.Input((5,), dtype="int32"),
        layers.ReversibleEmbedding(16, 8, name="embedding"),
    )
    return keras.Model(ids, embedding(layers.Dense(8, name="dense")(embedding(ids)), reverse=True))


def own_layers():
    return keras.Sequential(
        [keras.Input((5, 8)), Gate(name="gate"), layers.RNN(OwnCell(), name="rnn")]
    )


MAKERS = {
    f.__name__: f
    for f in (
        sequential,
        wrappers,
        nested_and_shared,
        attention,
        convolutions,
        tied,
        own_layers,
        Subclassed,
    )
}


def build(name):
    """With biases that are not zero."""
    rng, model = np.random.default_rng(0), MAKERS[name]()
    x = normal(rng, 3, 5, 8)
    if name in ("sequential", "tied"):
        x = np.int32([[1, 2, 3, 0, 0], [0, 4, 0, 5, 6], [15, 7, 8, 9, 1]])
    model(x)
    for weight in model.trainable_weights:
        weight.assign_add(0.1 * normal(rng, *weight.shape))
    return model, x
