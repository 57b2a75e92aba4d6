"""Controls: their recipe, the search for their width, and a run that has one."""

import dataclasses
import json
import shutil
import statistics

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies as st

import compressproj as cp
from compressproj.reporting import peers, widths
from experiments import cli
from experiments.study import checkpoints, folder, matching, models
from experiments.study.replicas import Replicas
from experiments.study.trainer import Trainer
from tests.experiments import runs

TASK = """
import keras, numpy as np
from experiments import Task

class Own(Task):
    METRIC, HIGHER_IS_BETTER = "error", False

    def __init__(self):
        x = np.random.default_rng(0).normal(size=(3, 64, 4, 32)).astype("float32")
        labels = np.int32(x[:, :, -1, 0] > 0)
        self.splits = {s: (x[i], labels[i]) for i, s in enumerate(["train", "valid", "test"])}

    def model(self, units: int = 96, pictures: bool = False, ships: bool = True):
        assert units % 2 == 0
        first = [keras.layers.Reshape((4, 32, 1)), keras.layers.Conv2D(1, 1)] if pictures else []
        return keras.Sequential([
            keras.Input((4, 32)),
            *first,
            *([] if ships else [keras.layers.Lambda(lambda x: keras.ops.cumprod(x, 1))]),
            keras.layers.Flatten(),
            keras.layers.Dense(units, "relu", name="wide"),
            keras.layers.Dense(2, name="head"),
        ])

    def evaluate(self, model, split):
        x, labels = self.splits[split]
        return np.mean((model(x)[:, 1] - labels) ** 2)
"""
CONFIG = """
task = "own.py:Own"
seeds = [0, 1]
training.steps = 4
shipping.batch = 3
[[arm]]
[[arm]]
name = "pruned"
structure.wide = "Pruned(Polynomial(0.75, end_step=50%), block=(4, 16))"
[[arm]]
name = "control"
match = "pruned"
by = "size"
width = "units"
"""
STAGES = [
    {},
    {"name": "long", "steps": 8, "model": {"layers": 2}},
    {"name": "cut", "branch": "long", "structure": "Pruned(0.5)", "steps": 2, "teacher": "dense"},
]


def own_study(place, **overrides):
    (place / "own.py").write_text(TASK)
    return runs.plan(place, CONFIG, **overrides)


@hypothesis.given(st.integers(32, 2000), st.floats(0.02, 1.5), st.floats(0, 0.9), st.integers(1, 3))
def test_the_search_comes_as_near_as_any_width_in_few_measurements(start, share, fixed, multiple):
    """A cost has a fixed part, and a part that grows with the square of the width."""
    start, calls = start * multiple, []

    def ratio_of(width):
        return (fixed * share + (1 - fixed * share) * (width / start) ** 2) / share

    def measured(width):
        calls.append(width)
        return None if width % multiple else ratio_of(width)

    hypothesis.assume(fixed * share < 0.9)
    width, ratio = widths.closest(measured, start, 2 * start)
    best = min(abs(ratio_of(w) - 1) for w in range(multiple, 2 * start + 1, multiple))
    assert ratio == ratio_of(width) and abs(ratio - 1) <= max(0.04, best)
    assert sum(w % multiple == 0 for w in calls) <= 10


def test_a_control_goes_through_every_stage_of_its_arms_recipe(tmp_path):
    arms = [*STAGES, {"name": "c", "match": "cut", "learning_rate": 0.5}]
    study = runs.plan(tmp_path, 'data.text = "text.txt"', arm=arms).with_widths({"c": 24})
    dense, long, cut, first, control = study.arms
    assert (first.name, control.branch, control.teacher.name) == (
        "c, trained as long",
        first,
        "dense",
    )
    assert first.training == long.training and first.branch is None
    assert control.training == cut.training.model_copy(update={"learning_rate": 0.5})
    assert control.model == first.model == long.model | {"hidden": 24} != dense.model
    assert control.structure == first.structure == cp.Dense()


def test_a_grid_makes_controls_with_names_of_their_own(tmp_path):
    grid = {"match": "$arm", "by": "$by", "grid": {"arm": ["cut"], "by": ["time", "size"]}}
    arms = runs.plan(tmp_path, 'data.text = "text.txt"', arm=[*STAGES, grid]).arms
    assert [(arm.name, arm.match.by) for arm in arms if arm.match] == [
        ("control of cut time", "time"),
        ("control of cut size", "size"),
    ]


def test_a_default_run_of_the_last_release_keeps_its_narrow_arm(tmp_path):
    study = runs.plan(tmp_path, 'data.text = "text.txt"')
    given = [arm for arm in study.task.default_arms() if "match" not in arm]
    given.append({"name": "narrow dense (103)", "model": {"hidden": 103}})
    former = runs.plan(tmp_path, 'data.text = "text.txt"', arm=given)
    with folder.claimed(tmp_path / "out", former.record(), overwrite=False):
        assert study.into(tmp_path / "out", overwrite=False).arms == former.arms != study.arms


@pytest.mark.parametrize(
    "table, message",
    [
        ({"match": "cat"}, "No arm 'cat' to match; did you mean 'cut'"),
        ({"match": "long"}, "which is dense; match a compressed arm"),
        ({"match": "cut", "by": "speed"}, "'time' or 'size'"),
        ({"match": "cut", "width": "units"}, "'units' is no whole number.*width = \"hidden\""),
        ({"match": "cut", "width": "dropout"}, "'dropout' is no whole number"),
        ({"match": "cut", "model": {"hidden": 8}}, "remove its model.hidden"),
        ({"match": "cut", "structure": "LowRank(2)"}, "remove its structure"),
        ({"match": "cut", "branch": "dense"}, "remove its branch"),
        ({"name": "c", "by": "size"}, "has by and no match"),
    ],
)
def test_a_control_that_cannot_be_is_refused(table, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        _ = runs.plan(tmp_path, 'data.text = "text.txt"', arm=[*STAGES, table]).arms


@pytest.mark.slow
def test_arms_share_their_kernels_and_a_checkpoint_keeps_those_that_it_began_with(tmp_path):
    study = own_study(
        tmp_path, **{"model.pictures": True}, arm=[{}, {"structure": {"conv*": "Pruned(0.5)"}}]
    )
    trial = study.trials(tmp_path / "out")[0]
    built = models.build(study.task, trial.arm, 0)
    assert type(built.layers[1]) is not keras.layers.Conv2D
    assert type(built.get_layer("wide")) is keras.layers.Dense  # No arm compresses it.

    stock = models.build(study.task, dataclasses.replace(trial.arm, globs=()), 0)
    trainer = Trainer(study.task, stock, trial.arm.training, 0, Replicas())
    progress = {"step": 0, "seconds": 0.0, "processor_seconds": 0.0, "history": [], "losses": []}
    checkpoints.save(trial.place / folder.CHECKPOINT, trainer, progress)  # as version 0.2 did
    trial.train(study.task, Replicas(), "")
    assert type(trial.trained_model().layers[1]) is keras.layers.Conv2D


@pytest.mark.slow
def test_a_model_that_cannot_ship_is_matched_by_its_size_in_keras(tmp_path):
    study = matching.matched(own_study(tmp_path, **{"model.ships": False}))
    pruned, control = (cp.report(models.at_end(study.task, a)).to_dict() for a in study.arms[1:])
    assert control["arms"][0]["stored_bytes"] == pytest.approx(
        pruned["arms"][0]["stored_bytes"], 0.05
    )


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    place = tmp_path_factory.mktemp("matched")
    own_study(place)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peers, "installed", lambda _: ["TFLite"])
        runs.run(place / "config.toml", "--out", place / "out")
    return place / "out"


@pytest.mark.slow
@pytest.mark.xdist_group("matched")
def test_a_control_has_its_arms_size_and_every_seed_is_shipped(out, exported):
    data, task = runs.report(out), own_study(out.parent).task
    files = {file["arm"]: file for file in data["shipped"]["files"]}
    (verdict,) = data["verdicts"]
    ratio = files["control"]["shipped_bytes"] / files["pruned"]["shipped_bytes"]
    assert verdict["cost_ratio"] == ratio == pytest.approx(1, abs=0.1)
    dense, pruned, control = data["arms"]
    assert verdict["difference"] == pytest.approx(
        pruned["metric"]["test"] - control["metric"]["test"]
    )
    assert dense["path"] == pruned["path"] == control["path"] and data["shipped"]["batch"] == 3
    sample = np.load(out / folder.SAMPLE)["arr_0"]
    for name, file in files.items():
        trained = [cp.load(folder.trial(out, name, seed) / folder.MODEL) for seed in (0, 1)]
        scores = [
            task.evaluate(exported(m, quantize="int8", sample=sample), "test") for m in trained
        ]
        found = [file["metric"]["test"], file["metric"]["test_spread"]]
        assert found == pytest.approx([statistics.fmean(scores), statistics.stdev(scores)], 1e-4)


@pytest.mark.slow
@pytest.mark.xdist_group("matched")
def test_a_resume_keeps_the_width_and_a_new_run_finds_it_again(out, tmp_path, monkeypatch):
    width = folder.record(out)["controls"]["control"]["width"]
    copy, config = shutil.copytree(out, tmp_path / "out"), out.parent / "config.toml"
    runs.hurry(monkeypatch)
    monkeypatch.setattr(widths, "closest", lambda *_: (10, 1.0))
    runs.run(config, "--out", copy, "--set", "seeds=[0, 1, 2]")
    assert runs.report(copy)["arms"][2]["definition"]["model"]["units"] == width != 10
    assert runs.report(copy)["verdicts"][0]["seeds"] == 3
    runs.run(config, "--out", copy, "--seed", 0, "--overwrite")
    assert runs.report(copy)["arms"][2]["width"] == "units = 10"


@pytest.mark.slow
@pytest.mark.xdist_group("matched")
def test_a_merge_keeps_the_verdict(out, tmp_path):
    cli.main(["report", str(out), str(out), "--out", str(tmp_path)])
    (merged,), (own,) = (runs.report(place)["verdicts"] for place in (tmp_path, out))
    assert merged | {"shipped_difference": None} == own | {"shipped_difference": None}


@pytest.mark.slow
@pytest.mark.xdist_group("matched")
def test_a_record_whose_control_is_damaged_is_named(out, tmp_path):
    record = json.loads((out / folder.RECORD).read_bytes())
    for change in [{"arm": "gone"}, {"width": 0}, {"by": "weight"}]:
        edited = record | {"controls": {"control": record["controls"]["control"] | change}}
        (tmp_path / folder.RECORD).write_text(json.dumps(edited))
        with pytest.raises(ValueError, match="run.json is damaged"):
            folder.record(tmp_path)
