"""Lingvo's Transformer and Conformer layers give the same results in Keras and in the runtime."""

import compressproj_runtime as rt
import keras
import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import batch_major_attention as attention
from lingvo.core import bn_layers, conformer_layer, layers, layers_with_attention, py_utils
from lingvo.core import conv_layers_with_time_padding as convolutions

import compressproj as cp
from compressproj import lingvo as cpl
from tests.helpers import assert_close, normal
from tests.lingvo.test_loop import evaluating
from tests.lingvo.twins import INPUT_OUTPUT, graph_mode, instantiate

WIDTH, STEPS = 16, 12
# The rows end early, begin late and pause.
PADDINGS = np.zeros((3, STEPS), np.float32)
PADDINGS[0, 8:] = PADDINGS[1, :2] = PADDINGS[2, 5:7] = 1

GLOBAL, LOCAL = attention.MultiHeadedAttention, attention.LocalSelfAttention
GLOBAL_XL, LOCAL_XL = attention.MultiHeadedAttentionXL, attention.LocalSelfAttentionXL
ROPE = layers.RotaryPositionalEmbeddingLayer.Params().Set(min_timescale=2, max_timescale=50)
WINDOW = {"left_context": 4, "right_context": 2}
CAUSAL = {"is_causal": True, "atten_left_context": 4, "atten_right_context": 0}


def changed(p, **options):
    """A double underscore in an option's name stands for a dot."""
    return p.Set(**{name.replace("__", "."): value for name, value in options.items()})


def heads(kind=GLOBAL, **options):
    sizes = {"name": "heads", "input_dim": WIDTH, "hidden_dim": WIDTH, "num_heads": 4}
    return changed(kind.Params().Set(**sizes), **options)


def module(**options):
    p = attention.TransformerAttentionLayer.Params()
    return changed(p.Set(name="module", input_dim=WIDTH, num_heads=2), **options)


def feed_forward(**options):
    p = layers_with_attention.TransformerFeedForwardLayer.Params()
    return changed(p.Set(name="ff", input_dim=WIDTH, hidden_dim=32), **options)


def stack(**options):
    p = attention.StackedTransformerLayers.Params().Set(name="stack", num_layers=2, mdl_dim=WIDTH)
    return changed(p.Set(hidden_dim=32, num_atten_heads=2, dropout_prob=0.1), **options)


def conformer(common=None, **options):
    sizes = {"input_dim": WIDTH, "atten_num_heads": 2, "kernel_size": 4, "fflayer_hidden_dim": 32}
    p = conformer_layer.ConformerLayer.CommonParams(**sizes | (common or {}))
    return changed(p.Set(name="block"), **options)


def groups(**options):
    return {"conv_norm_layer_tpl": bn_layers.GroupNormLayer.Params().Set(num_groups=4, **options)}


def learned(**options):
    return heads(
        attention.MultiHeadedAttentionRPE, rel_pos_radius=3, skip_value_emb=True, **options
    )


def norm(**options):
    return layers.LayerNorm.Params().Set(name="norm", input_dim=WIDTH, **options)


# These stream.
STREAMING = {
    "causal Conformer": conformer(CAUSAL | groups()),
    "causal Conformer, layer norm": conformer(
        CAUSAL | {"conv_norm_layer_tpl": layers.LayerNorm.Params(), "use_relative_atten": False},
        layer_order="conv_before_mhsa",
        trans_atten_tpl__atten_tpl__rope_tpl=ROPE,
        lconv_tpl__depthwise_conv_tpl__dilation_rate=(2, 1),
    ),
    "causal Conformer, windowed groups": conformer(CAUSAL | groups(window_size=3)),
    "masked stack": stack(mask_self_atten=True, final_layer_norm=True),
    "masked XL": module(is_masked=True, atten_tpl=heads(GLOBAL_XL, rel_pos_emb_dim=6)),
}
LAYERS = STREAMING | {
    "stack": stack(add_unnormalized_input=False, stochastic_depth_droppath_prob=0.2),
    "Conformer": conformer(),
    "Conformer, local": conformer({"atten_local_context": 2, "atten_logit_cap": 0.5} | groups()),
    "Conformer, attention alone": conformer(
        {"layer_order": "mhsa", "kernel_size": None, "use_relative_atten": False},
        fflayer_weight_sharing=True,
        remat=True,
    ),
    "Conformer, convolution alone": conformer(
        {"layer_order": "conv", "fflayer_activation": "GELU_GLU"},
        fflayer_start_tpl=None,
        lconv_tpl__split_act_gated_linear_start=True,
        lconv_tpl__glu_activation="TANH",
        lconv_tpl__depthwise_conv_tpl__bias=True,
        lconv_tpl__depthwise_conv_tpl__weight_norm=True,
    ),
    "full convolution": conformer_layer.LConvLayer.CommonParams(WIDTH, 3).Set(
        name="conv", depthwise_conv_tpl=convolutions.CausalConv2DLayerWithPadding.Params()
    ),
    "capped": heads(atten_logit_cap=0.5, enable_per_dim_scale=False, dim_per_head=6, output_dim=5),
    "bare": heads(enable_query_scale=False, enable_value_proj=False, enable_ctx_post_proj=False),
    "one projection": heads(enable_qkv_proj_in_onestep=True, use_bias=False),
    "two projections": heads(enable_qk_proj_in_onestep=True, enable_scaling_code_motion=True),
    "one key head": heads(use_mqa=True, num_kv_heads=1),
    "grouped heads": heads(use_mqa=True, num_heads=6, num_kv_heads=2, dim_per_head=4),
    "rotary": heads(rope_tpl=ROPE, enable_per_dim_scale=False),
    "local": heads(LOCAL, block_size=5, **WINDOW),
    "local XL without term b": heads(LOCAL_XL, rel_pos_emb_dim=6, skip_term_b=True, **WINDOW),
    "XL, one head": heads(GLOBAL_XL, rel_pos_emb_dim=6, num_heads=1, use_bias=False),
    "XL without term b": heads(GLOBAL_XL, rel_pos_emb_dim=6, skip_term_b=True),
    "learned distances": learned(),
    "projected distances": learned(rel_pos_emb_dim=6),
    "norm after attention": module(pre_layer_norm=False),
    "norms around attention": module(primer_hybrid_norm=True, add_skip_connection=False),
    "mixed heads": module(num_heads=[1, 1], atten_tpl=[heads(), heads(rope_tpl=ROPE)]),
    "resizing": feed_forward(output_dim=8, pre_layer_norm=False, residual_weight=0.3),
    "dropped path": feed_forward(
        primer_hybrid_norm=True, residual_weight=0.3, residual_droppath_prob=0.1
    ),
    "net": layers.FeedForwardNet.Params().Set(
        name="net", input_dim=WIDTH, hidden_layer_dims=[8, 4], batch_norm=[True, False]
    ),
    "norm without a mean": norm(center=False, direct_scale=True, epsilon=0.1),
    "norm without a bias": norm(bias=False),
    "sinusoids": layers.PositionalEmbeddingLayer.Params().Set(
        name="waves",
        embedding_dim=WIDTH,
        min_timescale=2,
        trainable_scaling=True,
        frequency_scaling=True,
    ),
    "learned positions": layers.LearnablePositionalEmbeddingLayer.Params().Set(
        name="table", embedding_dim=WIDTH, max_pos=STEPS
    ),
}


def trained(params, rng):
    layer = instantiate(params)
    for variable in {v.ref(): v for v in layer.vars.Flatten()}.values():
        if variable.trainable or "moving" in variable.name:
            variable.assign_add(np.clip(normal(rng, *variable.shape) / 4, -0.5, 0.5))
    return layer


def in_lingvo(layer, x, paddings):
    x, paddings, kind = tf.constant(x), tf.constant(paddings), type(layer)
    with evaluating():
        if kind is conformer_layer.ConformerLayer:
            return layer.FPropDefaultTheta(
                py_utils.NestedMap(features=x, paddings=paddings)
            ).features
        if "embedding_dim" in layer.params:
            return x + layer.FPropDefaultTheta(STEPS)
        arguments = {
            attention.TransformerAttentionLayer: (x, None, paddings),
            layers.FeedForwardNet: (x, paddings[..., None]),
            layers.LayerNorm: (x,),
        }.get(kind, (x, x, x, paddings) if issubclass(kind, GLOBAL) else (x, paddings))
        return tf.nest.flatten(layer.FPropDefaultTheta(*arguments))[0]


def assert_converts(layer, padded, rng, folder, streams=False):
    """In Keras, after saving and loading, in the runtime, and perhaps in a stream."""
    x, paddings = normal(rng, 3, STEPS, WIDTH), PADDINGS * padded
    inputs = [x, paddings] if padded else x
    model = cpl.to_keras(layer, paddings=padded)
    model.save(folder / "model.keras")
    cp.export(model, folder / "model.cprt", **{"max_steps": STEPS} if streams else {})
    shipped = rt.load(folder / "model.cprt")
    given = [
        model(inputs),
        keras.saving.load_model(folder / "model.keras")(inputs),
        shipped(inputs),
    ]
    if streams:
        stream, cuts = shipped.stream(batch=3), [np.s_[:, :1], np.s_[:, 1:7], np.s_[:, 7:]]
        chunks = [stream([x[cut], paddings[cut]] if padded else x[cut]) for cut in cuts]
        given.append(np.concatenate(chunks, 1))
    expected = np.asarray(in_lingvo(layer, x, paddings))[paddings == 0]
    assert_close([np.asarray(y)[paddings == 0] for y in given], [expected] * len(given), 1e-4)
    return model


@pytest.mark.medium
def test_a_causal_conformer_with_paddings(rng, tmp_path):
    assert_converts(trained(LAYERS["causal Conformer"], rng), True, rng, tmp_path, streams=True)


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_and_option(name, padded, rng, tmp_path):
    assert_converts(trained(LAYERS[name], rng), padded, rng, tmp_path, name in STREAMING)


@pytest.mark.slow
@pytest.mark.parametrize("common", [CAUSAL, {}], ids=["local", "global"])
@pytest.mark.parametrize(
    "method, kind",
    [
        (cp.BlockDiagonal(4), cp.BlockDiagonal),
        (cp.BlockSparse(0.5, (2, 4)), cp.BlockSparse),
        (INPUT_OUTPUT, cp.InputOutput),
        (cp.LowRank(3), cp.LowRank),
    ],
)
def test_every_matrix_keeps_its_structure(method, kind, common, rng, tmp_path):
    with pytest.warns(UserWarning, match="depthwise_conv"):
        layer = trained(cpl.compress(conformer(common), method), rng)
    model = assert_converts(layer, False, rng, tmp_path, streams=bool(common))
    projections = [each for each in model.layers if isinstance(each, cp.ProjectionLayer)]
    kinds = [type(p.matrices["kernel"].structure) for p in projections if "pos_proj" not in p.name]
    assert kinds == [kind] * 10


def test_the_scale_of_the_queries_is_folded_into_their_weights(rng):
    model = cpl.to_keras(trained(LAYERS["local XL without term b"], rng), check=False)
    assert {type(each).__name__ for each in model.layers[1:]} == {
        "ProjectionLayer",
        "Reshape",
        "Attend",
    }


class Windowless(LOCAL):
    """It computes what its base class does until the window is full."""

    AttenProbs, _AttenLogits = GLOBAL.AttenProbs, GLOBAL._AttenLogits
    _AttenContext = GLOBAL._AttenContext

    def FProp(self, theta, query, key, value, paddings):
        later = attention.CausalPadding(query.shape[1])[None]
        return super().FProp(theta, query, key, value, paddings, per_step_padding=later)


class Unpadded(GLOBAL):
    def FProp(self, theta, query, key, value, paddings):
        return super().FProp(theta, query, key, value, tf.zeros_like(paddings))


def test_the_check_sees_windows_and_paddings(rng):
    unpadded = trained(heads(Unpadded), rng)
    cpl.to_keras(unpadded)
    for layer, paddings in (
        (unpadded, True),
        (trained(heads(Windowless, left_context=40), rng), False),
    ):
        with pytest.raises(ValueError, match="heads and its Keras counterpart differ"):
            cpl.to_keras(layer, paddings=paddings)


@pytest.mark.parametrize(
    "params, message",
    [
        (heads(atten_extra_logit=0.0), "heads cannot be converted with atten_extra_logit"),
        (heads(enable_shaped_attention=True), "with enable_shaped_attention"),
        (learned().Set(skip_value_emb=False), "use a model with skip_value_emb=True"),
        (stack(num_layers=1, has_aux_atten=True), "stack.layer_0 .* with has_aux_atten"),
        (stack(num_layers=1, packed_input=True), "with packed_input"),
        (heads(attention.ChunkwiseSelfAttention, chunk_size=4), "is a ChunkwiseSelfAttention"),
        (stack(num_layers=1, funnel_pool_strides=[2]), "is a FunnelTransformerAttentionLayer"),
        (ROPE.Copy().Set(name="rope", embedding_dim=4), "make it the rope_tpl"),
    ],
)
def test_what_would_change_the_result_is_refused_without_the_check(params, message):
    with pytest.raises(ValueError, match=message):
        cpl.to_keras(instantiate(params), check=False)


@pytest.mark.slow
def test_a_report_times_a_list_of_layers(rng):
    table = layers.SimpleEmbeddingLayer.Params().Set(name="emb", vocab_size=9, embedding_dim=WIDTH)
    listed = [trained(p, rng) for p in (table, LAYERS["learned positions"], feed_forward())]
    report = cp.report(listed, sample=np.ones((1, 4), "int32"), training=False, shipped=False)
    (arm,) = report.to_dict()["arms"]
    assert arm["parameters"] == sum(
        v.shape.num_elements() for e in listed for v in e.vars.Flatten()
    )
    assert arm["inference_ms"] > 0


def test_a_layer_in_bfloat16_is_not_checked():
    with pytest.raises(ValueError, match="norm computes in bfloat16.*check=False"):
        cpl.to_keras(instantiate(norm(fprop_dtype=tf.bfloat16)))


@pytest.mark.slow
def test_a_report_times_lingvo_layers_in_graph_mode(rng):
    sample = py_utils.NestedMap(features=normal(rng, 3, STEPS, WIDTH), paddings=PADDINGS)
    with graph_mode() as session:
        dense, small = (
            instantiate(module()),
            instantiate(cpl.compress(module(), cp.BlockDiagonal(4))),
        )
        session.run(tf.compat.v1.global_variables_initializer())
        report = cp.report(small, dense, sample, training=False, shipped=False)
    baseline, arm = report.to_dict()["arms"]
    assert (baseline["multiply_adds"], arm["multiply_adds"]) == (4 * WIDTH**2, WIDTH**2)
    assert baseline["inference_ms"] > 0 and arm["inference_ms"] > 0
    assert "[[3, 12, 16], [3, 12]]" in report.to_dict()["summary"]
