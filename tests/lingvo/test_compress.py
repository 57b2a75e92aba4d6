"""`cpl.compress` on trees of params."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import (
    base_layer,
    base_model,
    builder_layers,
    conformer_layer,
    layers,
    py_utils,
    rnn_cell,
)
from lingvo.core import batch_major_attention as attention
from lingvo.tasks.lm import layers as language

import compressproj as cp
from compressproj import lingvo as cpl
from compressproj.lingvo import slots
from experiments.benchmarks import lingvo_conformer
from tests.helpers import assert_close
from tests.lingvo.test_attention import BLOCKS, PADDINGS, X
from tests.lingvo.test_task import HPARAMS, NextNumber, matrices
from tests.lingvo.twins import assert_agrees_with_its_twin, graph_mode, instantiate

FOUR, LOW = cp.BlockDiagonal(4), cp.LowRank(2)


def structures(params):
    layer = instantiate(params)
    return {
        each.path.partition(".")[2]: slot.structure
        for each in slots.descendants(layer)
        for slot in slots.slots(each).values()
    }


def net(*sizes):
    return layers.FeedForwardNet.Params().Set(name="net", input_dim=8, hidden_layer_dims=[*sizes])


def conformer():
    return conformer_layer.ConformerLayer.CommonParams(
        input_dim=16,
        is_causal=True,
        atten_num_heads=2,
        atten_left_context=3,
        atten_right_context=0,
        kernel_size=3,
        fflayer_hidden_dim=32,
        conv_norm_layer_tpl=layers.LayerNorm.Params(),
    ).Set(name="block")


def transformer():
    p = attention.StackedTransformerLayers.Params().Set(name="stack", num_layers=1)
    return p.Set(mdl_dim=16, hidden_dim=32, num_atten_heads=2)


def built_by_a_builder():
    builder = attention.Builder.Params().Set(model_dim=16, num_heads=2, ff_hidden_dim=32)
    return builder.Instantiate().TransformerEncoderStack("stack", 1)


def lstm_model():
    p = language.RnnLm.CommonParams(vocab_size=16, emb_dim=8, num_layers=2, rnn_dims=8)
    p.emb = layers.SimpleEmbeddingLayer.Params().Set(vocab_size=16, embedding_dim=8)
    return p.Set(name="lm")


def tied_softmax():
    p = layers.SingleShardSharedEmbeddingSoftmax.Params().Set(name="softmax", chunk_size=2)
    return p.Set(input_dim=16, num_classes=16, vocab_size=16, embedding_dim=16)


def run_tied(layer, theta):
    ids = tf.constant([[1, 5, 2, 7], [3, 3, 0, 9]])
    x = layer.EmbLookup(theta, ids)
    return layer.FProp(theta, x, tf.ones([2, 4, 1]), class_ids=ids[..., None]).per_example_xent


def run_lstm(layer, theta):
    ids = tf.constant([[1, 5], [2, 7], [3, 3]])
    return layer.FProp(theta, ids, tf.zeros([3, 2]), layer.zero_state(theta, 2))[0].logits


def inputs(name):
    return py_utils.NestedMap({name: tf.constant(X), "paddings": tf.constant(PADDINGS)})


# The params, how to run the layer, and its matrices by hand.
TREES = {
    "conformer": (conformer, lambda c, t: c.FProp(t, inputs("features")).features, 2 + 5 + 2 + 2),
    "transformer": (transformer, lambda s, t: s.FProp(t, *inputs("a").values())[0], 4 + 2),
    "builder": (built_by_a_builder, lambda s, t: s.FProp(t, inputs("vec")).vec, 4 + 2),
    "lstm": (lstm_model, run_lstm, 1 + 2 + 1),
    "tied softmax": (tied_softmax, run_tied, 1),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:compress left")
@pytest.mark.parametrize("tree", TREES)
def test_every_matrix_of_a_tree_is_compressed_and_computes_what_its_twin_does(tree):
    make, run, count = TREES[tree]
    sparse = cp.BlockSparse(0.5, block=(2, 4))
    assert list(structures(cpl.compress(make(), sparse)).values()) == [sparse] * count
    assert_agrees_with_its_twin(
        lambda given: cpl.compress(make(), given) if given else make(), run, sparse, "eager"
    )


@pytest.mark.parametrize(
    "given",
    [
        FOUR,
        "BlockDiagonal(4)",
        BLOCKS,
        {"structure": FOUR},
        ",".join(f"{key}={value}" for key, value in BLOCKS.items()),
        {"*": BLOCKS},
    ],
    ids=str,
)
def test_any_spelling_gives_the_structure_and_leaves_the_params_alone(given):
    p = net(16)
    assert structures(cpl.compress(p, given)) == {"net_0": FOUR}
    assert p == net(16)


def test_the_first_glob_wins_and_a_later_call_comes_before_an_earlier_one():
    p = cpl.compress(net(8, 8, 8), {"net/net_0": cp.Dense(), "net_1.w": LOW, "net_*": FOUR})
    assert structures(p) == {"net_1": LOW, "net_2": FOUR}
    assert structures(cpl.compress(p, {"net_2": LOW})) == {"net_1": LOW, "net_2": LOW}


@pytest.mark.medium
def test_a_glob_may_name_a_template():
    found = structures(cpl.compress(conformer(), {"query": LOW, "atten_tpl.proj_tpl": FOUR}))
    expected = dict.fromkeys(["key", "value", "post", "pos_proj"], FOUR) | {"query": LOW}
    assert found == {f"trans_atten.multihead_atten.{k}": v for k, v in expected.items()}


def test_what_stays_dense_is_named_once_with_the_reason():
    normed, own = net(8).Set(name="normed", weight_norm=True), net(8).Set(name="own")
    own.projection.pruning_hparams_dict = {"structure": LOW}
    cell = rnn_cell.SRUCell.Params().Set(name="cell", num_input_nodes=8, num_output_nodes=8)
    p = builder_layers.SequentialLayer.Params().Set(name="all", sub=[net(8, 3), normed, own, cell])
    with pytest.warns(UserWarning) as caught:
        found = structures(cpl.compress(p, FOUR))
    assert found == {"net.net_0": FOUR, "own.own_0": LOW}
    (message,) = [str(each.message) for each in caught if each.category is UserWarning]
    assert "net.net_1.w: BlockDiagonal(4) needs sizes divisible by 4, got 8 → 3" in message
    assert "normed.normed_0.w: it cannot be compressed with weight_norm" in message
    assert "own.own_0.w: its layer has settings of its own" in message
    assert "cell.wm: this weight of a SRUCell cannot take a structure" in message


def test_a_template_without_sizes_is_reviewed_when_it_is_built():
    template = cpl.compress(layers.FeedForwardNet.Params(), FOUR)
    with pytest.warns(UserWarning, match="net_1.w: BlockDiagonal"):
        found = structures(template.Set(name="net", input_dim=8, hidden_layer_dims=[8, 3]))
    assert found == {"net_0": FOUR}
    template = cpl.compress(layers.FeedForwardNet.Params(), {"nothing": FOUR})
    with pytest.raises(ValueError, match="'nothing' matches no layer"):
        template.Set(name="net", input_dim=8, hidden_layer_dims=[8]).Instantiate()


def test_each_of_a_list_takes_the_globs_that_reach_it():
    given = [net(8), layers.LayerNorm.Params().Set(name="norm", input_dim=8), net(8).Set(name="b")]
    found = cpl.compress(given, {"net": FOUR, "b": LOW})
    assert list(map(structures, found)) == [{"net_0": FOUR}, {}, {"b_0": LOW}]


def test_a_layer_may_compress_its_own_child():
    class Parent(base_layer.BaseLayer):
        def __init__(self, params):
            super().__init__(params)
            self.CreateChild("net", cpl.compress(net(8), FOUR))

    assert structures(Parent.Params().Set(name="parent")) == {"net.net_0": FOUR}


def test_the_plan_is_a_part_of_the_text_of_the_params():
    text = cpl.compress(net(8), FOUR).ToText()
    line = next(line for line in text.splitlines() if line.startswith("compression_plan"))
    assert structures(cpl.compress(net(8), LOW).FromText(line)) == {"net_0": FOUR}


@pytest.mark.parametrize(
    "params, given, message",
    [
        (net(8), {"nett_0": FOUR}, "'nett_0' matches no layer .* did you mean 'net_0'"),
        (net(3), FOUR, "reaches no matrix .*\n- net_0.w: BlockDiagonal"),
        (layers.LayerNorm.Params().Set(input_dim=8), FOUR, "reaches no matrix"),
        (net(8), {"target_sparsty": 0.9}, "did you mean 'target_sparsity'"),
        (net(8), {}, "keys are globs"),
        (net(8), None, "must be a structure"),
        (attention.Builder.Params(), FOUR, "that a builder makes; got Builder"),
        ("net", FOUR, "needs the params of a model"),
    ],
    ids=range(8),
)
def test_a_call_that_would_do_nothing_is_an_error(params, given, message):
    with pytest.raises(ValueError, match=message):
        cpl.compress(params, given)


@pytest.mark.slow
def test_a_compressed_task_follows_its_schedule():
    p = NextNumber.Params()
    p.train.pruning_hparams_dict = HPARAMS
    with warnings.catch_warnings(action="error", category=UserWarning):
        p = cpl.compress(p, p.train.pruning_hparams_dict)
    p.train.pruning_hparams_dict = None
    with graph_mode() as session:
        model = base_model.SingleTaskModel.Params(p).Instantiate()
        model.ConstructFPropBPropGraph()
        task = model.GetTask()
        session.run(tf.compat.v1.global_variables_initializer())
        losses = [session.run([task.loss, task.train_op])[0] for _ in range(40)]
        assert [np.mean(matrix == 0) for matrix in session.run(matrices(task))] == [0.75] * 4
    assert losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:compress left")
def test_a_compressed_conformer_streams_what_it_gives_for_the_whole():
    layer = instantiate(cpl.compress(conformer(), BLOCKS))
    state, outputs = layer.zero_state(2), []
    for x in np.split(X, 4, 1):
        step = py_utils.NestedMap(features=tf.constant(x), paddings=tf.zeros([2, 1]))
        y, _, state = layer.StreamStep(layer.theta, step, state)
        outputs.append(y)
    whole = py_utils.NestedMap(features=tf.constant(X), paddings=tf.zeros([2, 4]))
    assert_close(tf.concat(outputs, 1), layer.FPropDefaultTheta(whole).features, 1e-4)


@pytest.mark.slow
def test_the_benchmark_trains_what_stock_layers_compute(monkeypatch):
    for name, size in {"BLOCKS": 1, "WIDTH": 16, "BATCH": 2, "STEPS": 70}.items():
        monkeypatch.setattr(lingvo_conformer, name, size)
    with graph_mode():
        job = lingvo_conformer.trainer_step("Pruned(0.5, block=(4, 4))")
    first = job.call()
    assert job.error() < 1e-5 and job.call() < first
