"""ONNX Runtime takes an empty chunk or batch. Its own loops would end the process on one."""

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers, ops

import compressproj as cp
from tests.compressproj.export.program import models
from tests.helpers import assert_close, normal


def loops(x):
    """Each fused operator, a Scan without a mask and one with, and a spectrum."""
    options = {"return_sequences": True, "return_state": True}
    cells = [kind(4, **options) for kind in (layers.LSTM, layers.GRU, layers.SimpleRNN)]
    found = [cell(x) for cell in (*cells, layers.GRU(4, "elu", **options))]
    found.append(layers.LSTM(4, **options)(models.masked(x)))
    return [ops.irfft(ops.rfft(x)), *keras.tree.flatten(found)]


def session_of(model, path, **options):
    cp.export(model, path, "onnx", check=False, **options)
    return onnxruntime.InferenceSession(path)


@pytest.mark.medium
def test_an_empty_chunk_leaves_the_state_as_it_is(rng, tmp_path):
    given, x = keras.Input((None, 4)), normal(rng, 2, 5, 4)
    model = models.shaken(keras.Model(given, loops(given)))
    session = session_of(model, tmp_path / "model.onnx", streaming=True)
    zeros = np.zeros((2, session.get_inputs()[-1].shape[1]), "float32")
    *whole, state = session.run(None, {"chunk": x, "state": zeros})
    assert_close(whole, model(x), 1e-4)
    for rows, steps in [(2, 0), (0, 5), (0, 0)]:
        found = session.run(None, {"chunk": x[:rows, :steps], "state": state[:rows]})
        for y, before in zip(found, [*whole, state], strict=True):
            wanted = before[:rows, :steps] if before.ndim == 3 else before[:rows]
            np.testing.assert_array_equal(y, wanted, strict=True)


@pytest.mark.medium
@pytest.mark.parametrize("rows, steps", [(2, 0), (0, 8), (2, 3)])
def test_a_whole_sequence_may_be_empty_or_become_so(rows, steps, rng, tmp_path):
    given = keras.Input((None, 4))
    strided = layers.Conv1D(4, 4, strides=2, padding="same")(given[:, 3:])
    model = models.shaken(keras.Model(given, loops(strided)))
    session = session_of(model, tmp_path / "model.onnx")
    for y in session.run(None, {"input": normal(rng, rows, steps, 4)}):
        shape = (rows, 3 * (steps == 8), 4) if y.ndim == 3 else (rows, 4)
        np.testing.assert_array_equal(y, np.zeros(shape, "float32"), strict=True)


@pytest.mark.parametrize("streaming", [False, True])
def test_the_padding_survives_the_optimizer_behind_another_loop(streaming, rng, tmp_path):
    steps = [kind(4, return_sequences=True) for kind in (layers.LSTM, layers.GRU)]
    steps.append(layers.Conv1D(4, 3, padding="causal" if streaming else "same"))
    model, x = keras.Sequential([keras.Input((None, 4)), *steps]), normal(rng, 2, 5, 4)
    session = session_of(model, tmp_path / "model.onnx", streaming=streaming)
    given = {"chunk": x, "state": np.zeros((2, 20), "float32")} if streaming else {"input": x}
    assert_close(session.run(None, given)[0], model(x), 1e-4)
