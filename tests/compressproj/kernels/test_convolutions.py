"""A sparse convolution on the native path agrees with TensorFlow's own, on the full kernel."""

import keras
import pytest
import tensorflow as tf
from keras.layers import Conv1D, Conv2D, Conv3D

import compressproj as cp
from tests.helpers import assert_close, normal, op_types

pytestmark = pytest.mark.usefixtures("library")

LAYERS = {
    "causal": (lambda: Conv1D(33, 3, padding="causal", dilation_rate=2), (3, 9, 17)),
    "strided": (lambda: Conv1D(33, 4, strides=3, padding="same"), (2, 11, 17)),
    "pointwise, strided": (lambda: Conv1D(33, 1, strides=2), (2, 5, 17)),
    "2-d": (lambda: Conv2D(33, (3, 2), strides=(2, 1), padding="same"), (2, 6, 5, 17)),
    "3-d": (lambda: Conv3D(33, (2, 1, 3)), (2, 3, 2, 5, 17)),
    "several buffers": (lambda: Conv2D(33, 3, padding="same"), (3, 23, 21, 35)),
}
STRUCTURES = [cp.Pruned(0.9), cp.Pruned(0.8, (4, 16)), cp.BlockSparse(0.7, (5, 4))]


def derivatives(call, x, weights):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = call(x)
            loss = tf.reduce_sum(tf.sin(y))
        first = inner.gradient(loss, [x, weights])
        norm = sum(tf.reduce_sum(tf.convert_to_tensor(each) ** 2) for each in first)
    return [y, *first, *outer.gradient(norm, [x, weights])]


def compressed(make, shape, structure):
    spatial = [None] * (len(shape) - 2)
    model = keras.Sequential([keras.Input((*spatial, shape[-1])), make()])
    return cp.compress(model, structure, check=False).layers[0]


@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
@pytest.mark.parametrize("make, shape", LAYERS.values(), ids=LAYERS)
def test_derivatives_of_two_orders(make, shape, structure, rng):
    layer, x = compressed(make, shape, structure), tf.constant(normal(rng, *shape))
    weights = layer.trainable_variables[0]
    given = derivatives(layer, x, weights)
    layer.compute_path = "einsum"
    assert_close(given, derivatives(layer, x, weights), 1e-4)


def test_a_graph_of_unknown_sizes(isa, rng):
    make, shape = LAYERS["2-d"]
    layer, x = compressed(make, shape, cp.Pruned(0.9)), tf.constant(normal(rng, *shape))
    weights, unknown = layer.trainable_variables[0], tf.TensorSpec([None, None, None, 17])
    traced = tf.function(lambda x: derivatives(layer, x, weights), input_signature=[unknown])
    given = traced(x)
    assert "CompressprojConvolution" in op_types(traced, x)
    assert traced(x[:0])[0].shape == (0, 3, 5, 33)
    layer.compute_path = "einsum"
    assert_close(given, derivatives(layer, x, weights), 1e-4)


def test_a_narrow_convolution_takes_the_op_only_if_asked():
    layer, x = compressed(lambda: Conv1D(4, 3), (1, 5, 3), cp.Pruned(0.9)), tf.ones([1, 5, 3])
    assert "CompressprojConvolution" not in op_types(lambda x: layer(x), x)
    layer.compute_path = "native"
    assert "CompressprojConvolution" in op_types(lambda x: layer(x), x)
