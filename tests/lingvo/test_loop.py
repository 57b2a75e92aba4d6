"""Lingvo's recurrent layers in the native loop give what they give in Lingvo's own."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import cluster_factory, lstm_frnn_layer, py_utils, rnn_cell, rnn_layers

from compressproj import lingvo as cpl
from tests.helpers import assert_close, normal, op_types
from tests.lingvo.twins import INPUT_OUTPUT, assert_agrees_with_its_twin, instantiate, option

pytestmark = pytest.mark.usefixtures("library")

NORMED = rnn_cell.LayerNormalizedLSTMCellSimple
# No row is real at the first step or the last. The rows begin, pause and end at other steps.
PADDING = np.float32([[1, 1, 1], [0, 1, 0], [0, 0, 1], [1, 0, 1], [0, 0, 1], [0, 1, 1], [1, 1, 1]])
SEGMENTS = np.float32([[0, 0, 0], [1, 0, 1], [2, 1, 1], [0, 1, 1], [2, 1, 0], [2, 1, 0], [0, 1, 0]])


@contextlib.contextmanager
def fast():
    cpl.install(fast=True)
    try:
        yield
    finally:
        cpl.install(fast=False)


def evaluating():
    return cluster_factory.ForTestingWorker(job="evaler", do_eval=True)


def cell(kind=rnn_cell.LSTMCellSimple, inputs=8, outputs=12, **options):
    init = py_utils.WeightInit.Uniform(0.5)
    options = {"params_init": init, "bias_init": init, **options}
    return kind.Params().Set(num_input_nodes=inputs, num_output_nodes=outputs, **options)


def frnn(kind=rnn_layers.FRNN, **options):
    return kind.Params().Set(name="rnn", **options)


def with_ext(kind, **options):
    return frnn(lstm_frnn_layer.LstmFRNN, cell=cell(kind, reset_cell_state=True), **options)


LAYERS = {
    "plain": frnn(cell=cell()),
    "backwards and packed": frnn(cell=cell(), reverse=True, packed_input=True),
    "packed": frnn(cell=cell(forget_gate_bias=1.0, cell_value_cap=0.3), packed_input=True),
    "projected": frnn(cell=cell(num_hidden_nodes=19, output_nonlinearity=False, zo_prob=0.3)),
    "coupled": frnn(cell=cell(couple_input_forget_gates=True, enable_lstm_bias=False)),
    "normalised": frnn(cell=cell(NORMED, layer_norm_epsilon=0.1, forget_gate_bias=1.0)),
    "normalised, coupled": frnn(cell=cell(NORMED, couple_input_forget_gates=True)),
    "LstmFRNN": with_ext(lstm_frnn_layer.LSTMCellSimpleExt, packed_input=True, reverse=True),
    "LstmFRNN, normalised": with_ext(lstm_frnn_layer.LayerNormalizedLSTMCellSimpleExt),
    "both ways": frnn(rnn_layers.BidirectionalFRNN, fwd=cell(), bak=cell(NORMED)),
    "stack": frnn(rnn_layers.StackedFRNNLayerByLayer, num_layers=2, cell_tpl=cell(outputs=8)),
    "stack, both ways": frnn(
        rnn_layers.StackedBiFRNNLayerByLayer, num_layers=2, cell_tpl=cell(outputs=4)
    ),
}


def results(layer, x, padding=PADDING, first=0.5):
    """The outputs and any final state, and the gradients of the input, weights and first state."""
    padding = tf.convert_to_tensor(padding)
    options, sources = {}, [x, *layer.vars.Flatten()]
    if layer.params.packed_input:
        options["segment_id"] = tf.constant(SEGMENTS[..., None])
    if "cell" in layer.children:
        options["state0"] = layer.zero_state(layer.theta, 3).Transform(lambda zeros: zeros + first)
        sources += options["state0"].Flatten()
    with evaluating(), tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = tf.nest.flatten(layer.FProp(layer.theta, x, padding[..., None], **options))
        loss = sum(tf.reduce_sum(tf.sin(each + 1)) for each in outputs)
    with evaluating():  # Lingvo traces the cell again for its gradient.
        return [*outputs, *tape.gradient(loss, sources, unconnected_gradients="zero")]


def in_loop(function):
    return "CompressprojLoopV2" in op_types(tf.function(function, autograph=False))


@pytest.mark.parametrize("params", LAYERS.values(), ids=LAYERS)
def test_dense_layers_after_install_with_fast(params, rng):
    layer, x = instantiate(params), tf.constant(normal(rng, 7, 3, 8))
    # After a step that it skips, Lingvo's gradient takes the first state for zeros.
    none_skipped = PADDING[[1, 1, 2, 3, 4, 5, 5]]
    cases = [tuple(map(tf.constant, case)) for case in [(PADDING, 0.0), (none_skipped, 0.5)]]
    stock = tf.function(lambda *case: results(layer, x, *case), autograph=False)
    expected = [stock(*case) for case in cases]
    assert not in_loop(lambda: stock(*cases[0]))
    with fast():
        cpl.install()  # This changes nothing.
        for case, wanted in zip(cases, expected, strict=True):
            assert_close(results(layer, x, *case), wanted, 1e-4)
        assert in_loop(lambda: results(layer, x))


def test_a_batch_that_is_all_padding(rng):
    layer, x = instantiate(LAYERS["packed"]), tf.constant(normal(rng, 7, 3, 8))
    expected = results(layer, x, np.ones_like(PADDING))
    with fast():
        assert_close(results(layer, x, np.ones_like(PADDING)), expected)


def test_zoneout_holds_its_share_of_the_state_in_training(rng):
    layer = instantiate(frnn(cell=cell(outputs=200, zo_prob=0.3)))
    with fast():
        y, _ = layer.FProp(layer.theta, tf.constant(normal(rng, 20, 5, 8)), tf.zeros([20, 5, 1]))
    assert np.mean(y[1:] == y[:-1]) == pytest.approx(0.3, abs=0.02)


HPARAMS = {
    "blocks across the cut": {"initial_sparsity": 0.5, "block_height": 3, "block_width": 5},
    "frozen": {"structure": "BlockSparse(0.5, block=(2, 4))"},
    "hand-over": option(1, rank=400),
    "codebook": option(8, rank=4),
    "input and output": INPUT_OUTPUT,
    "runs across the cut": option(9, input_block_size=5),
    "mixed blocks": option(12, compression_factor=2),
}


@pytest.mark.parametrize("hparams", HPARAMS.values(), ids=HPARAMS)
def test_compressed_layers_take_the_loop_without_fast(hparams):
    def make(hparams):
        return frnn(cell=cell(num_hidden_nodes=20, pruning_hparams_dict=hparams))

    def run(layer, theta):
        x = tf.constant(normal(np.random.default_rng(0), 7, 3, 8))
        return layer.FProp(theta, x, tf.constant(PADDING[..., None]))[0]

    assert_agrees_with_its_twin(make, run, hparams, "graph")
    layer = instantiate(make(hparams))
    assert in_loop(lambda: run(layer, layer.theta))


class Halved(rnn_cell.LSTMCellSimple):
    def _ProcessNewC(self, theta, new_c):
        return new_c / 2


@pytest.mark.parametrize("params", [cell(Halved), cell(deterministic=True), cell(dtype=tf.float64)])
def test_other_cells_keep_lingvos_loop(params):
    layer, x = instantiate(frnn(cell=params)), tf.ones([3, 2, 8], params.dtype)
    with fast():
        assert not in_loop(lambda: layer.FProp(layer.theta, x, x[..., :1] * 0))
