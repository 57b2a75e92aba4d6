"""Compressed attention against stock attention that holds the same matrices."""

import re

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import batch_major_attention as attention
from lingvo.core import py_utils, self_attention_layer

import compressproj as cp
from compressproj import lingvo as cpl
from compressproj.lingvo.values import Values
from tests.helpers import assert_close, each_kind, normal, op_types
from tests.lingvo.test_reports import KEYS, arms, save
from tests.lingvo.twins import (
    INPUT_OUTPUT,
    PRUNED,
    as_dense,
    assert_agrees_with_its_twin,
    instantiate,
    option,
)

BLOCKS = option(10, block_compression_factor=4)
X = normal(np.random.default_rng(0), 2, 4, 16)
PADDINGS = np.float32([[0, 0, 0, 0], [0, 0, 0, 1]])
LOCAL = {"left_context": 3}
RELATIVE = {"rel_pos_emb_dim": 8}


def maker(cls=attention.MultiHeadedAttention, **options):
    def make(hparams):
        p = cls.Params().Set(name="atten", input_dim=16, hidden_dim=16, num_heads=2)
        p.proj_tpl.pruning_hparams_dict = hparams
        return p.Set(**options)

    return make


def whole(layer, theta):
    x = tf.constant(X)
    return layer.FProp(theta, x, x, x, tf.constant(PADDINGS))[0]


def extended(layer, theta):
    state, outputs = layer.InitStates(theta, 2, 4), []
    for t in range(2):
        later = tf.constant(np.float32(np.tile(np.arange(4) > t, (2, 1, 1))))
        x = tf.constant(X[:, t : t + 1])
        y, state = layer.ExtendStep(theta, x, state, tf.zeros([2, 4]), None, later, t)
        outputs.append(y)
    return tf.concat(outputs, 1)


def streamed(layer, theta):
    state, outputs = layer.zero_state(2), []
    for x in map(tf.constant, np.split(X, 2, 1)):
        y, _, state = layer.StreamStep(theta, x, tf.zeros([2, 2]), x, tf.zeros([2, 2]), state)
        outputs.append(y)
    return tf.concat(outputs, 1)


def local(**options):
    return maker(attention.LocalSelfAttention, **LOCAL, **options)


ROUTES = {
    "wider heads": (maker(hidden_dim=32, output_dim=8), whole),
    "no bias": (maker(use_bias=False), whole),
    "qkv": (maker(enable_qkv_proj_in_onestep=True), whole),
    "qk": (maker(enable_qk_proj_in_onestep=True), whole),
    "multi-query": (maker(use_mqa=True, num_kv_heads=1), whole),
    "one head": (maker(attention.SingleHeadedAttention, num_heads=1), whole),
    "XL": (maker(attention.MultiHeadedAttentionXL, **RELATIVE), whole),
    "RPE": (maker(attention.MultiHeadedAttentionRPE, rel_pos_radius=2, **RELATIVE), whole),
    "local": (local(), whole),
    "local XL": (maker(attention.LocalSelfAttentionXL, **LOCAL, **RELATIVE), whole),
    "chunks": (maker(attention.ChunkwiseSelfAttentionXL, chunk_size=2, **RELATIVE), whole),
    "heads first": (
        maker(
            self_attention_layer.BlockSparseAttention,
            src_block_size=2,
            tgt_block_size=2,
            **{"proj_tpl.input_proj_bias_rank_3": True},
        ),
        whole,
    ),
    "streamed": (local(), streamed),
    "XL streamed": (maker(attention.LocalSelfAttentionXL, **LOCAL, **RELATIVE), streamed),
    "static stream": (local(inference_step_max_length=2), streamed),
    "ring": (local(inference_step_max_length=2, use_3d_recurrent_state=True), streamed),
    "small state": (local(inference_step_max_length=2, minimize_state_size=True), streamed),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_agrees_with_stock_attention(route):
    assert_agrees_with_its_twin(*ROUTES[route], BLOCKS, "eager")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize("hparams", [INPUT_OUTPUT, PRUNED], ids=["9", "pruned"])
@pytest.mark.parametrize("route", ["wider heads", "ring"])
def test_each_method_agrees_in_both_modes(route, hparams, mode):
    assert_agrees_with_its_twin(*ROUTES[route], hparams, mode)


@pytest.mark.parametrize("hparams", [BLOCKS, INPUT_OUTPUT, PRUNED], ids=["10", "9", "pruned"])
@pytest.mark.parametrize("make", [maker(), ROUTES["XL"][0]], ids=["plain", "XL"])
def test_decoding_step_by_step_agrees(make, hparams):
    layer, twin = instantiate(make(hparams)), instantiate(make(None))
    assert_close(extended(layer, layer.theta), extended(twin, as_dense(layer, layer.theta)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize(
    "left, right, block, stride", [(4, 0, 3, 1), (2, 2, 3, 1), (1, 1, 1, 1), (3, 0, 6, 2)]
)
def test_any_window_agrees_whether_or_not_the_sizes_are_known(left, right, block, stride, mode):
    def run(layer, theta):
        x, paddings = tf.constant(X), tf.constant(PADDINGS)
        if mode == "graph":
            x = tf.compat.v1.placeholder_with_default(x, [None, None, 16])
            paddings = tf.compat.v1.placeholder_with_default(paddings, [None, None])
        return layer.FProp(theta, x[:, ::stride], x, x, paddings)[0]

    window = {"left_context": left, "right_context": right, "block_size": block}
    make = maker(attention.LocalSelfAttentionXL, **window, **RELATIVE)
    if stride > 1:
        make = maker(attention.LocalSelfAttention, query_stride=stride, **window)
    assert_agrees_with_its_twin(make, run, BLOCKS, mode)


@pytest.mark.slow
@each_kind
def test_any_structure_agrees(structure):
    make = maker(enable_qkv_proj_in_onestep=True)
    if structure == cp.Dense():
        assert instantiate(make({"structure": structure})).post.vars.w.shape == (16, 2, 8)
    else:
        assert_agrees_with_its_twin(make, whole, {"structure": structure}, "eager")


@pytest.mark.medium
def test_the_einsum_path_gives_what_the_native_one_does(library, monkeypatch):
    layer = instantiate(maker()(PRUNED))
    run = tf.autograph.experimental.do_not_convert(lambda: whole(layer, layer.theta))
    assert "CompressprojProduct" in op_types(run)
    expected = whole(layer, layer.theta)
    monkeypatch.setattr(py_utils, "use_tpu", lambda: True)
    assert "CompressprojProduct" not in op_types(run)
    assert_close(whole(layer, layer.theta), expected)


@pytest.mark.slow
def test_a_repeated_transformer_layer_has_a_matrix_for_each_repeat():
    def make(hparams):
        body = attention.TransformerLayer.CommonParams(16, 2, fflayer_hidden_dim=16)
        body.tr_self_atten_tpl.atten_tpl.proj_tpl.pruning_hparams_dict = hparams
        return attention.RepeatedTransformerLayer.Params().Set(name="all", body=body, repeat=2)

    def run(layer, theta):
        return layer.FProp(theta, tf.constant(X), tf.constant(PADDINGS))[0]

    assert_agrees_with_its_twin(make, run, PRUNED, "graph")


def test_the_first_weights_have_the_scale_of_the_stock_ones():
    make = maker(input_dim=64, hidden_dim=64, num_heads=8)
    dense, pruned = (instantiate(make(h)) for h in (None, {"structure": "Pruned(0.5)"}))
    for name in ("query", "post"):
        expected = np.std(dense.vars[name].w)
        assert np.std(pruned.vars[name].w) == pytest.approx(expected, rel=0.05)


@pytest.mark.medium
def test_a_warm_start_finds_the_blocks_of_a_dense_checkpoint(tmp_path):
    make = maker(hidden_dim=32)
    source, dense = instantiate(make(BLOCKS)), instantiate(make(None))
    for name, weight in as_dense(source, source.theta).FlattenItems():
        dense.vars.GetItem(name).assign(weight)
    checkpoint, layer = save(dense, tmp_path / "dense"), make(BLOCKS).Instantiate()
    assert list(cpl.warm_start(layer, checkpoint).values()) == pytest.approx([0] * 4, abs=1e-6)
    assert_close(whole(layer, layer.theta), whole(dense, dense.theta))
    for each in (layer, dense):
        matrix = Values().matrix(each.post, "w")
        expected = np.einsum("dnh->nhd", dense.post.vars.w).reshape(32, 16)
        assert_close(matrix.structure.to_dense(matrix.theta, matrix.shape), expected)


@pytest.mark.medium
def test_a_layer_and_its_checkpoint_have_the_same_report(tmp_path):
    live, stored = arms(instantiate(maker()(BLOCKS)), tmp_path)
    assert [live[key] for key in KEYS] == [stored[key] for key in KEYS]
    assert live["parameters"] == 4 * (16 * 16 // 4 + 16) + 8


@pytest.mark.medium
def test_a_report_gives_the_error_against_dense_attention(tmp_path):
    make = maker(hidden_dim=32)
    dense = instantiate(make(None))
    before, layer = save(dense, tmp_path / "dense"), make(BLOCKS).Instantiate()
    errors = cpl.warm_start(layer, before)
    for pair in [(layer, dense), (save(layer, tmp_path / "blocks"), before)]:
        rows = cp.report(*pair).to_dict()["arms"][1]["layers"]
        found = {re.split("[./]", row["name"])[-1]: row["error"] for row in rows if row["matrices"]}
        assert found["post"] == pytest.approx(errors["atten.post.w"], rel=1e-4)
        assert found["query"] == pytest.approx(errors["atten.query.w"], rel=1e-4)


def test_a_device_mesh_is_refused_by_name():
    p = attention.ReshapedMultiHeadedProjectionLayer.Params().Set(
        name="query", device_mesh=np.zeros((1, 1)), pruning_hparams_dict=BLOCKS
    )
    with pytest.raises(ValueError, match="query cannot be compressed with device_mesh"):
        p.Instantiate()
