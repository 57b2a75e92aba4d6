"""Every route by which a stock layer reaches a compressed weight gives the dense twin's result."""

import itertools
import re
from pathlib import Path

import lingvo
import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import (
    attention,
    base_layer,
    batch_major_attention,
    builder_layers,
    conformer_layer,
    gpipe,
    gshard_layers,
    layers,
    layers_with_attention,
    layers_with_gpipe,
    lstm_frnn_layer,
    py_utils,
    reversible_layers,
    rnn_cell,
    rnn_layers,
)

from tests.helpers import normal, op_types
from tests.lingvo.twins import (
    INPUT_OUTPUT,
    PRUNED,
    assert_agrees_with_its_twin,
    instantiate,
    option,
)

X = normal(np.random.default_rng(0), 4, 2, 8)  # [time, batch, features]
IDS = np.int32([[1, 15], [0, 7], [7, 3], [2, 2]])
PADDINGS = np.float32([[0, 0], [0, 0], [0, 1], [0, 1]])
BLOCKS = option(10, block_compression_factor=2)


def fc(hparams, name="fc"):
    return layers.FCLayer.Params().Set(
        name=name, input_dim=8, output_dim=8, activation="TANH", pruning_hparams_dict=hparams
    )


def cell(cls, hparams, **options):
    return cls.Params().Set(
        name="cell", num_input_nodes=8, num_output_nodes=8, pruning_hparams_dict=hparams, **options
    )


def embedding(hparams):
    return layers.SimpleEmbeddingLayer.Params().Set(
        vocab_size=16, embedding_dim=8, pruning_hparams_dict=hparams
    )


def layer_of(cls, **options):
    return cls.Params().Set(name="layer", **options)


def on_x(layer, theta):
    return layer.FProp(theta, tf.constant(X))


def on_padded_x(layer, theta):
    return tf.nest.flatten(layer.FProp(theta, tf.constant(X), tf.constant(PADDINGS)))[0]


def over_time(layer, theta):
    return layer.FProp(theta, tf.constant(X), tf.constant(PADDINGS[..., None]))[0]


def one_step(layer, theta):
    inputs = py_utils.NestedMap(act=[tf.constant(X[0])], padding=tf.zeros([2, 1]), ids=IDS[0])
    state0 = layer.zero_state(theta, 2)
    state0.m += X[1]
    return layer.FProp(theta, state0, inputs)[0].m


def stepped(cls, **options):
    return lambda h: cell(cls, h, **options), one_step


def in_lstm_frnn(cls, **options):
    return lambda h: layer_of(lstm_frnn_layer.LstmFRNN, cell=cell(cls, h, **options)), over_time


def augmented(hparams):
    p = cell(rnn_cell.EmbeddingAugmentedLayerNormalizedLSTMCellSimple, hparams)
    p.emb.Set(emb=embedding(hparams), embedding_dim=8, num_prev_tokens=1)
    return p


def by_halves(layer, theta):
    """As the docstring of `FPropWithProjectedInput` has it."""
    if "wm" in theta:
        theta.wm_i, theta.wm_h = theta.wm[:8], theta.wm[8:]
    projected = layer.ProjectInputSequence(theta, py_utils.NestedMap(act=[tf.constant(X)]))
    state = layer.zero_state(theta, 2)
    for step in tf.unstack(projected[:2]):
        inputs = py_utils.NestedMap(proj_inputs=step, padding=tf.zeros([2, 1]))
        state, _ = layer.FPropWithProjectedInput(theta, state, inputs)
    return state.m


def softmax(cls):
    return lambda h: layer_of(cls, input_dim=8, num_classes=16, pruning_hparams_dict=h)


def on_labels(layer, theta):
    return layer.FProp(theta, tf.constant(X[0]), tf.ones([2, 1]), IDS[0, :, None]).per_example_xent


def on_probabilities(layer, theta):
    labels = tf.one_hot(IDS[0], 16)
    return layer.FProp(theta, tf.constant(X[0]), tf.ones([2, 1]), None, labels).per_example_xent


def feed_forward(hparams):
    p = layer_of(layers_with_attention.TransformerFeedForwardLayer, input_dim=8, hidden_dim=16)
    p.fflayer_tpl.projection.pruning_hparams_dict = hparams
    return p


def repeated_transformer(hparams):
    body = batch_major_attention.TransformerLayer.CommonParams(8, 2, fflayer_hidden_dim=16)
    # The gradient of the key's bias would be rounding noise alone.
    body.tr_self_atten_tpl.atten_tpl.use_bias = False
    body.tr_fflayer_tpl.fflayer_tpl.projection.pruning_hparams_dict = hparams
    return layer_of(batch_major_attention.RepeatedTransformerLayer, body=body, repeat=2)


def convolution_module(hparams):
    p = conformer_layer.LConvLayer.CommonParams(input_dim=8, kernel_size=3).Set(name="layer")
    p.conv_norm_layer_tpl = layers.LayerNorm.Params()
    p.linear_start_tpl.pruning_hparams_dict = p.linear_end_tpl.pruning_hparams_dict = hparams
    return p


def attending_frnn(hparams):
    atten = attention.AdditiveAttention.Params().Set(source_dim=8, query_dim=8, hidden_dim=4)
    inner = cell(rnn_cell.LSTMCellSimple, hparams).Set(num_input_nodes=16)
    return layer_of(rnn_layers.FRNNWithAttention, cell=inner, attention=atten)


def attend(layer, theta):
    x, paddings = tf.constant(X), tf.constant(PADDINGS)
    return layer.FProp(theta, x, paddings, x, paddings[..., None])[1]


def reversible(hparams):
    block = layer_of(reversible_layers.RevNetLayer, f_params=fc(hparams), g_params=fc(hparams, "g"))
    return layer_of(reversible_layers.StackedRevNetLayer, sub_layer_params=[block])


def on_two_halves(layer, theta):
    halves = py_utils.NestedMap(split1=tf.constant(X[0]), split2=tf.constant(X[1]))
    return tf.stack(layer.FProp(theta, halves).Flatten())


def pipeline(hparams):
    cells = [
        gpipe.FeatureExtractionLayer.Params().Set(name=f"cell_{i}", sub=[fc(hparams, f"fc_{i}")])
        for i in range(2)
    ]
    return layer_of(gpipe.PipeliningLayer, cell_tpl=cells, num_micro_batches=2)


def repeated(cls, **options):
    return lambda h: layer_of(cls, body=fc(h), repeat=2, **options)


def experts(hparams):
    return layer_of(builder_layers.SoftCondLayer, body=fc(hparams), num_experts=3, cond_dim=8)


def stages(hparams):
    cls = gshard_layers.LayerwiseShardablePipelinedLayer
    return layer_of(cls, single_stage_body=fc(hparams), num_stages=2)


EXT = lstm_frnn_layer.LSTMCellSimpleExt
ROUTES = {
    # The subclasses of the four layers.
    "FCLayer": (fc, on_x),
    "layer-normalized cell": stepped(rnn_cell.LayerNormalizedLSTMCellSimple),
    "weight-normalized cell": stepped(rnn_cell.WeightNormalizedLSTMCellSimple, num_hidden_nodes=12),
    "normalized cell": stepped(rnn_cell.NormalizedLSTMCellSimple, enable_lstm_bias=False),
    "augmented cell": (augmented, one_step),
    "LstmFRNN": in_lstm_frnn(EXT),
    "LstmFRNN, normalized and projected": in_lstm_frnn(
        lstm_frnn_layer.LayerNormalizedLSTMCellSimpleExt, num_hidden_nodes=12
    ),
    "cell by halves": (lambda h: cell(EXT, h), by_halves),
    "sigmoid": (softmax(layers.SimpleFullSigmoidCrossEntropy), on_probabilities),
    "focal": (softmax(layers.FocalFullSoftmax), on_labels),
    "scones": (softmax(layers.Scones), on_labels),
    "GPipe softmax": (
        softmax(layers_with_gpipe.GPipeTransformerSoftmaxLayer),
        lambda layer, theta: layer.FProp(theta, X, *[None] * 7),
    ),
    "GPipe batch-major softmax": (
        softmax(layers_with_gpipe.GPipeBatchMajorTransformerSoftmaxLayer),
        lambda layer, theta: layer.FProp(theta, X, *[None] * 6),
    ),
    # Layers that hold them.
    "tied softmax": (
        lambda h: layer_of(layers.SharedSoftmaxLayer, softmax=softmax(layers.SimpleFullSoftmax)(h)),
        lambda layer, theta: layer.Logits(theta, layer.EmbLookup(theta, IDS[0])),
    ),
    "feed-forward": (feed_forward, on_padded_x),
    "conformer convolution": (convolution_module, on_padded_x),
    "attending FRNN": (attending_frnn, attend),
    # Layers that stack, slice or repack their children's theta.
    "repeat": (repeated(builder_layers.RepeatLayer), on_x),
    "repeat, unrolled": (repeated(builder_layers.RepeatLayer, unroll="always"), on_x),
    "repeat, own variables": (repeated(builder_layers.RepeatLayer, per_layer_vars=True), on_x),
    "parallel repeat": (
        repeated(builder_layers.ParallelRepeatLayer),
        lambda layer, theta: layer.FProp(theta, tf.constant(X[:2])),
    ),
    "repeated transformer": (repeated_transformer, on_padded_x),
    "rematerialization": (
        lambda h: layer_of(builder_layers.RematerializationLayer, body=fc(h)),
        on_x,
    ),
    "reversible": (reversible, on_two_halves),
    "pipeline": (pipeline, on_x),
}
# Lingvo runs these in a graph only: two call tf.gradients, and a pipeline's stages run together.
NEVER_EAGER = ("rematerialization", "reversible", "pipeline")
# These take long to trace, so each structure gets one of the modes.
LARGE = ("attending FRNN", "repeated transformer", "LstmFRNN, normalized and projected")
STRUCTURES = {"pruned": PRUNED, "factored": INPUT_OUTPUT}
CASES = [
    (route, structure, mode)
    for route, structure, mode in itertools.product(ROUTES, STRUCTURES, ["eager", "graph"])
    if not (route in NEVER_EAGER and mode == "eager")
    if not (route in LARGE and (structure == "pruned") == (mode == "eager"))
]


@pytest.mark.parametrize("route, structure, mode", CASES)
def test_a_route_agrees_with_the_dense_twin(route, structure, mode):
    assert_agrees_with_its_twin(*ROUTES[route], STRUCTURES[structure], mode)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_experts_of_one_variable_are_mixed_as_their_matrices_are(mode):
    assert_agrees_with_its_twin(experts, on_x, BLOCKS, mode)


def test_the_stages_of_a_shardable_pipeline_agree_with_their_twins():
    assert_agrees_with_its_twin(stages, on_x, INPUT_OUTPUT, "graph")


def test_lstm_frnn_multiplies_by_the_compressed_matrix(library):
    layer = instantiate(ROUTES["LstmFRNN"][0](PRUNED))
    ops = op_types(tf.autograph.experimental.do_not_convert(lambda: over_time(layer, layer.theta)))
    assert "CompressprojProduct" in ops and not {"MatMul", "Einsum"} & set(ops)


def classes_that_take_pruning_params():
    """By the source, since some of Lingvo's modules import only with further packages."""
    classes, found = {}, set()
    for file in Path(lingvo.__path__[0]).rglob("*.py"):
        for source in re.split(r"^class ", file.read_text("utf-8"), flags=re.M)[1:]:
            name, bases = re.match(r"(\w+)([^:]*)", source).groups()
            classes.setdefault(name, set()).update(re.findall(r"\w+", bases))
            if re.search(r"\bp\.Define\(\s*'\w*pruning", source):  # A task's are in `tp`.
                found.add(name)
    while more := {name for name, bases in classes.items() if bases & found} - found:
        found |= more
    return found


def test_every_layer_with_pruning_params_is_covered_or_refused():
    covered = {
        p.cls
        for make, _ in ROUTES.values()
        for p in base_layer.RecursiveFindLayerParams(make(PRUNED))
        if "pruning_hparams_dict" in p and p.pruning_hparams_dict
    }
    refused = {params.cls for params, message in REFUSED if "cannot be compressed; " in message}
    assert classes_that_take_pruning_params() == {cls.__name__ for cls in covered | refused}


def fflayer_on_a_mesh():
    cls = layers_with_attention.ReshapedTransformerFeedForwardLayer
    p = layer_of(cls, input_dim=8, hidden_dim=16, device_mesh=np.arange(2).reshape(1, 2))
    p.fflayer_tpl.weight_split_dims_mapping_list = [[0, 1], [1, 0]]
    p.fflayer_tpl.projection.pruning_hparams_dict = PRUNED
    return p


REFUSED = [
    (fflayer_on_a_mesh(), "fflayer_0 cannot be compressed with device_mesh; turn that off"),
    (experts(PRUNED), "layer.fc cannot be compressed .* layer averages .* leave it dense"),
    (experts(INPUT_OUTPUT), "layer.fc cannot be compressed .* layer averages"),
    (stages(PRUNED), "layer.fc cannot be compressed .* trainable variables only; use"),
    (cell(rnn_cell.LayerNormalizedLSTMCell, PRUNED), "cell cannot be compressed; remove"),
    (
        cell(rnn_cell.LayerNormalizedLSTMCell, None, apply_pruning=True),
        "cell cannot be compressed; remove",
    ),
    (
        layer_of(
            rnn_cell.SRUCell,
            num_input_nodes=4,
            num_output_nodes=4,
            num_hidden_nodes=6,
            apply_pruning_to_projection=True,
        ),
        "layer cannot be compressed; remove",
    ),
    (
        cell(rnn_cell.LSTMCellSimple, PRUNED, apply_pruning_to_projection=True),
        "cell has apply_pruning_to_projection=True but no projection",
    ),
]


@pytest.mark.parametrize("params, message", REFUSED)
def test_a_route_that_would_lose_the_compression_is_refused_by_name(params, message):
    with pytest.raises(ValueError, match=message):
        instantiate(params)
