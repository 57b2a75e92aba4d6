"""What a release has written opens in every later one."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import compressproj as cp
from compressproj.core import plugins
from compressproj.reporting import sources
from experiments.benchmarks import results
from experiments.study import folder as layout
from experiments.study import merging
from experiments.study.replicas import Replicas
from tests.experiments import runs
from tests.helpers import assert_close

every_version = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("format-*")), ids=lambda f: f.name
)


@pytest.mark.medium
@every_version
def test_a_stored_model_gives_the_same_outputs(folder):
    stored = np.load(folder / "model.npz")
    assert_close(cp.load(folder / "model.keras")(stored["inputs"]), stored["outputs"], 1e-4)


@every_version
def test_a_model_stored_in_training_has_its_carried_state_and_its_optimizer(folder):
    plugins.load()
    model, stored = (
        keras.saving.load_model(folder / "training.keras"),
        np.load(folder / "training.npz"),
    )
    assert_close(model(stored["inputs"]), stored["outputs"], 1e-4)
    moments = np.concatenate([np.ravel(v) for v in model.optimizer.variables])
    assert_close(moments, stored["optimizer"], 0)


@every_version
def test_a_stored_report_is_written_again(folder, tmp_path):
    sources.report_on(folder).write(tmp_path)
    assert "| Pruned(0.5) | 40 | 50.0% |" in (tmp_path / "report.md").read_text("utf-8")


@pytest.mark.medium
@every_version
def test_a_stored_run_is_reported_and_merged(folder, monkeypatch):
    runs.hurry(monkeypatch)
    stored = sources.report_on(folder / "run").to_dict()["arms"]
    merged = merging.merged([folder / "run"]).to_dict()["arms"]
    for key in ("name", "metric", "history", "parameters"):
        assert [arm[key] for arm in merged] == [arm[key] for arm in stored]


@pytest.mark.medium
@every_version
def test_a_stored_checkpoint_resumes_to_the_stored_model(folder, tmp_path):
    plan = runs.plan(tmp_path, (folder / "run/config.toml").read_text())
    out = shutil.copytree(folder / "run", tmp_path / "out")
    trial = plan.trials(out)[1]
    shutil.rmtree(trial.place)
    trial.place.mkdir()
    shutil.move(out / layout.CHECKPOINT, trial.place)
    with layout.claimed(out, plan.record(), overwrite=False):
        trial.train(plan.task, Replicas(), "")
    assert_close(runs.weights(out, "pruned"), runs.weights(folder / "run", "pruned"), 1e-3)


@every_version
def test_a_stored_lingvo_checkpoint_is_read_under_its_masks(folder):
    rows = sources.report_on(folder / "lingvo.index").to_dict()["arms"][0]["layers"]
    assert [row["sparsity"] for row in rows if row["matrices"]] == [0.75] * 4


@every_version
def test_stored_benchmarks_are_shown_again(folder):
    assert "| Dense() |" in results.markdown(json.loads((folder / "bench.json").read_bytes()))
