"""A damaged or missing file of a run is named, and nothing is recorded or lost because of it."""

import copy
import functools
import json
import operator
import shutil

import numpy as np
import pytest

from experiments import cli
from experiments.study import checkpoints, folder, models, stored
from experiments.study.replicas import Replicas
from experiments.study.trainer import Trainer
from tests.experiments import runs

DAMAGE = {
    "missing": None,
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "garbage": lambda data: np.random.default_rng(0).bytes(len(data)),
    "a hole": lambda data: data[: len(data) // 3] + b"\xff" * 40 + data[len(data) // 3 + 40 :],
    "a list": lambda data: b"[]",
}
DENSE, PRUNED = (f"arms/{arm}/seed-0/" for arm in ("dense-d6a98598", "pruned-0fedead8"))
BRANCH = (
    '--set=arm=[{}, {name="pruned", structure="Pruned(OneShot(0.5, 2))"}, '
    '{name="after", branch="dense"}]'
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    runs.hurry(monkeypatch)
    monkeypatch.setattr(models, "check", lambda *_: None)  # It would build a model each time.
    return runs.stored_run(tmp_path)


def damaged(file):
    """Damages the file in each way in turn, and then restores it."""
    whole = file.read_bytes()
    for kind, damage in DAMAGE.items():
        file.unlink() if damage is None else file.write_bytes(damage(whole))
        yield kind
    file.write_bytes(whole)


def refusal(*command):
    with pytest.raises(SystemExit) as ended:
        cli.main([*map(str, command)])
    assert "\n" not in ended.value.code
    return ended.value.code


@pytest.mark.parametrize(
    "name",
    ["run.json", DENSE + "result.json", DENSE + "model.keras", PRUNED + "trainable.keras"],
)
def test_a_run_names_the_file_before_it_trains_a_branch(name, run, monkeypatch):
    out, command = run
    runs.forbid_training(monkeypatch)
    for kind in damaged(out / name):
        if (name, kind) != (DENSE + "result.json", "missing"):  # That seed is trained again.
            before = runs.contents(out)
            assert str(out / name) in refusal("run", *command, BRANCH), kind
            assert runs.contents(out) == before | {out / ".lock": b""}


@pytest.mark.parametrize(
    "name", ["run.json", "sample.npz", PRUNED + "result.json", PRUNED + "model.keras"]
)
def test_a_merge_names_the_file(name, run):
    out, _ = run
    for kind in damaged(out / name):
        message = refusal("report", out, out)
        assert str(out) in message and name in message, kind


def test_a_report_names_the_file(run):
    out, _ = run
    for kind in damaged(out / "report.json"):
        assert "report.json" in refusal("report", out), kind
    file = out / "report.json"
    file.write_text(file.read_text().replace('"step"', '"stop"'))
    assert "report.json" in refusal("report", out, "--out", out / "again")


@pytest.mark.parametrize("arrays", [[], [np.array(["text"])], [np.zeros(2), np.zeros(2)]], ids=len)
def test_a_sample_that_does_not_fit_the_model_is_named(arrays, run):
    out, _ = run
    np.savez(out / folder.SAMPLE, *arrays)
    assert "sample.npz is damaged (the model does not run" in refusal("report", out, out)


def edits(data, path=()):
    """`data` without each key in turn, and with a value of another type under each."""
    inner = functools.reduce(operator.getitem, path, data)
    for key in inner if isinstance(inner, dict) else range(len(inner[:1])):
        for replaced in (False, True) if isinstance(inner, dict) else (True,):
            edited = copy.deepcopy(data)
            holder = functools.reduce(operator.getitem, path, edited)
            holder.pop(key)
            if replaced and isinstance(inner, dict):
                holder[key] = [[]]
            elif replaced:
                holder.insert(key, [[]])
            yield ".".join(map(str, (*path, key))), edited
        if isinstance(inner[key], dict | list):
            yield from edits(data, (*path, key))


def test_each_key_of_a_result_is_checked(run):
    out, _ = run
    file = out / PRUNED / folder.RESULT
    whole = json.loads(file.read_bytes())
    others = [whole | change for change in ({"metric": None}, {"seed": 1}, {"history": []})]
    for edited in [*others, *(e for key, e in edits(whole) if not key.startswith("machine."))]:
        file.write_text(json.dumps(edited))
        with pytest.raises(ValueError, match="result.json is damaged"):
            folder.result(out, "pruned", 0)


@pytest.mark.slow
def test_each_key_of_a_record_is_checked_or_has_no_effect(run):
    out, (config, *_) = run
    new, file = runs.plan(out.parent, config.read_text()).record(), out / folder.RECORD
    accepted = set()
    for key, edited in edits(json.loads(file.read_bytes())):
        file.write_text(json.dumps(edited))
        try:
            with folder.claimed(out, new, overwrite=False):
                accepted.add(key)
        except ValueError as error:
            assert "run.json" in str(error), key
    described = (
        "config",
        "machine",
        "task_sha256",
        "data.",
        "arms.dense.model.",
        "arms.pruned.model.",
    )
    assert all(key.startswith(described) for key in accepted) and "data.sha256" not in accepted


def test_a_record_that_lacks_a_key_is_named_with_it(run):
    out, command = run
    file = out / folder.RECORD
    file.write_text(file.read_text().replace('"sha256"', '"other"'))
    assert "run.json is damaged (it lacks data.sha256)" in refusal("run", *command)


def test_a_damaged_record_costs_an_interrupted_overwrite_nothing(run):
    out, (config, *_) = run
    new = runs.plan(out.parent, config.read_text()).record()
    with pytest.raises(KeyboardInterrupt), folder.claimed(out, new, overwrite=False):
        raise KeyboardInterrupt
    for _ in damaged(out / folder.RECORD):
        with pytest.raises(ValueError, match="run.json is"), folder.claimed(out, new, True):
            pass
    assert folder.result(out, "dense", 0)["metric"]


def test_a_damaged_checkpoint_is_named(run):
    out, (config, *_) = run
    plan, file = runs.plan(out.parent, config.read_text()), out / folder.CHECKPOINT
    arm = plan.arms[1]
    trainer = Trainer(plan.task, models.build(plan.task, arm, 0), arm.training, 0, Replicas())

    def assert_named():
        with pytest.raises(ValueError, match="checkpoint.npz is .*remove it"):
            checkpoints.load(file, trainer)

    for _ in damaged(file):
        assert_named()
    assert checkpoints.load(file, trainer).step == 3
    with np.load(file) as archive:
        arrays = dict(archive)
    progress = json.loads(str(arrays["progress"]))
    for edited in [progress | {"step": 4}, *(edited for _, edited in edits(progress))]:
        np.savez(file, **arrays | {"progress": json.dumps(edited)})
        assert_named()
    for key, array in arrays.items():
        for change in [{}, {key: np.full(array.shape, "1")}, {key: np.zeros((*array.shape, 2))}]:
            np.savez(file, **{k: v for k, v in arrays.items() if k != key} | change)
            assert_named()


def test_a_model_that_the_command_can_do_without_is_named_too(run, capsys):
    out, (config, *_) = run
    trial = runs.plan(out.parent, config.read_text()).trials(out)[0]
    (trial.place / folder.MODEL).unlink()
    trial.check(needed=False)
    assert "model.keras is missing" in capsys.readouterr().err
    (trial.place / folder.RESULT).unlink()
    trial.check(needed=True)
    assert "has no result.json" in capsys.readouterr().err and not trial.finished


def test_a_branch_counts_as_diverged_only_if_its_parent_did(run):
    out, (config, *_) = run
    plan = runs.plan(out.parent, config.read_text(), arm=[{}, {"name": "after", "branch": "dense"}])
    parent, branch = plan.trials(out)
    failed = folder.result(out, "dense", 0) | {"metric": None, "notes": ["failed."]}
    stored.write_json(branch.place / folder.RESULT, failed | {"history": []})
    assert not branch.finished
    shutil.rmtree(parent.place)
    stored.write_json(parent.place / folder.RESULT, failed)
    assert branch.finished and branch.diverged


@pytest.mark.slow
def test_a_branch_trains_once_its_parents_model_is_back(run):
    out, command = run
    for _ in damaged(out / DENSE / folder.MODEL):
        refusal("run", *command, BRANCH)
    (out / folder.SAMPLE).write_bytes(b"")
    (out / "report.json").write_bytes(b"")
    runs.run(*command, BRANCH)
    dense, _, after = runs.report(out)["arms"]
    assert not after["diverged"] and after["metric"]["test"] < dense["metric"]["test"]
    cli.main(["report", str(out), str(out)])
