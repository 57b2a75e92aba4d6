"""A repeating layer stacks the variables of its body: each repeat is a matrix of its own."""

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import builder_layers, layers, rnn_cell, rnn_layers

from compressproj import lingvo as cpl
from tests.helpers import assert_close, normal
from tests.lingvo.twins import INPUT_OUTPUT, PRUNED, as_dense, graph_mode, instantiate, option


def repeated(body):
    return builder_layers.RepeatLayer.Params().Set(name="stack", body=body, repeat=3)


def stack(hparams):
    return repeated(
        layers.FCLayer.Params().Set(input_dim=8, output_dim=8, pruning_hparams_dict=hparams)
    ).Set(random_seed=1)


def matrices(layer):
    return as_dense(layer, layer.theta).body.w


@pytest.mark.parametrize("hparams", [PRUNED, INPUT_OUTPUT], ids=["pruned", "factored"])
def test_the_repeats_start_from_different_weights(hparams):
    assert len(np.unique(matrices(instantiate(stack(hparams))), axis=0)) == 3


def test_each_repeat_keeps_its_own_largest_weights(rng):
    layer, w = instantiate(stack({"target_sparsity": 0.75})), normal(rng, 3, 8, 8)
    w[1] *= 100
    layer.vars.body.w.assign(w)
    cpl.update(layer, 100)
    kept = np.abs(w) > np.quantile(np.abs(w), 0.75, axis=(1, 2), keepdims=True)
    assert_close(matrices(layer), w * kept, 0)


def test_warm_start_fits_each_repeat(tmp_path):
    with graph_mode() as session:
        dense = stack(None).Instantiate()
        session.run(tf.compat.v1.global_variables_initializer())
        w = session.run(dense.vars.body.w)
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "dense"))
    layer = stack(option(10, block_compression_factor=2)).Instantiate()
    cpl.warm_start(layer, tmp_path / "dense")
    assert_close(matrices(layer), w * np.kron(np.eye(2), np.ones([4, 4])), 0)


def test_warm_start_loads_each_repeat_of_our_lstm(rng, tmp_path):
    cell = rnn_cell.LSTMCellSimple.Params().Set(num_input_nodes=4, num_output_nodes=4)
    stock, ours = (
        repeated(cls.Params().Set(cell=cell)).Instantiate() for cls in (rnn_layers.FRNN, cpl.LSTM)
    )
    tf.compat.v1.train.Saver(stock.vars.Flatten()).save(None, str(tmp_path / "dense"))
    cpl.warm_start(ours, tmp_path / "dense")
    x = tf.constant(normal(rng, 3, 2, 4))
    given, expected = (
        layer.body.FProp(layer.theta.body.Transform(lambda v: v[2]), x, tf.zeros([3, 2, 1]))
        for layer in (ours, stock)
    )
    assert_close(given, expected)
