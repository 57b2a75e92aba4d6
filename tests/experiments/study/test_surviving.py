"""However a run is stopped, the same command ends with the same bits as an unbroken run."""

import errno
import json
import resource
import signal
import time

import keras
import numpy as np
import pytest

from experiments import Task
from experiments.config.schema import Training
from experiments.study import checkpoints, folder
from experiments.study.checkpoints import TrialProgress
from experiments.study.replicas import Replicas
from experiments.study.trainer import Trainer
from tests.experiments import runs
from tests.helpers import assert_close

pytestmark = pytest.mark.xdist_group("surviving")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    place = tmp_path_factory.mktemp("unbroken")
    plan = runs.plan(place, runs.STATEFUL, checkpoint_seconds=600)
    plan.trials(place)[0].train(plan.task, Replicas(), "")
    return place


def assert_same(out, unbroken):
    assert_close(runs.weights(out, "pruned"), runs.weights(unbroken, "pruned"), 0)
    ours, theirs = (folder.result(each, "pruned", 0) for each in (out, unbroken))
    assert (ours["history"], ours["metric"]) == (theirs["history"], theirs["metric"])


def saved_step(out):
    try:
        with np.load(folder.trial(out, "pruned", 0) / folder.CHECKPOINT) as stored:
            return json.loads(str(stored["progress"]))["step"]
    except FileNotFoundError:
        return 0


def stop(config, out, after, number):
    process = runs.start(config, "--out", out)
    while saved_step(out) < after and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(number)
    errors = process.communicate(timeout=300)[1]
    assert folder.result(out, "pruned", 0) is None, errors
    return process.returncode, errors


@pytest.mark.slow
def test_a_run_that_is_killed_and_interrupted_resumes(unbroken, tmp_path):
    config, out = runs.write(tmp_path, runs.STATEFUL), tmp_path / "out"
    assert stop(config, out, 10, signal.SIGKILL)[0] == -signal.SIGKILL
    code, errors = stop(config, out, saved_step(out) + 10, signal.SIGINT)
    assert code == 130 and f"pruned is saved at step {saved_step(out)};" in errors
    process = runs.start(config, "--out", out)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and all("step" in line for line in errors.splitlines() if line)
    assert_same(out, unbroken)
    assert not list(out.rglob(".writing-*")) and not saved_step(out)


@pytest.mark.slow
def test_a_run_resumes_after_a_checkpoint_has_failed(unbroken, tmp_path, monkeypatch):
    plan, save = runs.plan(tmp_path, runs.STATEFUL), checkpoints.save

    def fills_the_disk(file, trainer, progress):
        if progress["step"] > 41:
            raise OSError(errno.ENOSPC, "full")
        save(file, trainer, progress)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(checkpoints, "save", fills_the_disk)
        plan.trials(tmp_path)[0].train(plan.task, Replicas(), "")
    assert saved_step(tmp_path) == 41
    plan.trials(tmp_path)[0].train(plan.task, Replicas(), "")
    assert_same(tmp_path, unbroken)


@pytest.mark.slow
def test_a_write_that_does_not_fit_ends_in_one_line(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    process = runs.start(
        runs.write(tmp_path, runs.STATEFUL), "--out", tmp_path / "out", limit=limit
    )
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1 and "Traceback" not in errors
    assert errors.endswith(
        "checkpoint.npz: File too large. What was saved is whole; "
        "make room, and repeat the command.\n"
    )
    assert not list(tmp_path.rglob(".writing-*"))


def test_overwrite_clears_all_but_the_same_run_left_unfinished(tmp_path):
    record, out = runs.plan(tmp_path, runs.STATEFUL).record(), tmp_path / "out"
    checkpoint = folder.trial(out, "pruned", 0) / folder.CHECKPOINT

    def survives(new):
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        checkpoint.touch()
        with folder.claimed(out, new, overwrite=True):
            return checkpoint.exists()

    assert not survives(record) and survives(record)
    (out / "report.json").touch()
    (out / "notes.txt").touch()
    assert not survives(record) and not survives(record | {"seeds": [1]})
    assert (out / "notes.txt").exists()


def test_weights_in_bfloat16_come_back_from_a_checkpoint(tmp_path):
    class Halved(Task):
        def model(self):
            return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype="bfloat16")])

    task, training = Halved(), Training(decay_every=1)
    saved, resumed = (Trainer(task, task.model(), training, 0, Replicas()) for _ in range(2))
    checkpoints.save(tmp_path / folder.CHECKPOINT, saved, vars(TrialProgress()))
    checkpoints.load(tmp_path / folder.CHECKPOINT, resumed)
    assert_close(resumed.model.get_weights(), saved.model.get_weights(), 0)
