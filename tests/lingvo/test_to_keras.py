"""A stack of Lingvo layers gives the same results in Keras and in the runtime."""

import compressproj_runtime as rt
import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import cluster_factory, layers, py_utils, rnn_cell, rnn_layers

import compressproj as cp
from compressproj import lingvo as cpl
from tests.helpers import assert_close, normal
from tests.lingvo.test_loop import LAYERS, PADDING, Halved, cell, evaluating, frnn
from tests.lingvo.twins import INPUT_OUTPUT, instantiate, option

BLOCKS = {"initial_sparsity": 0.5, "block_height": 2, "block_width": 4}


def trained(params, rng):
    layer = instantiate(params)
    for variable in layer.vars.Flatten():
        if variable.trainable or "moving" in variable.name:
            variable.assign_add(np.abs(normal(rng, *variable.shape)) / 4)
    return layer


def assert_converts(stack, x, expected, folder):
    """`x` and `expected` are time-major."""
    model, x = cpl.to_keras(stack, check=False), np.swapaxes(x, 0, 1)
    cp.export(model, folder / "model.cprt", format="runtime")
    given = [model(x), rt.load(folder / "model.cprt")(x)]
    assert_close(given, [np.swapaxes(expected, 0, 1)] * 2, 1e-4)
    return model


def run_rnn(layer, x, padding=None):
    zeros = tf.zeros([*x.shape[:2], 1])
    padding = zeros if padding is None else tf.constant(padding[..., None])
    segments = {"segment_id": zeros} if layer.params.packed_input else {}
    with evaluating():
        return tf.nest.flatten(layer.FProp(layer.theta, tf.constant(x), padding, **segments))[0]


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "LstmFRNN, normalised"])
def test_recurrent_layers_with_every_option(name, rng, tmp_path):
    layer, x = trained(LAYERS[name], rng), normal(rng, 9, 3, 8)
    assert_converts([layer], x, run_rnn(layer, x), tmp_path)


@pytest.mark.medium
@pytest.mark.parametrize(
    "name", ["projected", pytest.param("stack, both ways", marks=pytest.mark.slow)]
)
def test_recurrent_layers_skip_padded_steps(name, rng, tmp_path):
    layer, x = trained(LAYERS[name], rng), normal(rng, *PADDING.shape, 8)
    inputs, real = [np.swapaxes(x, 0, 1), PADDING.T], PADDING.T == 0
    model = cpl.to_keras(layer, paddings=True)
    cp.export(model, tmp_path / "model.cprt")
    given = [np.asarray(model(inputs))[real], rt.load(tmp_path / "model.cprt")(inputs)[real]]
    assert_close(given, [np.swapaxes(run_rnn(layer, x, PADDING), 0, 1)[real]] * 2, 1e-4)


@pytest.mark.parametrize(
    "hparams, kind",
    [
        (BLOCKS, cp.BlockSparse),
        (INPUT_OUTPUT, cp.InputOutput),
        ({"structure": "LowRank(3)"}, cp.LowRank),
        (option(4, rank=4), cp.Clustered),
    ],
)
def test_an_lstm_keeps_its_structure(hparams, kind, rng, tmp_path):
    layer, x = trained(frnn(cell=cell(pruning_hparams_dict=hparams)), rng), normal(rng, 9, 3, 8)
    model = assert_converts([layer], x, run_rnn(layer, x), tmp_path)
    assert {type(matrix.structure) for matrix in model.layers[1].matrices.values()} == {kind}
    if kind is cp.BlockSparse:
        assert cp.report(model).to_dict()["arms"][0]["multiply_adds"] == 20 * 48 // 2


def test_our_own_layers_and_a_structure_that_is_lost(rng, tmp_path):
    own = trained(cpl.LSTM.Params().Set(name="own", cell=cell(), structure="Monarch(2)"), rng)
    mixed = trained(
        frnn(cell=cell(inputs=12, pruning_hparams_dict=option(12, compression_factor=3))), rng
    )
    x = normal(rng, 9, 3, 8)
    with pytest.warns(UserWarning, match="does not keep the form MixedBlock.* as a dense matrix"):
        assert_converts([own, mixed], x, run_rnn(mixed, run_rnn(own, x)), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_norm": True, "activation": "GELU"},
        {"batch_norm": True, "affine_last": True, "activation": "LEAKY_RELU", "has_bias": True},
        {"batch_norm": False, "weight_norm": True, "activation": "SWISH_GLU"},
        {"batch_norm": False, "use_block_diagonal_matmul": True, "bd_num_blocks": 4},
        {"batch_norm": False, "activation": "SQUARED_RELU", "pruning_hparams_dict": BLOCKS},
    ],
)
def test_projections(options, rng, tmp_path):
    p = layers.ProjectionLayer.Params().Set(name="p", input_dim=8, output_dim=12, **options)
    layer, x = trained(p, rng), normal(rng, 9, 3, 8)
    with cluster_factory.SetEval(True):
        assert_converts(layer, x, layer.FPropDefaultTheta(tf.constant(x)), tmp_path)


@pytest.mark.parametrize("by_class", [False, True])
def test_a_tied_and_sharded_softmax(by_class, rng, tmp_path):
    softmax = layers.SimpleFullSoftmax.Params().Set(
        num_shards=2,
        use_num_classes_major_weight=by_class,
        logits_abs_max=2.0,
        logits_soft_max=3.0,
        pruning_hparams_dict=BLOCKS,
    )
    sizes = {"input_dim": 8, "num_classes": 16, "scale_sqrt_depth": True}
    layer = trained(layers.SharedSoftmaxLayer.Params().Set(name="t", softmax=softmax, **sizes), rng)
    ids = rng.integers(16, size=(9, 3), dtype=np.int32)
    logits = layer.Logits(layer.theta, layer.EmbLookup(layer.theta, tf.constant(ids.ravel())))
    assert_converts([layer, layer], ids, np.reshape(logits, [9, 3, 16]), tmp_path)


def test_a_sharded_embedding(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(layers.EmbeddingLayer, "MIN_PARAMS_PER_SHARD", 16)
    p = layers.EmbeddingLayer.Params().Set(name="e", vocab_size=12, embedding_dim=4)
    layer = trained(p.Set(max_num_shards=3), rng)
    assert len(layer.vars.wm) == 3
    ids = rng.integers(12, size=(9, 3), dtype=np.int32)
    assert_converts([layer], ids, layer.EmbLookupDefaultTheta(tf.constant(ids)), tmp_path)


@pytest.mark.parametrize(
    "params, message",
    [
        (frnn(cell=cell(Halved)), "rnn and its Keras counterpart differ by"),
        (frnn(cell=cell(rnn_cell.GRUCell)), "rnn.cell is a GRUCell, which has no counterpart"),
        (layers.ReshapedLayerNorm.Params().Set(name="n", input_dim=4), "n is a ReshapedLayerNorm"),
    ],
)
def test_what_cannot_be_converted_is_named(params, message, rng):
    with pytest.raises(ValueError, match=message):
        cpl.to_keras([trained(params, rng)])


def test_what_is_no_stack_is_refused():
    with pytest.raises(ValueError, match="order of the layers in NestedMap; list them"):
        cpl.to_keras(py_utils.NestedMap(rnn=rnn_layers.FRNN))


def test_a_checkpoint_that_was_not_found_is_refused(tmp_path):
    with pytest.raises(ValueError, match="finds nothing"):
        cpl.to_keras([], tf.train.latest_checkpoint(tmp_path))
