"""The Transformer of the language task."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import compressproj as cp
from compressproj.export.runtime.loaded import RuntimeFile, Shipped
from experiments.study import folder, models
from experiments.study.replicas import Replicas
from experiments.study.trainer import Trainer
from experiments.tasks import base, language
from tests.experiments import runs
from tests.helpers import ROOT, assert_close

HEAD = """
data = {text = "text.txt", window = 8}
model = {kind = "transformer", hidden = 16, heads = 2}
training = {steps = 6, batch = 4}
"""


def logits_in_numpy(model, ids, heads, context):
    """One block on one row, token by token. A rotation is a product of complex numbers."""

    def dense(name, x):
        layer = model.get_layer(name)
        return x @ np.float64(layer.to_dense()) + np.asarray(layer.theta["bias"])

    def norm(name, x):
        gain, bias = model.get_layer(name).get_weights()
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-3) * gain + bias

    def turned(x):
        first, second = np.split(x, 2, -1)
        rates = 1e4 ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
        return (first + 1j * second) * np.exp(1j * np.arange(len(x))[:, None, None] * rates)

    x = np.float64(model.get_layer("embedding").get_weights()[0][ids])
    h = norm("block_0_attention_norm", x)
    q, k, v = (
        dense(f"block_0_attention_{role}", h).reshape(len(ids), heads, -1)
        for role in ("query", "key", "value")
    )
    q, k, mixed = turned(q), turned(k), []
    for step in range(len(ids)):
        seen = np.s_[max(step + 1 - context, 0) : step + 1]
        scores = (q[step] * k[seen].conj()).real.sum(-1) / np.sqrt(v.shape[-1])
        mixed.append((softmax(scores, 0)[..., None] * v[seen]).sum(0).ravel())
    x += dense("block_0_attention_output", np.array(mixed))
    wide = dense("block_0_feed_forward_up", norm("block_0_feed_forward_norm", x))
    x += dense("block_0_feed_forward_down", np.maximum(wide, 0))
    return dense("softmax", norm("norm", x))


@pytest.mark.medium
def test_the_model_and_its_stream_have_the_perplexity_of_numpy(tmp_path, monkeypatch):
    """The rows are longer than a training window, the last is short, and chunks cut them."""
    monkeypatch.setattr(language, "_ROW_LENGTH", 90)
    monkeypatch.setattr(base, "_SMALL", 1)
    task = runs.plan(tmp_path, HEAD).task
    model = task.model(kind="transformer", hidden=10, heads=3, context=5, dropout=0.5, init=0.8)
    ids, losses = task.splits["test"], []
    for row in (ids[first:][:91] for first in range(0, len(ids) - 1, 90)):
        found = log_softmax(logits_in_numpy(model, row[:-1], heads=3, context=5), 1)
        losses += [*-found[np.arange(len(row) - 1), row[1:]]]
    for scored in (model, Shipped(model, RuntimeFile.of(model, check=False).loaded)):
        assert task.evaluate(scored, "test") == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


@pytest.mark.medium
def test_a_structure_without_a_glob_goes_to_the_layers_of_its_own_kind_of_model(tmp_path):
    config = """
    data.text = "text.txt"
    model.hidden = 8
    arm = [
        {name = "lstm", structure = "LowRank(2)"},
        {name = "blocks", structure = "LowRank(2)", model.kind = "transformer"},
    ]
    """
    study = runs.plan(tmp_path, config)
    compressed = [
        {
            layer.name.removeprefix("block_0_")
            for layer in models.build(study.task, arm, 0).layers
            if cp.LowRank(2) in (m.structure for m in getattr(layer, "matrices", {}).values())
        }
        for arm in study.arms
    ]
    attention = {f"attention_{role}" for role in ("query", "key", "value", "output")}
    assert compressed == [set(), {"lstm"}, attention | {"feed_forward_up", "feed_forward_down"}]


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"model.kind": "lstm"}, 'LSTM has no heads; .* kind = "transformer"'),
        ({"model.kind": "lstm", "model.heads": None, "model.context": 4}, "LSTM has no context"),
        ({"model.kind": "gpt"}, "'lstm' or 'transformer'"),
        ({"model.context": 9}, "lower context, or raise window"),
        ({"model.heads": 9}, "9 heads need hidden = 18 or more"),
        ({"model.hidden": 16_384}, "The weights of the dense model"),
        ({"data.carry_state": True}, "remove carry_state"),
    ],
)
def test_keys_that_do_not_fit_are_refused(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        study = runs.plan(tmp_path, HEAD, **overrides)
        models.check(study.task, study.arms)


def test_an_arm_of_lstms_is_recorded_as_earlier_releases_did(tmp_path):
    stored = ROOT / "tests/stored/format-1/run"
    study = runs.plan(tmp_path, (stored / "config.toml").read_text())
    recorded = json.loads((stored / "run.json").read_text())["arms"]["dense"]["model"]
    assert study.arms[0].definition()["model"] == recorded


@pytest.mark.slow
def test_training_resumes_exactly(tmp_path):
    arm = 'arm = [{structure = "Pruned(Polynomial(0.5, end_step=4, frequency=1))"}]'
    study = runs.plan(tmp_path, HEAD + arm, **{"model.dropout": 0.2})
    whole, resumed = (
        Trainer(study.task, models.build(study.task, arm, 0), arm.training, 0, Replicas())
        for arm in [study.arms[1]] * 2
    )
    for step in range(6):
        if step == 3:
            resumed.restore(whole.state(), step)
        for trainer in [whole, resumed] if step >= 3 else [whole]:
            trainer.step(trainer.batch(step))
    assert_close(resumed.model.get_weights(), whole.model.get_weights(), 0)


@pytest.mark.slow
def test_a_run_learns_ships_and_finds_a_control(tmp_path):
    arms = """
    arm = [{name = "blocks", structure = "BlockDiagonal(4)"}, {match = "blocks", by = "size"}]
    """
    out = tmp_path / "out"
    runs.run(runs.write(tmp_path, HEAD + arms), "--steps", 150, "--hidden", 64, "--out", out)
    report = runs.report(out)
    assert report["run"]["unigram_perplexity"] > 10
    assert all(arm["metric"]["test"] < 2 for arm in report["arms"])
    assert report["shipped"]["streams"]
    assert all(file["metric"]["test"] < 2 for file in report["shipped"]["files"])
    assert [verdict["cost_ratio"] for verdict in report["verdicts"]] == pytest.approx([1], abs=0.1)
    assert folder.record(out)["controls"]["control of blocks by size"]["width"] < 64
