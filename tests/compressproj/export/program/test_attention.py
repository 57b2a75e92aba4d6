"""Attention and positions in an export give Keras' outputs, whole and in a stream."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
from compressproj.export import stored_matrices
from compressproj.export.lowering import attention
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.program.attention import Band
from tests.compressproj.export.program import models, transformers
from tests.compressproj.export.program.transformers import STEPS, WIDTH, heads, own
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")


def built(function, steps=None):
    return models.shaken(transformers.build(function, steps))


def in_chunks(loaded, x):
    stream = loaded.stream(len(x))
    cuts = itertools.pairwise([0, 1, 2, 7, x.shape[1]])
    return np.concatenate([stream(x[:, a:b]) for a, b in cuts], 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", transformers.CAUSAL)
def test_a_causal_model_streams(name, exported, rng):
    model, x = built(transformers.CAUSAL[name]), models.padded(rng, STEPS, WIDTH)
    loaded = exported(model, streaming=True, max_steps=STEPS, check=True)
    assert_close(loaded(x), model(x), 1e-4)
    assert_close(in_chunks(loaded, x), model(x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", transformers.PADDED)
def test_a_padded_stream_is_right_at_the_real_steps(name, exported, rng):
    model, x = built(transformers.PADDED[name]), models.padded(rng, STEPS, WIDTH)
    loaded, real = exported(model, streaming=True, max_steps=STEPS, check=True), x.any(-1)
    assert_close(in_chunks(loaded, x)[real], np.asarray(model(x))[real], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, STEPS])
@pytest.mark.parametrize("name", transformers.WHOLE)
def test_a_model_that_cannot_stream_is_right_at_every_step(name, steps, exported, rng):
    model, x = built(transformers.WHOLE[name], steps), models.padded(rng, STEPS, WIDTH)
    assert_close(exported(model, check=True)(x), model(x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", transformers.FIXED)
def test_a_causal_model_streams_although_it_names_its_length(name, exported, rng):
    model, x = built(transformers.FIXED[name], STEPS), normal(rng, 2, STEPS, WIDTH)
    loaded = exported(model, streaming=True, max_steps=STEPS, check=True)
    assert_close(in_chunks(loaded, x), model(x), 1e-4)


def test_a_window_streams_for_ever_from_one_product(exported, rng):
    model, x = built(lambda x: transformers.causal(x, sliding_window=3)), normal(rng, 2, 50, WIDTH)
    loaded = exported(model)
    assert [each.kind for each in loaded.operations] == ["product", "attention", "product"]
    assert_close(in_chunks(loaded, x), model(x))


def test_a_stream_without_a_window_needs_max_steps_and_ends_there(exported, rng):
    model, x = built(lambda x: transformers.causal(x, name="all")), normal(rng, 1, 9, WIDTH)
    with pytest.raises(ValueError, match="^all cannot stream: .*Give max_steps"):
        exported(model, streaming=True)
    stream = exported(model, max_steps=8).stream()
    assert_close(stream(x[:, :8]), model(x)[:, :8])
    with pytest.raises(ValueError, match="max_steps"):
        stream(x[:, 8:])


@pytest.mark.parametrize(
    "name, max_steps, message",
    [("m.cprt", 0, "at least 1"), ("m.cprt", 2**25, "at most"), ("m.tflite", 8, "needs format")],
)
def test_max_steps_is_checked(name, max_steps, message, tmp_path):
    model = keras.Sequential([keras.Input((None, 2)), layers.ReLU()])
    with pytest.raises(ValueError, match=f"^max_steps.*{message}"):
        cp.export(model, tmp_path / name, max_steps=max_steps)


@pytest.mark.medium
def test_a_stream_is_refused_where_real_steps_read_padded_ones(exported):
    def convolved(x):
        y = transformers.causal(layers.Masking()(x), sliding_window=3, name="early")
        return layers.Conv1D(2, 2, padding="causal", name="late")(y)

    with pytest.raises(ValueError, match="^early cannot stream: .* and late reads that"):
        exported(built(convolved), streaming=True)


@pytest.mark.slow
def test_padded_steps_that_are_set_to_zero_may_be_read(exported, rng):
    def convolved(x):
        y = transformers.causal(layers.Masking()(x), sliding_window=3)
        kept = ops.where(transformers.real(x)[..., None], y, 0.0)
        return layers.Conv1D(2, 2, padding="causal")(kept)

    model, x = built(convolved), models.padded(rng, STEPS, WIDTH)
    assert_close(in_chunks(exported(model, streaming=True, check=True), x), model(x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["runtime", "onnx"])
@pytest.mark.parametrize("steps, dtype", [(None, "bool"), (STEPS, "float32"), (STEPS, "int32")])
def test_padding_may_be_an_input(format, steps, dtype, rt, rng, tmp_path):
    x, mask = keras.Input((steps, WIDTH)), keras.Input((steps,), dtype=dtype)
    y = heads(sliding_window=4)(x, x, attention_mask=mask[:, None, :], use_causal_mask=True)
    model = models.shaken(keras.Model([x, mask], y))
    cp.export(model, tmp_path / "model", format, streaming=True)  # It checks itself.
    if format == "runtime":
        x = models.padded(rng, STEPS, WIDTH)
        inputs, real = [x, x.any(-1).astype(dtype)], x.any(-1)
        found = rt.load(tmp_path / "model").stream(3)(inputs)
        assert_close(found[real], np.asarray(model(inputs))[real], 1e-4)


@pytest.mark.slow
def test_the_check_still_sees_a_fault_at_real_steps(exported, monkeypatch):
    model = built(lambda x: transformers.causal(layers.Masking()(x), sliding_window=3, name="off"))
    monkeypatch.setattr(attention, "Band", lambda before, after: Band(before + 1, after))
    with pytest.raises(ValueError, match="^Cannot export off as runtime: its outputs are off"):
        exported(model, check=True)


@pytest.mark.slow
def test_angles_from_an_outer_product_stay_exact(exported):
    def turned(_, x):
        steps = ops.cast(ops.arange(ops.shape(x)[1]), "float32")
        angles = ops.einsum("i,j->ij", steps, transformers.RATES)[None]
        return x[..., :4] * ops.cos(angles) - x[..., 4:] * ops.sin(angles)

    angles = np.arange(300_000)[:, None] * transformers.RATES.astype(np.float64)
    found = exported(built(own(turned)))(np.ones((1, len(angles), WIDTH), "float32"))
    assert_close(found[0], np.cos(angles) - np.sin(angles))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.cprt", "m.onnx"])
def test_too_large_a_stream_is_refused(name, tmp_path):
    model = built(lambda x: layers.MultiHeadAttention(8, 8, name="all")(x, x, use_causal_mask=True))
    with pytest.raises(ValueError, match="^Cannot export all as .* Lower max_steps"):
        cp.export(model, tmp_path / name, streaming=True, max_steps=2**24)
    cp.export(model, tmp_path / name, streaming=True, max_steps=2**20)


@pytest.mark.slow
def test_sinusoids_by_hand_stay_exact(exported):
    loaded = exported(built(transformers.CAUSAL["sinusoids by hand"]))
    angles = np.arange(300_000)[:, None] * transformers.RATES.astype(np.float64)
    expected = 2 * np.hstack([np.sin(angles), np.cos(angles)])
    assert_close(loaded(np.zeros((1, len(angles), WIDTH), "float32"))[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, limit", [("a slice of a table", 15), ("an embedding of a range", 15), ("alibi", 1024)]
)
def test_a_table_of_positions_serves_to_its_end_and_no_further(name, limit, exported, rng):
    model, x = built(transformers.CAUSAL[name]), normal(rng, 1, limit + 1, WIDTH)
    loaded = exported(model, max_steps=STEPS)
    assert_close(loaded(x[:, :limit]), model(x[:, :limit]), 1e-4)
    with pytest.raises(ValueError, match=f"own, which has positions for {limit:,} steps"):
        loaded(x)


@pytest.mark.slow
def test_a_window_that_is_longer_than_the_checked_lengths_is_found(exported, rng):
    def far(layer, x):
        behind = transformers.behind(x)
        return layer.attention(x, x, attention_mask=(behind >= 0) & (behind < 400))

    model, x = built(own(far)), normal(rng, 1, 450, WIDTH)
    assert_close(in_chunks(exported(model, streaming=True), x), model(x), 1e-4)


def test_the_features_of_a_vector_are_not_taken_for_steps(exported):
    model = keras.Sequential([keras.Input((3,)), layers.Rescaling([1.0, 2.0, 3.0])])
    assert not exported(model).inputs[0].is_sequence


def with_mask(mask):
    return own(lambda layer, x: layer.attention(x, x, attention_mask=mask(x)))


class Overriding(layers.MultiHeadAttention):
    def _compute_attention(self, query, *others):
        return super()._compute_attention(2 * query, *others)


REFUSED = {
    "its scores are read": lambda x: heads(name="own")(x, x, return_attention_scores=True)[1],
    "no unbroken band": with_mask(lambda x: transformers.behind(x) % 2 == 0),
    "more than the distance": with_mask(lambda x: transformers.behind(x)[:1] > -3),
    "changes with the number": with_mask(lambda x: transformers.behind(x) < ops.shape(x)[1] // 2),
    "more than padding": with_mask(lambda x: x[:, :, :1] > x[:, :, 0][:, None, :]),
    "give max_steps": own(transformers.alibi),
    "overrides _compute_attention": lambda x: Overriding(2, 4, name="own")(x, x),
    "no more axes": lambda x: heads(name="own")(*[transformers.projected(x)] * 2),
    "a step changes as more": own(lambda s, x: x + s.table[: ops.shape(x)[1]][::-1]),
    "no row for each step": own(lambda _, x: x / ops.cast(ops.shape(x)[1], "float32")),
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", REFUSED)
def test_the_rest_is_refused_by_name(reason, exported):
    with pytest.raises(ValueError, match=f"^Cannot export own[/a-z_0-9]* as runtime: .*{reason}"):
        exported(built(REFUSED[reason]))


def block(width, structure=None):
    x = inputs = keras.Input((None, width))
    h = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, width // 2, sliding_window=4)(h, h, use_causal_mask=True)
    x = x + layers.Dense(width)(layers.Dense(width, "silu")(layers.LayerNormalization()(x)))
    model = keras.Model(inputs, x)
    return cp.compress(model, structure) if structure else model


@pytest.mark.slow
@pytest.mark.parametrize("with_sample", [False, True])
@pytest.mark.parametrize(
    "structure", [None, cp.BlockDiagonal(2), cp.Pruned(0.5, (4, 16)), cp.LowRank(16)], ids=repr
)
def test_all_matrices_of_a_transformer_go_into_int8(
    structure, with_sample, exported, rng, tmp_path
):
    model, x = block(64, structure), normal(rng, 8, STEPS, 64)
    loaded = exported(model, quantize="int8", sample=x if with_sample else None, check=True)
    content = (tmp_path / "model.cprt").read_bytes()
    assert stored_matrices.precision(stored_matrices.of_runtime(content)) == "int8"
    assert_close(in_chunks(loaded, x), model(x), 0.05)


@pytest.mark.slow
def test_a_transformer_that_was_trained_with_rounding_computes_the_same(exported, rng):
    model, x = cp.with_rounding(block(16)), normal(rng, 1, STEPS, 16)
    assert_close(exported(model, quantize="int8")(x), model(x), 1e-4)


@pytest.mark.slow
def test_an_adapter_of_attention_is_exported(exported, rng):
    model, x = block(16, cp.Pruned(0.5)), normal(rng, 2, STEPS, 16)
    model.layers[2].query_dense.enable_lora(2)
    assert_close(exported(models.shaken(model))(x), model(x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grouped", "our own layer", "our positions", "rotary by hand"])
def test_a_saved_model_runs_whole_sequences_and_refuses_to_stream(name, rng, tmp_path):
    model, x = built(transformers.CAUSAL[name]), normal(rng, 2, STEPS, WIDTH)
    cp.export(model, tmp_path / "whole")
    loaded = tf.saved_model.load(tmp_path / "whole")
    assert_close(loaded.serve(x), model(x), 1e-4)
    with pytest.raises(ValueError, match="cannot stream: .*to .cprt or .onnx"):
        cp.export(model, tmp_path / "chunks", streaming=True)


@pytest.mark.medium
def test_a_timed_stream_starts_again_at_its_limit(rt, rng):
    model, x = built(transformers.causal), normal(rng, 1, 1, WIDTH)
    step = RuntimeFile.of(model, max_steps=2, check=False).timed(x)
    assert_close([step() for _ in range(5)][-1], model(x))
