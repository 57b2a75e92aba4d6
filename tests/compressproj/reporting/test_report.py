import csv
import html.parser
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.reporting import sources, timing
from compressproj.reporting.report import Report
from tests import zoo
from tests.helpers import normal, op_types

pytestmark = pytest.mark.filterwarnings("ignore:compress:")


def two_layers(first="first", second="second"):
    return keras.Sequential(
        [keras.Input((32,)), keras.layers.Dense(64, name=first), keras.layers.Dense(8, name=second)]
    )


def test_counts_errors_and_quality_layer_by_layer():
    model = two_layers()
    small = cp.compress(model, {"first": cp.Pruned(0.75, (1, 16))})
    report = cp.report(small, model, evaluate=lambda m: {"layers": len(m.weights)})
    baseline, arm = report.to_dict()["arms"]
    row, w = arm["layers"][0], model.layers[0].kernel.numpy()
    assert [row[k] for k in ("parameters", "dense_parameters", "sparsity", "multiply_adds")] == [
        512 + 64,
        2048 + 64,
        0.75,
        512,
    ]
    assert row["stored_bytes"] == 4 * (512 + 64) + 128 // 8
    assert row["error"] == pytest.approx(
        np.linalg.norm(small.layers[0].to_dense() - w) / np.linalg.norm(w)
    )
    assert arm["compression_ratio"] == 4 * model.count_params() / (row["stored_bytes"] + 4 * 520)
    assert (baseline["metric"]["valid"], arm["metric"]["name"]) == (4, "layers")
    assert "Left dense: second." in str(report)


def test_shared_weights_count_once():
    for name in ("nested_and_shared", "tied"):
        model, _ = zoo.build(name)
        assert cp.report(model).to_dict()["arms"][0]["parameters"] == model.count_params()


def test_times_are_measured_and_a_slower_layer_is_named(monkeypatch, library, rng):
    """The clock is replaced, so that no result depends on this machine."""

    def take_turn(function, turn):
        function()
        return [0.002, 0.003, 0.004] if function.is_native() else [0.001]

    model, x = two_layers(), normal(rng, 4, 32)
    small = cp.compress(model, {"first": cp.Pruned(0.5)})
    assert "CompressprojProduct" in op_types(small, x)
    monkeypatch.setattr(timing, "take_turn", take_turn)
    report = cp.report(small, model, x, shipped=False)
    arm = report.to_dict()["arms"][1]
    assert (arm["path"], arm["inference_ms"], arm["inference_spread_ms"]) == ("native", 3, [2, 4])
    assert arm["train_speedup"] == arm["layers"][0]["inference_speedup"] == pytest.approx(1 / 3)
    # Our dense layers are native too, and so as slow by this clock as the pruned one.
    assert arm["inference_gains"] == pytest.approx({"kernels": 1 / 3, "compression": 1})
    assert "Slower than in the baseline: first (0.33×)" in str(report)


@pytest.mark.medium
@pytest.mark.parametrize("name", ["sequential", "nested_and_shared", "Subclassed", "tied"])
def test_timing_reaches_every_layer_and_changes_no_model(name, monkeypatch):
    monkeypatch.setattr(timing, "take_turn", lambda function, turn: [0.001])
    model, x = zoo.build(name)
    before = model.get_weights()
    small, shipped = cp.compress(model, cp.Pruned(0.5)), name == "nested_and_shared"
    arm = cp.report(small, model, x, shipped=shipped).to_dict()["arms"][1]
    assert all(row["inference_speedup"] == 1 for row in arm["layers"] if row["matrices"])
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.medium
def test_timing_leaves_a_stateful_layer_its_state(monkeypatch, rng):
    monkeypatch.setattr(timing, "take_turn", lambda function, turn: [0.001])
    rnn = keras.layers.SimpleRNN(4, stateful=True)
    model = keras.Sequential([keras.Input((2, 4), 3), rnn])
    cp.report(model, sample=normal(rng, 3, 2, 4), training=False)
    assert not np.any(rnn.states[0])


def test_names_stay_text(tmp_path):
    model = two_layers("<script>", "=1+1")
    report = cp.report(cp.compress(model, cp.Pruned(0.5)), model)
    report.write(tmp_path)
    for page in ((tmp_path / "report.html").read_text("utf-8"), report._repr_html_()):
        tags, texts, parser = [], [], html.parser.HTMLParser()
        parser.handle_starttag, parser.handle_data = (
            lambda tag, _, tags=tags: tags.append(tag),
            texts.append,
        )
        parser.feed(page)
        assert "script" not in tags and "img" in tags and "<script>" in texts
    markdown = (tmp_path / "report.md").read_text("utf-8")
    assert "<script>" not in markdown and "| &lt;script&gt; |" in markdown
    with (tmp_path / "report.csv").open(encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)][:2] == ["<script>", "'=1+1"]
    assert Report.read(tmp_path).to_dict() == report.to_dict()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text[:100], "not a whole report"),
        (lambda text: json.dumps({"format": 2}), "format 2, not 1; upgrade"),
        (lambda text: text.replace('"arms"', '"legs"'), "lacks 'arms'"),
    ],
)
def test_a_damaged_report_is_named(change, message, tmp_path):
    cp.report(two_layers()).write(tmp_path)
    (tmp_path / "report.json").write_text(change((tmp_path / "report.json").read_text()))
    with pytest.raises(ValueError, match=message):
        sources.report_on(tmp_path)


def test_zeros_are_counted_in_a_checkpoint(tmp_path):
    variables = {
        "w": tf.Variable(np.eye(4, dtype="f"), name="w"),
        "b": tf.Variable(tf.ones(4), name="b"),
    }
    prefix = tf.train.Checkpoint(**variables).save(str(tmp_path / "c"))
    for path in (tmp_path, tmp_path / f"{prefix}.index"):
        (arm,) = sources.report_on(path).to_dict()["arms"]
        assert (arm["parameters"], arm["sparsity"]) == (20, 0.75)


@pytest.mark.medium
def test_a_model_file_is_timed_on_a_sample(rng, tmp_path):
    model = two_layers()
    model.save(tmp_path / "dense.keras")
    cp.save(cp.compress(model, cp.LowRank(2)), tmp_path / "small.keras")
    np.save(tmp_path / "x.npy", rng.normal(size=(5, 32)))
    paths = [tmp_path / name for name in ("small.keras", "dense.keras", "x.npy")]
    data = sources.report_on(*paths).to_dict()
    assert "[5, 32]" in data["summary"] and data["arms"][1]["inference_speedup"] > 0
    np.save(tmp_path / "x.npy", np.ones((5, 3)))
    with pytest.raises(ValueError, match=r"sample must have the shapes.*got \[\(5, 3\)\]"):
        sources.report_on(*paths)


def test_a_first_report_removes_no_plot_of_the_users(tmp_path):
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots" / "validation.svg").write_text("mine")
    cp.report(cp.ProjectionLayer(4, input_dim=4)).write(tmp_path)
    assert (tmp_path / "plots" / "validation.svg").read_text() == "mine"
