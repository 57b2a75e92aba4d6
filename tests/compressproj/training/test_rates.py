"""`rates_by_fan_in`, against Adam's first step, which moves each weight by its learning rate."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.layers.embedding import EmbeddingLayer
from tests.helpers import normal, python

RATE = 0.01


def largest_moves(layer, optimizer):
    """How far one step moves each variable, as a share of the optimizer's rate."""
    variables = layer.trainable_variables
    before = [variable.numpy() for variable in variables]
    optimizer.apply([tf.ones(variable.shape) for variable in variables], variables)
    return [np.abs(v - old).max() / RATE for v, old in zip(variables, before, strict=True)]


def adam():
    return keras.optimizers.Adam(RATE)


@pytest.mark.parametrize(
    "structure, shares",
    [
        (cp.Dense(), [8 / 64]),
        (cp.Pruned(0.75, (4, 16)), [8 / 16]),
        (cp.Pruned(0.95), [1]),
        (cp.BlockSparse(0.5, (1, 4)), [8 / 32]),
        (cp.BlockDiagonal(2), [8 / 32]),
        (cp.LowRank(16), [8 / 64, 8 / 16]),
        (cp.Clustered(4), [8 / 64]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("kept_only", ["never", "before", "after"])
def test_a_matrix_learns_at_the_share_that_its_fan_in_gives(structure, shares, kept_only):
    layer = cp.ProjectionLayer(32, structure, input_dim=64)
    optimizer = cp.kept_only(adam(), layer) if kept_only == "before" else adam()
    assert cp.rates_by_fan_in(optimizer, layer, 8) is optimizer
    if kept_only == "after":
        cp.kept_only(optimizer, layer)
    assert largest_moves(layer, optimizer) == pytest.approx([*shares, 1], rel=1e-3)


def test_keras_own_layers_count_but_embeddings_and_other_layers_do_not():
    layers = [keras.layers.Embedding(99, 4), EmbeddingLayer(99, 4)]
    ids = keras.Input((None,), dtype="int32")
    gru, head = keras.layers.GRU(32, use_bias=False), keras.layers.Dense(2, use_bias=False)
    model = keras.Model(ids, head(gru(layers[0](ids) + layers[1](ids))))
    optimizer = cp.rates_by_fan_in(adam(), [*layers, gru], 8)
    assert largest_moves(model, optimizer) == pytest.approx([1, 1, 1, 8 / 32, 1], rel=1e-3)


@pytest.mark.medium
def test_the_rate_follows_a_schedule_inside_one_trace(rng):
    layer = cp.ProjectionLayer(32, cp.Pruned(cp.OneShot(0.75, 1)), use_bias=False)
    model = keras.Sequential([keras.Input((64,)), layer])
    model.compile(
        cp.rates_by_fan_in(keras.optimizers.SGD(1.0), model, 8), lambda _, y: tf.reduce_sum(y)
    )
    x = normal(rng, 1, 64)
    for step, share in [(0, 8 / 64), (1, 8 / 16)]:
        cp.update(model, step)
        before = layer.to_dense().numpy()
        model.train_on_batch(x, x[:, :32])
        np.testing.assert_allclose(
            before - layer.to_dense(), share * x.T * (before != 0), atol=1e-6
        )


MIRRORED = """
import tensorflow as tf
cpu, parts = tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(cpu, parts)
import keras, numpy as np, compressproj as cp

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    layer = cp.ProjectionLayer(32, cp.Pruned(0.75), input_dim=64, use_bias=False)
    optimizer = cp.kept_only(cp.rates_by_fan_in(keras.optimizers.Adam(1.0), layer, 8), layer)
    optimizer.build(layer.trainable_variables)
before = layer.theta["kernel/w"].numpy()
tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones((64, 32))])), autograph=False)()
for copy in layer.theta["kernel/w"].value.values:
    print(round(float(np.abs(copy.numpy() - before).max()), 2))
"""


@pytest.mark.medium
def test_each_devices_copy_of_a_matrix_gets_its_share():
    assert python("-c", MIRRORED).stdout.split() == ["0.5", "0.5"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda layer: ("adam", layer), "must be a Keras optimizer"),
        (lambda layer: (adam(), layer, 0), "fan_in must be"),
        (lambda layer: (adam(), [layer, "lstm"]), "must be a Keras 3 model or layer"),
        (lambda layer: (adam(), keras.layers.Dense(3)), "has no weights yet"),
    ],
)
def test_unfit_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        cp.rates_by_fan_in(*arguments(cp.ProjectionLayer(4, input_dim=4)))
