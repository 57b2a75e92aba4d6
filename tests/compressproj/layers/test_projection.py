import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from tests.helpers import assert_close, each_kind, every_structure, normal


@every_structure
def test_agrees_with_keras_dense(structure, rng):
    layer, peer = (
        cp.ProjectionLayer(32, structure, activation="relu"),
        keras.layers.Dense(32, "relu"),
    )
    kernel, bias, x = normal(rng, 16, 32), normal(rng, 32), normal(rng, 2, 3, 16)
    layer.load_dense(kernel, bias)
    peer.build(x.shape)
    peer.set_weights([layer.to_dense(), bias])
    assert_close(layer(x), peer(x))


def test_a_dense_layer_starts_as_keras_does():
    initializer = keras.initializers.HeNormal(seed=3)
    layer = cp.ProjectionLayer(5, input_dim=4, kernel_initializer=initializer)
    assert_close(layer.to_dense(), initializer((4, 5)), 0)


@pytest.mark.parametrize(
    "initializer", ["glorot_uniform", "he_normal", "orthogonal", "truncated_normal", "uniform"]
)
def test_a_random_initializer_sets_the_output_variance(initializer):
    layer = cp.ProjectionLayer(
        256, cp.BlockDiagonal(4), input_dim=128, kernel_initializer=initializer
    )
    dense = keras.initializers.get(initializer)((128, 256))
    assert np.std(layer.to_dense()) == pytest.approx(np.std(dense), rel=0.03)


@each_kind
def test_fprop_reads_only_the_theta_it_is_given(structure, path, rng):
    layer, other = (cp.ProjectionLayer(16, structure, input_dim=8, path=path) for _ in "ab")
    other.theta["bias"].assign(normal(rng, 16))
    x = normal(rng, 3, 8)
    assert_close(layer.fprop(other.theta, x), other(x))
    assert not np.allclose(layer(x), other(x))


@pytest.mark.parametrize("shape", [(8,), (2, *[1] * 22, 3, 8)], ids=["rank 1", "rank 25"])
def test_any_rank_with_a_bias(shape, path, rng):
    layer = cp.ProjectionLayer(4, cp.BlockDiagonal(2), bias_initializer="ones", path=path)
    x = normal(rng, *shape)
    with tf.GradientTape() as tape:
        y = layer(x)
    assert_close(y, x @ np.float64(layer.to_dense()) + 1)
    assert_close(tape.gradient(y, layer.trainable_variables)[1], np.full(4, x.size / 8))


def test_is_built_inside_tf_function(rng):
    layer, x = cp.ProjectionLayer(8, cp.Pruned(0.5)), normal(rng, 2, 4)
    assert_close(tf.function(layer)(x), x @ np.float64(layer.to_dense()))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no weights yet; give it input_dim"):
        cp.ProjectionLayer(4).to_dense()
    with pytest.raises(ValueError, match=r"has the shape \(3, 4\), got \(4, 3\)"):
        cp.ProjectionLayer(4, input_dim=3).load_dense(np.ones((4, 3)))
    with pytest.raises(ValueError, match="built without a bias"):
        cp.ProjectionLayer(4, use_bias=False).load_dense(np.ones((3, 4)), np.ones(4))
    with pytest.raises(ValueError, match="structure must be a structure"):
        cp.ProjectionLayer(4, cp.Dense)
