"""The layers of speech models compute what Keras does, in the runtime and in ONNX Runtime."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers, ops

import compressproj as cp
from tests.compressproj.export.program import models, speech
from tests.compressproj.export.program.test_like_keras import onnx_stream, session_of
from tests.helpers import assert_close, every_structure, normal

CUTS = (0, 1, 3, 4, 37)  # In multiples. The last chunk is longer than a stream's own parts.
TOLERANCE = 3e-5


def in_chunks(run, x, multiple):
    pieces = [run(x[:, a * multiple : b * multiple]) for a, b in itertools.pairwise(CUTS)]
    return [
        np.concatenate(parts, 1) for parts in zip(*map(keras.tree.flatten, pieces), strict=True)
    ]


def inputs(name, rng):
    shape, _, multiple = speech.MODELS[name]
    return normal(rng, 3, CUTS[-1] * max(multiple, 1), *shape[1:]), multiple


@pytest.mark.parametrize("name", speech.MODELS)
@pytest.mark.medium
def test_in_the_runtime(name, exported, rt, rng, tmp_path, monkeypatch):
    model, (x, multiple) = speech.build(name), inputs(name, rng)
    expected, best = model(x), exported(model)
    for isa in dict.fromkeys(["portable", best.instruction_set]):
        monkeypatch.setenv("COMPRESSPROJ_ISA", isa)
        loaded = rt.load(tmp_path / "model.cprt")
        assert_close(loaded(x), expected, TOLERANCE)
        if multiple:
            stream = loaded.stream(3)
            assert stream.step_multiple == multiple
            assert_close(in_chunks(stream, x, multiple), expected, TOLERANCE)
        else:
            with pytest.raises(ValueError, match="cannot stream, because '"):
                loaded.stream()


@pytest.mark.parametrize("name", speech.MODELS)
@pytest.mark.slow
def test_in_onnx(name, rng, tmp_path):
    model, (x, multiple) = speech.build(name), inputs(name, rng)
    session = session_of(model, tmp_path / "model.onnx", streaming=bool(multiple))
    if multiple:
        assert_close(in_chunks(onnx_stream(session), x, multiple), model(x), 1e-4)
    else:
        assert_close(session.run(None, {"input": x}), model(x), 1e-4)


@pytest.mark.parametrize("name", speech.MODELS)
@pytest.mark.slow
def test_with_a_declared_length(name, exported, rng):
    model = speech.build(name, steps=36)
    x = normal(rng, 2, *model.input.shape[1:])
    assert_close(exported(model, check=True)(x), model(x), TOLERANCE)


@every_structure
@pytest.mark.filterwarnings("ignore:compress:", "ignore:.*before its schedules")
@pytest.mark.slow
def test_every_structure_in_floats_and_in_int8(structure, exported, rng):
    x = keras.Input((None, 6, 16))
    y = speech.causal(1, layers.Conv2D(32, (2, 4), activation="tanh"))(x)
    y = layers.Conv2DTranspose(16, (1, 2), (1, 2))(layers.Conv2D(32, (1, 2), groups=2)(y))
    y = speech.distributed(layers.Bidirectional(layers.GRU(16, return_sequences=True)))(y)
    y = speech.at_each_frequency(layers.LSTM(16, return_sequences=True))(y)
    y = speech.distributed(layers.Conv1D(16, 2))(y)
    model = cp.compress(models.shaken(keras.Model(x, y)), structure, check=False)
    x = normal(rng, 3, CUTS[-1], 6, 16)
    expected = np.asarray(model(x))
    assert_close(in_chunks(exported(model).stream(3), x, 1), [expected], TOLERANCE)
    (rounded,) = in_chunks(exported(model, quantize="int8", tolerance=np.inf).stream(3), x, 1)
    assert np.std(rounded - expected) < 0.1 * np.std(expected)


def test_a_stream_refuses_other_than_a_multiple_of_its_stride(exported, rng, tmp_path):
    model = keras.Sequential([keras.Input((None, 2)), layers.Conv1D(3, 8, 4, "causal")])
    stream, x = exported(model).stream(3), normal(rng, 3, 8, 2)
    with pytest.raises(ValueError, match="takes a multiple of 4 steps, got 6"):
        stream(x[:, :6])
    assert_close(stream(x), model(x))
    run = onnx_stream(session_of(model, tmp_path / "model.onnx", streaming=True))
    with pytest.raises(Exception, match="must have a multiple of 4 steps"):
        run(x[:, :6])


@pytest.mark.parametrize("steps", [1202, 1203])
def test_a_long_call_with_strides_has_any_length(steps, exported, rng):
    model = keras.Sequential([keras.Input((None, 2)), layers.Conv1D(3, 4, 2, "causal")])
    x = normal(rng, 2, steps, 2)
    assert_close(exported(model)(x), model(x))


@pytest.mark.medium
def test_attention_after_a_stride_counts_its_own_steps(exported, rng, tmp_path):
    x = keras.Input((None, 2))
    y = layers.Conv1D(4, 2, 2)(x + cp.Sinusoids([0.3])(x))
    y = y + cp.Sinusoids([0.1, 0.7])(y)
    model = keras.Model(x, layers.MultiHeadAttention(1, 4)(y, y, use_causal_mask=True))
    x, stream = normal(rng, 3, 2 * CUTS[-1], 2), exported(model, max_steps=CUTS[-1]).stream(3)
    session = session_of(model, tmp_path / "model.onnx", streaming=True, max_steps=CUTS[-1])
    for run in stream, onnx_stream(session):
        assert_close(in_chunks(run, x, 2), [model(x)], 1e-4)
    with pytest.raises(ValueError, match="streams up to max_steps=37, got 1 more after 37"):
        stream(x[:, :2])


def test_sequences_of_different_rates_do_not_stream_together(exported):
    x = keras.Input((None, 2))
    model = keras.Model(x, layers.Add(name="sum")([x, layers.MaxPooling1D()(x)]))
    with pytest.raises(ValueError, match="'sum' combines sequences of different rates"):
        exported(model).stream()
    with pytest.raises(ValueError, match="^sum cannot stream: it combines sequences of different"):
        exported(model, streaming=True)


def test_a_reflection_refuses_a_sequence_that_is_too_short(exported):
    x = keras.Input((None,))
    loaded = exported(keras.Model(x, ops.pad(x, [(0, 0), (4, 0)], "reflect")))
    with pytest.raises(ValueError, match="needs at least 5 steps, got 4"):
        loaded(np.ones((1, 4), "float32"))


def test_any_rearranging_inside_a_frame_is_one_operation(exported, rng):
    x = keras.Input((None, 8, 6))
    y = ops.concatenate(
        [ops.transpose(x, (0, 1, 3, 2))[:, :, :4], ops.tanh(x)[:, :, None, :, 0]], 2
    )
    model = keras.Model(x, layers.Reshape((-1, 7, 9))(ops.pad(y, [(0, 0), (0, 0), (1, 1), (0, 1)])))
    loaded, x = exported(model), normal(rng, 2, 3, 8, 6)
    assert [each.kind for each in loaded.operations] == ["unary", "assemble"]
    assert_close(loaded(x), model(x))


@pytest.mark.parametrize("kind", [layers.GRU, layers.LSTM])
@pytest.mark.parametrize("units, loops", [(3, 1), (16, 1), (17, 2)])
def test_small_cells_side_by_side_become_one(kind, units, loops, exported, rng):
    x = keras.Input((None, 5, 4))
    both = speech.distributed(layers.Bidirectional(kind(units, return_sequences=True)))
    model = models.shaken(keras.Model(x, both(x)))
    loaded, x = exported(model), normal(rng, 2, 3, 5, 4)
    assert [each.kind for each in loaded.operations].count("nested_recurrent") == loops
    assert_close(loaded(x), model(x), TOLERANCE)
