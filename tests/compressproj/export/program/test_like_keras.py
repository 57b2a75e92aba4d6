"""The runtime and ONNX Runtime compute what Keras does, whole and in any chunks."""

import itertools

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers

import compressproj as cp
import recurrent as rc
from tests.compressproj.export.program import models
from tests.helpers import assert_close, every_structure

CUTS = (0, 1, 3, 4, 11, 50)  # The last chunk is longer than a stream's own parts.
TOLERANCE = 2e-5


def in_chunks(run, x, like):
    """Joins the outputs of the chunks where they are sequences, and else takes the last."""
    pieces = [keras.tree.flatten(run(x[:, a:b])) for a, b in itertools.pairwise(CUTS)]
    return [
        np.concatenate(parts, 1) if parts[-1].shape != whole.shape else parts[-1]
        for parts, whole in zip(zip(*pieces, strict=True), keras.tree.flatten(like), strict=True)
    ]


def session_of(model, path, **options):
    cp.export(model, path, "onnx", check=False, **options)
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path)


def onnx_stream(session):
    state = np.zeros((3, session.get_inputs()[-1].shape[1]), "float32")

    def run(chunk):
        nonlocal state
        *outputs, state = session.run(None, {"chunk": chunk, "state": state})
        return outputs

    return run


@pytest.mark.parametrize("name", models.ALL)
def test_every_layer_and_function(name, exported, rt, rng, tmp_path, monkeypatch):
    model, x = models.build(name), models.padded(rng, CUTS[-1] if name in models.STREAMING else 8)
    expected, best = model(x), exported(model)
    for isa in dict.fromkeys(["portable", best.instruction_set]):
        monkeypatch.setenv("COMPRESSPROJ_ISA", isa)
        loaded = rt.load(tmp_path / "model.cprt")
        assert loaded.instruction_set == isa
        assert_close(loaded(x), expected, TOLERANCE)
        if name in models.STREAMING:
            assert_close(in_chunks(loaded.stream(3), x, expected), expected, TOLERANCE)
        else:
            with pytest.raises(ValueError, match="cannot stream, because '"):
                loaded.stream()
    assert_close(best(x[:1, :7]), model(x[:1, :7]), TOLERANCE)


@pytest.mark.parametrize("name", models.ALL)
@pytest.mark.slow
def test_every_layer_and_function_in_onnx(name, rng, tmp_path):
    model, path = models.build(name), tmp_path / "model.onnx"
    if name in models.STREAMING:
        x = models.padded(rng, CUTS[-1])
        expected, session = model(x), session_of(model, path, streaming=True)
        assert_close(in_chunks(onnx_stream(session), x, expected), expected, 1e-4)
    else:
        x = models.padded(rng, 8)
        assert_close(session_of(model, path).run(None, {"input": x}), model(x), 1e-4)


@pytest.mark.medium
def test_onnx_has_the_fused_operators_where_they_fit(rng, tmp_path):
    model, x = models.build("stock cells"), models.padded(rng, 8)
    session = session_of(model, tmp_path / "model.onnx")
    assert_close(session.run(None, {"input": x}), model(x), 1e-4)
    kinds = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert [kinds.count(k) for k in ("LSTM", "GRU", "RNN", "Scan", "MatMul")] == [2, 2, 1, 0, 0]


def with_every_use(structure):
    """The structure as an embedding, a convolution, each kind of cell, and a tied softmax."""
    ids, table = keras.Input((None,), dtype="int32"), layers.ReversibleEmbedding(24, 16)
    x = layers.Conv1D(16, 2, padding="causal")(table(ids))
    x = rc.LSTM(24, projection=16, return_sequences=True)(layers.BatchNormalization()(x))
    x = layers.GRU(16, reset_after=False, return_sequences=True)(x)
    model = models.shaken(keras.Model(ids, table(layers.Dense(16, "tanh")(x), reverse=True)))
    return cp.freeze(cp.compress(model, {"*": structure}, check=False), check=False)


@every_structure
@pytest.mark.filterwarnings("ignore:compress:", "ignore:.*before its schedules")
@pytest.mark.slow
def test_every_structure(structure, exported, rng, tmp_path):
    model, ids = with_every_use(structure), rng.integers(-24, 24, (3, CUTS[-1]), "int32")
    loaded, expected = exported(model), model(ids)
    assert_close(loaded(ids), expected, TOLERANCE)
    assert_close(in_chunks(loaded.stream(3), ids, expected), expected, TOLERANCE)
    assert_close(in_chunks(loaded.stream(1), ids[:1], expected[:1]), expected[:1], TOLERANCE)
    if isinstance(structure, cp.InputOutput | cp.Monarch):
        session = session_of(model, tmp_path / "model.onnx")
        assert_close(session.run(None, {"input": ids}), expected, 1e-4)


def test_sparsemax(exported, rng, tmp_path):
    model = keras.Sequential([keras.Input((9,)), layers.Activation("sparsemax", name="few")])
    x = np.float32(rng.normal(size=(20, 9)) * rng.uniform(0, 3, (20, 1)))
    assert_close(exported(model)(x), model(x))
    with pytest.raises(
        ValueError, match="^Cannot export few as onnx: this format has no sparsemax"
    ):
        cp.export(model, tmp_path / "model.onnx", "onnx")


@pytest.mark.parametrize("structure", [cp.Dense(), cp.Pruned(0.9, (1, 16))], ids=repr)
def test_threads_change_no_result(structure, exported, rng):
    lstm = rc.LSTM(400, structure, return_sequences=True)
    model, x = keras.Sequential([keras.Input((None, 40)), lstm]), models.padded(rng, 50, 40)
    loaded, expected = exported(model), model(x)
    assert_close(loaded(x, threads=3), expected, TOLERANCE)
    assert_close(in_chunks(loaded.stream(3, threads=3), x, expected), expected, TOLERANCE)
    one = loaded.stream(threads=2)
    assert_close(in_chunks(one, x[:1], expected[:1]), expected[:1], TOLERANCE)
