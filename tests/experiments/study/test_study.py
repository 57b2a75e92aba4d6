"""One small study with seeds, a branch and an arm that diverges, and what can be done with it."""

import csv
import shutil
import statistics

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from experiments import cli
from experiments.study import folder, trial
from tests.experiments import runs

CONFIG = """
task = "images"
seeds = [0, 1]
data.images = "a.npz"
model.hidden = 12
training = {steps = 20, batch = 16, validate_every = "50%"}
[[arm]]
[[arm]]
name = "wild"
optimizer = "sgd"
learning_rate = 1e30
clip_norm = 0
[[arm]]
name = "=pruned"
branch = "dense"
learning_rate = 1e-9
structure = "Pruned(OneShot(0.5, 50%))"
"""

pytestmark = [pytest.mark.medium, pytest.mark.xdist_group("study")]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    place = tmp_path_factory.mktemp("study")
    runs.pictures(place / "a.npz")
    runs.run(runs.write(place, CONFIG), "--out", place / "out")
    return place / "out"


def test_quality_is_the_mean_and_spread_of_the_models_left(out):
    task, dense = runs.plan(out.parent, CONFIG).task, runs.report(out)["arms"][0]
    models = [cp.load(folder.trial(out, "dense", seed) / folder.MODEL) for seed in (0, 1)]
    found = [task.evaluate(model, "test") for model in models]
    assert dense["metric"]["test"] == statistics.fmean(found) > 50
    assert dense["metric"]["test_spread"] == statistics.stdev(found)
    assert not np.array_equal(*(model.get_weights()[0] for model in models))


def test_an_arm_that_diverges_is_named_and_the_others_go_on(out):
    report = runs.report(out)
    assert [arm["diverged"] for arm in report["arms"]] == [False, True, False]
    assert any("wild" in note and "diverged at step" in note for note in report["notes"])
    assert "| diverged | diverged |" in (out / "report.md").read_text("utf-8")


def test_a_branch_starts_from_the_trained_model_of_its_seed(out):
    dense, pruned = (
        cp.load(folder.trial(out, name, 1) / folder.MODEL) for name in ("dense", "=pruned")
    )
    before, after = (model.get_layer("hidden_0").to_dense().numpy() for model in (dense, pruned))
    np.testing.assert_allclose(after, before * (abs(before) > np.median(abs(before))), atol=1e-6)


def test_curves_go_to_a_tidy_csv_and_to_tensorboard(out):
    with (out / "curves.csv").open(encoding="utf-8") as file:
        rows = [r for r in csv.DictReader(file) if (r["arm"], r["seed"]) == ("'=pruned", "1")]
    losses = [row for row in rows if row["metric"] == "loss"]
    assert [float(row["target_sparsity"]) for row in losses] == [0] * 9 + [0.5] * 11
    assert [float(row["actual_sparsity"]) for row in losses] == [0] * 9 + [0.5] * 11
    assert [row["step"] for row in rows if row["metric"] == "valid accuracy"] == ["0", "10", "20"]
    (file,) = folder.trial(out, "=pruned", 1).glob("events.*")
    events = [tf.compat.v1.Event.FromString(r.numpy()) for r in tf.data.TFRecordDataset(str(file))]
    shown = {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == "loss"}
    assert shown == pytest.approx({int(row["step"]): float(row["value"]) for row in losses})
    assert (out / "plots/validation.pdf").read_bytes().startswith(b"%PDF")
    assert "scheduled sparsity" in (out / "plots/training-loss.svg").read_text("utf-8")


def test_a_report_without_curves_leaves_none_of_the_one_before(out, tmp_path):
    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    report = cp.report(cp.load(folder.trial(out, "dense", 0) / folder.MODEL))
    report.write(tmp_path)
    assert not [*tmp_path.glob("curves.csv"), *tmp_path.glob("plots/validation.*")]
    (tmp_path / "curves.csv").write_text("my,own")
    report.write(tmp_path)
    assert (tmp_path / "curves.csv").read_text() == "my,own"


@pytest.mark.slow
def test_finished_arms_are_not_run_again(out, tmp_path, monkeypatch):
    shutil.copytree(out, tmp_path / "out")
    monkeypatch.delattr(trial.Trial, "train")
    runs.run(out.parent / "config.toml", "--out", tmp_path / "out")
    assert [a["seeds"] for a in runs.report(tmp_path / "out")["arms"]] == [
        a["seeds"] for a in runs.report(out)["arms"]
    ]


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--steps=21", "dense, training, steps was 20, and is now 21"),
        ("--seed=0", "dense with seed 1, which this run lacks"),
        ("--set=data.images=b.npz", "of other data"),
    ],
)
def test_another_run_does_not_take_the_folder(out, flag, message):
    runs.pictures(out.parent / "b.npz", 241)
    before = (out / folder.RECORD).read_bytes()
    with pytest.raises(SystemExit, match=f"{message}.*--overwrite"):
        runs.run(out.parent / "config.toml", flag, "--out", out)
    assert (out / folder.RECORD).read_bytes() == before


def test_changed_code_is_remembered_until_the_run_starts_anew(out, tmp_path):
    def claim(digest, overwrite=False):
        with folder.claimed(tmp_path, folder.record(out) | {"task_sha256": digest}, overwrite):
            return folder.record(tmp_path)["earlier_task_sha256"], len(folder.notes(tmp_path))

    shutil.copytree(out, tmp_path, dirs_exist_ok=True)
    assert [claim(digest) for digest in "aabb"] == [([], 0), ([], 0), (["a"], 1), (["a"], 1)]
    assert claim("b", overwrite=True) == claim("c") == ([], 0)


def test_two_runs_do_not_share_a_folder(out):
    with (
        folder.claimed(out, folder.record(out), False),
        pytest.raises(SystemExit, match="Another run"),
    ):
        runs.run(out.parent / "config.toml", "--overwrite", "--out", out)
    assert folder.result(out, "dense", 0)


@pytest.mark.slow
def test_a_merge_pools_the_seeds_of_equal_arms(out, tmp_path):
    more = ["--set", "seeds=[1, 2]", "--arm", "LowRank(2)", "--out", tmp_path / "more"]
    runs.run(out.parent / "config.toml", *more)
    cli.main(["report", str(out), str(tmp_path / "more"), "--out", str(tmp_path / "both")])
    both = runs.report(tmp_path / "both")
    seeds = {arm["name"]: [each["seed"] for each in arm["seeds"]] for arm in both["arms"]}
    assert seeds == {"dense": [0, 1, 2], "wild": [0, 1], "=pruned": [0, 1], "LowRank(2)": [1, 2]}
    assert "dense: seed 1 is in run 2 again, and counts once." in both["notes"]
    assert both["arms"][-1]["inference_speedup"] > 0 and both["arms"][-1]["train_step_ms"] is None


@pytest.mark.slow
def test_a_dry_run_foretells_the_sizes_and_writes_nothing(out, tmp_path, capsys):
    runs.run(out.parent / "config.toml", "--dry-run", "--out", tmp_path / "out")
    listing = capsys.readouterr().out
    (line,) = (line for line in listing.splitlines() if line.startswith("=pruned "))
    assert line.split()[1] == str(runs.report(out)["arms"][2]["parameters"])
    assert "Training takes about" in listing and not (tmp_path / "out").exists()
