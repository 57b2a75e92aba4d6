import numpy as np
import pytest
import sympy
import tensorflow as tf
from lingvo.core import layers, py_utils, rnn_cell, rnn_layers, symbolic

import compressproj as cp
from compressproj import lingvo as cpl
from compressproj.lingvo import slots
from tests.helpers import assert_close, normal, op_types, sparsity
from tests.lingvo.twins import INPUT_OUTPUT, as_dense, instantiate, option

pytestmark = pytest.mark.filterwarnings("ignore:.*blind")


HPARAMS = {
    "weight": {"initial_sparsity": 0.5, "target_sparsity": 0.75},
    "text": "prune_option=first_order_gradient,initial_sparsity=0.5,block_width=4",
    "1": option(1, rank=400),
    "4": option(4, rank=4, block_size=2),
    "9": INPUT_OUTPUT,
    "10 loop": option(10, block_compression_factor=2),
    "10 mask": option(10, block_compression_factor=2, block_method="mask"),
    "12": option(12, compression_factor=2, num_bases=2),
}
X = tf.constant(normal(np.random.default_rng(0), 3, 2, 8))
IDS = tf.constant([[1, 15], [0, 7], [7, 3]])
PADDINGS = tf.constant([[[0.0], [0]], [[0], [1]], [[0], [1]]])


def projection(outputs=16, **options):
    p = layers.ProjectionLayer.Params().Set(
        name="layer", input_dim=8, output_dim=outputs, batch_norm=False, has_bias=True
    )
    return p.Set(**options)


def softmax(**options):
    return layers.SimpleFullSoftmax.Params().Set(
        name="layer", input_dim=8, num_classes=16, **options
    )


def frnn(**options):
    cell = rnn_cell.LSTMCellSimple.Params().Set(num_input_nodes=8, num_output_nodes=8, **options)
    return rnn_layers.FRNN.Params().Set(name="layer", cell=cell)


def xent(layer, theta):
    return layer.FProp(theta, X[0], tf.ones([2, 1]), class_ids=IDS[0, :, None]).per_example_xent


ROUTES = {
    "wide projection": (projection, lambda layer, theta: layer.FProp(theta, X)),
    "narrow projection": (
        lambda **o: projection(4, **o),
        lambda layer, theta: layer.FProp(theta, X[0]),
    ),
    "lstm": (frnn, lambda layer, theta: layer.FProp(theta, X, PADDINGS)[0]),
    "projected lstm": (
        lambda **o: frnn(num_hidden_nodes=12, **o),
        lambda layer, theta: layer.FProp(theta, X, PADDINGS)[0],
    ),
    "softmax": (softmax, xent),
    "shards": (lambda **o: softmax(num_shards=2, **o), xent),
    "chunks": (lambda **o: softmax(chunk_size=1, **o), xent),
    "sampled": (lambda **o: softmax(num_sampled=16, random_seed=1, **o), xent),
    "simple logits": (softmax, lambda layer, theta: layer.SimpleLogits(theta, X[0])),
    "tied": (
        lambda **o: layers.SharedSoftmaxLayer.Params().Set(name="layer", softmax=softmax(**o)),
        lambda layer, theta: layer.EmbLookup(theta, IDS),
    ),
    "embedding": (
        lambda **o: layers.SimpleEmbeddingLayer.Params().Set(
            name="layer", vocab_size=16, embedding_dim=8, **o
        ),
        lambda layer, theta: layer.EmbLookup(theta, IDS),
    ),
}


@pytest.mark.parametrize("hparams", HPARAMS)
@pytest.mark.parametrize("route", ROUTES)
def test_agrees_with_the_plain_layer_on_the_theta_passed_in(route, hparams):
    make, run = ROUTES[route]
    layer, plain = instantiate(make(pruning_hparams_dict=HPARAMS[hparams])), instantiate(make())
    theta = layer.theta.Transform(lambda v: v * 1.5 if v.dtype.is_floating else v + 0)
    pairs = zip(theta.Flatten(), layer.vars.Flatten(), strict=True)
    weights = [value for value, variable in pairs if variable.trainable]

    def results(function):
        tf.random.set_seed(0)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            y = function()
        return y, tape.gradient(y, weights, tf.sin(y), unconnected_gradients="zero")

    assert any(map(slots.slots, slots.descendants(layer)))
    assert_close(
        results(lambda: run(layer, theta)), results(lambda: run(plain, as_dense(layer, theta)))
    )


@pytest.mark.parametrize(
    "hparams, expected",
    [
        ("9", {"b_matrix_tfvar": [4, 2], "c_matrix_tfvar": [6, 4], "d_matrix_tfvar": [2, 4]}),
        ("10 loop", {"c_matrix_tfvar": [2, 6, 4]}),
        ("10 mask", {"c_matrix_tfvar": [12, 8], "c_mask_tfvar": [12, 8]}),
        ("12", {"block_matrices": [6, 4, 2], "linear_mixer": [2, 2, 2]}),
    ],
)
def test_variables_keep_their_names_and_no_dense_one_remains(hparams, expected):
    layer = instantiate(
        projection(8, input_dim=12, has_bias=False, pruning_hparams_dict=HPARAMS[hparams])
    )
    assert {name: list(v.shape) for name, v in layer.vars.items()} == expected


def test_the_stock_lstm_warns_of_blind_gates():
    with pytest.warns(UserWarning, match="blind"):
        cell = instantiate(frnn(pruning_hparams_dict=HPARAMS["10 loop"])).cell
    assert {name: list(v.shape) for name, v in cell.vars.items()} == {
        "c_matrix_tfvar": [2, 8, 16],
        "b": [32],
    }


@pytest.mark.parametrize(
    "route", ["wide projection", "narrow projection", "projected lstm", "shards"]
)
def test_the_path_is_native_but_einsum_on_a_tpu(route, library, monkeypatch):
    make, run = ROUTES[route]
    layer = instantiate(make(pruning_hparams_dict=HPARAMS["10 loop"]))
    assert "CompressprojProduct" in op_types(lambda: run(layer, layer.theta))
    monkeypatch.setattr(py_utils, "use_tpu", lambda: True)
    ops = op_types(lambda: run(layer, layer.theta))
    assert "Einsum" in ops and not {"CompressprojProduct", "MatMul"} & set(ops)


def test_symbolic_sizes():
    size = sympy.Symbol("size")
    with (
        symbolic.SymbolToValueMap(symbolic.STATIC_VALUES, {size: 8}),
        symbolic.SymbolToValueMap(symbolic.TENSOR_VALUES, {size: 8}),
    ):
        layer = instantiate(projection(2 * size, input_dim=size, pruning_hparams_dict=INPUT_OUTPUT))
        assert layer.FPropDefaultTheta(X).shape == (3, 2, 16)


def test_a_layer_without_the_dict_is_untouched():
    layer = instantiate(projection(activation="NONE"))
    assert sorted(layer.vars) == ["b", "w"]
    assert_close(layer.FPropDefaultTheta(X), np.float64(X) @ layer.vars.w.numpy())


def test_the_maps_find_variables_by_name():
    hparams = {"weight_sparsity_map": ["w_proj:0.25"], "block_dims_map": ["wm:2x4"]}
    cell = instantiate(frnn(num_hidden_nodes=12, pruning_hparams_dict=hparams)).cell
    cpl.update(cell, 100)
    dense = as_dense(cell, cell.theta)
    assert [sparsity(dense.wm), sparsity(dense.w_proj)] == [0.5, 0.25]
    assert {name: slot.structure.block for name, slot in slots.slots(cell).items()} == {
        "wm": (2, 4),
        "w_proj": (1, 1),
    }


def test_low_rank_hands_over():
    layer = instantiate(
        projection(pruning_hparams_dict=option(1, rank=400, alpha_decrement_value=0.5))
    )
    cpl.update(layer, 10)
    assert np.linalg.matrix_rank(as_dense(layer, layer.theta).w, 1e-5) == 2


@pytest.mark.parametrize(
    "params, message",
    [
        (projection(weight_norm=True, pruning_hparams_dict=INPUT_OUTPUT), "with weight_norm"),
        (projection(apply_pruning=True), "apply_pruning=True but no schedule"),
        (projection(6, pruning_hparams_dict=INPUT_OUTPUT), "layer.w: .*divisible by 4"),
        (
            projection(pruning_hparams_dict={"target_sparsty": 0.5}),
            "did you mean 'target_sparsity'",
        ),
        (
            rnn_cell.SRUCell.Params().Set(
                name="sru", num_input_nodes=4, num_output_nodes=4, apply_pruning=True
            ),
            "sru cannot be compressed",
        ),
    ],
)
def test_what_cannot_be_compressed_is_refused_by_name(params, message):
    with pytest.raises(ValueError, match=message):
        instantiate(params)


def test_our_projection_layer(rng):
    p = cpl.ProjectionLayer.Params().Set(
        name="ours", input_dim=8, output_dim=16, structure=cp.BlockSparse(0.5), activation="RELU"
    )
    layer = instantiate(p)
    theta = layer.theta.Transform(lambda v: v + 1 if v.dtype.is_floating else v)
    dense = as_dense(layer, theta)
    assert sparsity(dense.w) == 0.5
    assert_close(
        layer.FProp(theta, X, PADDINGS),
        np.maximum(np.float64(X) @ dense.w.numpy() + 1, 0) * (1 - PADDINGS),
    )
