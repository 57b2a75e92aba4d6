"""A stream carries the state of each node of a graph, and of the layers inside opaque ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
import recurrent as rc
from compressproj.export import formats
from compressproj.export.traced import streaming, tflite
from compressproj.models import signatures
from compressproj.models.graph import Graph
from tests.helpers import assert_close, normal


class Block(layers.Layer):
    """`between` lies between a causal convolution and two calls of one recurrent layer."""

    def __init__(self, between):
        super().__init__(name="block")
        self.between = between
        self.causal = layers.Conv1D(4, 2, padding="causal")
        self.gru = rc.GRU(4, return_sequences=True, name="gru")

    def build(self, shape):
        self.causal.build(shape)
        self.gru.build(shape)

    def call(self, x):
        return self.gru(self.gru(self.between(self.causal(x))))

    def compute_output_shape(self, shape):
        return shape


def model_of(*stack):
    return keras.Sequential([keras.Input((9, 4)), *stack])


def stream_of(model):
    specs = formats.chunk_specs(signatures.input_specs(model))
    return streaming.Stream(Graph.of(model, specs, streaming=True))


def in_chunks(stream, size, x):
    state, outputs = tf.zeros([len(x), size]), []
    for chunk in np.split(x, [1, 5], 1):
        output, state = stream(tf.constant(chunk), state)
        outputs.append(output)
    return np.concatenate(outputs, 1)


def through_the_batch(x):
    """In between, no axis is that of time."""
    flat = ops.tanh(ops.reshape(ops.transpose(x, [1, 0, 2]), [-1, 4]))
    return ops.transpose(ops.reshape(flat, [-1, 2, 4]), [1, 0, 2])


@pytest.mark.parametrize("between", [ops.tanh, tf.math.erf], ids=["traced", "opaque"])
def test_layers_inside_a_users_layer_stream(between, rng):
    model, x = model_of(Block(between)), normal(rng, 2, 9, 4)
    expected, stream = model(x), stream_of(model)
    assert stream.state_size == 12
    assert_close(in_chunks(stream, 12, x), expected)


def test_an_unrolled_layer_streams(rng):
    model, x = model_of(rc.LSTM(3, return_sequences=True, unroll=True)), normal(rng, 2, 9, 4)
    assert_close(in_chunks(stream_of(model), 6, x), model(x))


def test_functions_may_hide_time_from_each_other(rng):
    inputs, x = keras.Input((None, 4), batch_size=2), normal(rng, 2, 9, 4)
    model = keras.Model(inputs, through_the_batch(inputs))
    assert_close(in_chunks(stream_of(model), 1, x), np.tanh(x))


@pytest.mark.parametrize("last", [layers.Identity(), lambda x: x + 1.0])
def test_a_function_that_reads_earlier_steps_is_refused_by_its_own_name(last):
    x = keras.Input((None, 4))
    model = keras.Model(x, last(2.0 * ops.cumsum(x, 1)))
    with pytest.raises(ValueError, match=r"^cumsum\w* cannot stream: it reads steps"):
        stream_of(model)


def test_a_function_in_a_users_layer_is_refused_by_the_name_of_that_layer():
    with pytest.raises(ValueError, match="^block cannot stream: it looks ahead"):
        stream_of(model_of(Block(lambda x: ops.flip(x, 1))))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["saved_model", "tflite"])
def test_an_opaque_layer_is_exported_as_a_stream(format, rng, tmp_path):
    model, x = model_of(Block(tf.math.sin)), normal(rng, 2, 9, 4)
    cp.export(model, path := tmp_path / "export", format, streaming=True)
    if format == "tflite":
        serve = tflite.runners(path.read_bytes())[0]
    else:
        loaded = tf.saved_model.load(path)
        serve = loaded.signatures["serving_default"]

    def stream(chunk, state):
        results = serve(chunk=chunk, state=state)
        return results["output"], results["state"]

    assert_close(in_chunks(stream, 12, x), model(x))


@pytest.mark.parametrize("pooling", [layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_pooling_over_time_is_refused_since_it_is_not_carried(pooling, sign):
    stack = [keras.Input((None, 1)), layers.Rescaling(sign), pooling(name="pool")]
    with pytest.raises(ValueError, match="^pool cannot stream: it reads steps"):
        stream_of(keras.Sequential(stack))
