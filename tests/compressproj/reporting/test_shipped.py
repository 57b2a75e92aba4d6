import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.export.runtime.loaded import RuntimeFile, Shipped
from compressproj.reporting import peers, shipped, timing
from compressproj.reporting.report import Report
from tests.helpers import assert_close, normal

pytestmark = [pytest.mark.filterwarnings("ignore:compress:"), pytest.mark.usefixtures("rt")]


def tagger():
    lstm = keras.layers.LSTM(32, return_sequences=True)
    return keras.Sequential([keras.Input((None, 16)), lstm, keras.layers.Dense(4)])


@pytest.mark.slow
def test_files_are_scored_and_timed_beside_the_controls(rng, monkeypatch, exported, tmp_path):
    """The clock is replaced: a file of the runtime takes as long as it is large."""
    timed, calls = RuntimeFile.timed, {}

    def noted(file, sample):
        calls[call := timed(file, sample)] = len(file.content) * 1e-9
        return call

    monkeypatch.setattr(RuntimeFile, "timed", noted)
    monkeypatch.setattr(timing, "take_turn", lambda call, turn: [calls.get(call, 1e-4)])
    model, x = tagger(), normal(rng, 3, 20, 16)
    small = cp.compress(model, cp.Pruned(0.8, (4, 16)))

    def evaluate(other):
        return np.mean(np.square(other(x) - model(x)))

    report = cp.report(small, model, x, evaluate=evaluate, training=False)
    found = report.to_dict()["shipped"]
    files = {file["name"]: file for file in found["files"]}
    assert (found["batch"], found["streams"]) == (3, True)
    assert {call.args[0].shape for call in calls} == {(3, 1, 16)}
    roles = [file["role"] for file in found["files"]]
    assert roles == ["stock"] * 2 * len(peers.installed()) + ["dense", "dense", "model", "narrow"]
    own = files["model, int8"]
    assert own["metric"]["valid"] == pytest.approx(evaluate(exported(small, quantize="int8")))
    assert own["shipped_bytes"] == (tmp_path / "model.cprt").stat().st_size
    assert math.prod(own["gains"].values()) == pytest.approx(0.1 / own["shipped_ms"])
    assert own["gains"]["compression"] == pytest.approx(
        files["dense, int8"]["shipped_bytes"] / own["shipped_bytes"]
    )
    assert files["narrow dense, int8"]["shipped_ms"] == pytest.approx(own["shipped_ms"], rel=0.4)
    assert set(report.to_dict()["arms"][1]["inference_gains"]) == {"kernels", "compression"}
    report.write(tmp_path)
    assert str(Report.read(tmp_path)) == str(report) and "from compression" in str(report)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.index("Quality against shipped time") < page.index("Quality against size")


@pytest.mark.medium
@pytest.mark.parametrize("structure", [cp.Pruned(0.8), cp.BlockDiagonal(4)], ids=repr)
def test_the_dense_control_of_a_compressed_baseline_is_timed_without_zeros(
    rng, monkeypatch, structure
):
    """The int8 kernels skip zeros, which would credit int8 with the gain of the compression."""
    monkeypatch.setattr(RuntimeFile, "timed", lambda file, sample: file.model)
    small, x = cp.compress(tagger(), {"lstm*": structure}), normal(rng, 2, 5, 16)
    before = small(x)
    comparison = shipped.Comparison("small", small, x)
    comparison.add_dense_int8()

    control = comparison.entries[-1]
    for matrix in (np.abs(w) for w in control.timed.get_weights() if w.ndim == 2):
        assert np.mean(np.round(127 * matrix / matrix.max()) == 0) < 0.02
    assert_close(control.scored.twin(x), before)
    assert_close(small(x), before)


def test_a_file_is_called_as_the_model_is_with_its_masks_and_its_metrics(rng):
    table = keras.layers.Embedding(9, 4, mask_zero=True)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), table, keras.layers.Dense(2)])
    model.compile(loss="mse", metrics=["mae"])
    x, y = rng.integers(3, size=(8, 5)), normal(rng, 8, 5, 2)
    file = Shipped(model, RuntimeFile.of(model).loaded, model)
    expected = model(x), model.evaluate(x, y, verbose=0)
    table.embeddings.assign(table.embeddings * 0)  # The file must not fall back on its twin.
    for outputs in (file(x), tf.function(file)(x), file.predict(x, verbose=0)):
        assert_close(outputs, expected[0])
    assert file.evaluate(x, y, verbose=0) == pytest.approx(expected[1], rel=1e-5)


@pytest.mark.medium
def test_a_file_s_loss_has_the_given_model_s_penalties_and_names_of_outputs(rng):
    x = keras.Input((8,))
    hidden = keras.layers.Dense(8, kernel_regularizer="l2", activity_regularizer="l1")(x)
    model = keras.Model(x, [keras.layers.Dense(2, name=name)(hidden) for name in "ab"])
    model.compile(loss={"a": "mse", "b": "mae"}, loss_weights={"a": 1, "b": 3})
    x, y = normal(rng, 8, 8), [normal(rng, 8, 2)] * 2
    twin = keras.models.clone_model(model)
    twin.set_weights(model.get_weights())
    twin.layers[1].kernel.regularizer = None
    file = Shipped(twin, RuntimeFile.of(twin).loaded, model)
    found, expected = (m.evaluate(x, y, verbose=0, return_dict=True) for m in (file, model))
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_layer_with_arguments_of_its_own_is_refused_by_name(exported):
    x, memory = keras.Input((3, 4)), keras.Input((5, 4))
    model = keras.Model(
        [x, memory], rc.AttentionLSTM(4, memory_dim=4)(x, memory, initial_state=None)
    )
    with pytest.raises(ValueError, match="AttentionLSTM"):
        exported(model)


def test_what_cannot_ship_or_be_scored_is_a_note_and_no_figure(rng, monkeypatch):
    monkeypatch.setattr(peers, "of", lambda *_: [])
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Resizing(3, 3)])
    found = shipped.measure({"model": model}, normal(rng, 1, 4, 4, 1), None)
    assert not found["files"] and "Nothing was timed" in found["notes"][0]
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64)])
    found = shipped.measure({"model": model}, normal(rng, 8, 64), lambda file: {"valid": 1.0})
    assert [file["metric"] for file in found["files"]] == [None, None]
    assert "never called the model" in found["notes"][0]


def test_with_one_example_the_files_named_int8_are_in_int8(rt, rng):
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64)])
    comparison = shipped.Comparison("model", model, rng.normal(size=(1, 64)))
    comparison.add_dense_int8()
    floats, rounded = comparison.entries
    assert rounded.shipped_bytes < floats.shipped_bytes / 3 and "One example" in comparison.notes[0]
