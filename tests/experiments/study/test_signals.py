"""A signal in any phase of a run ends it with one line, and costs no step."""

import itertools
import os
import signal
import time

import pytest

import compressproj as cp
from compressproj.reporting import timing
from compressproj.reporting.report import Report
from experiments import stopping
from experiments.study import checkpoints, folder, models, stored
from experiments.study.replicas import Replicas
from experiments.study.trainer import Trainer
from experiments.tasks.images import Images
from experiments.tasks.language import Language
from tests.experiments import runs
from tests.helpers import assert_close


def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_a_signal_waits_until_it_is_safe(number):
    before, reached = signal.getsignal(number), []
    with pytest.raises(KeyboardInterrupt), stopping.deferred():
        send(number)
        reached.append("safe")
        with stopping.allowed():
            reached.append("long work")
    assert reached == ["safe"] and signal.getsignal(number) == before and not stopping.asked()


@pytest.mark.parametrize("pause, waits", [(0.001, True), (1, False)])
def test_a_second_signal_stops_at_once_unless_it_is_an_echo(pause, waits, monkeypatch):
    reached = False
    with pytest.raises(KeyboardInterrupt), stopping.deferred(), monkeypatch.context() as patch:
        for now in (0, pause):
            patch.setattr(time, "monotonic", now.__float__)
            send()
        reached = True
    assert reached == waits


@pytest.mark.parametrize("handler, stops", [(signal.SIG_DFL, True), (signal.SIG_IGN, False)])
def test_a_closed_terminal_stops_a_command_unless_it_is_under_nohup(handler, stops):
    before, stopped = signal.signal(signal.SIGHUP, handler), False
    try:
        with stopping.handled():
            send(signal.SIGHUP)
    except KeyboardInterrupt:
        stopped = True
    finally:
        signal.signal(signal.SIGHUP, before)
    assert stopped == stops


@pytest.mark.medium
def test_a_signal_in_the_final_evaluation_leaves_the_last_step(tmp_path, monkeypatch):
    runs.pictures(tmp_path / "a.npz")
    config = "task = 'images'\ndata.images = 'a.npz'\nmodel.hidden = 3\ntraining.steps = 3"
    plan = runs.plan(tmp_path, config, arm=[{}])
    (trial,) = plan.trials(tmp_path)

    def stop():
        send()
        pytest.fail("It went on.")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step 3"):
        patch.setattr(Images, "evaluate", preceded(Images.evaluate, stop, 2))
        trial.train(plan.task, Replicas(), "")
    monkeypatch.delattr(Trainer, "step")
    trial.train(plan.task, Replicas(), "")
    assert [point["step"] for point in folder.result(tmp_path, "dense", 0)["history"]] == [
        0,
        1,
        2,
        3,
    ]


# Each phase, by a function that runs in it, and which of its calls gets the signal.
PHASES = [
    ("reading", Language, "facts", 1),
    ("recording", stored, "write_json", 1),
    ("building", models, "build", 1),
    ("validation at step 0", Language, "evaluate", 1),
    ("a step", Trainer, "step", 2),
    ("validation", Language, "evaluate", 1),
    ("a fault of the data", Language, "batch", 2),
    ("the last checkpoint", checkpoints, "save", 1),
    ("the final evaluation", Language, "evaluate", 2),
    ("saving", cp, "save", 2),
    ("timing", timing, "interleaved", 1),
    ("the report", Report, "write", 1),
]


def preceded(function, action, count):
    """Takes the action before the call of that number."""
    calls = itertools.count(1)

    def wrapped(*given, **options):
        if next(calls) == count:
            action()
        return function(*given, **options)

    return wrapped


def lose_the_data():
    raise OSError("The disk is gone.")


@pytest.mark.slow
def test_a_run_that_is_stopped_in_each_phase_ends_as_an_unbroken_one(tmp_path, monkeypatch, capsys):
    runs.hurry(monkeypatch)
    config = runs.STATEFUL.replace("steps = 150", "steps = 8, validate_every = 4")
    plan, out = (
        runs.plan(tmp_path, config.replace("seconds = 0", "seconds = 600")),
        tmp_path / "out",
    )
    plan.trials(tmp_path)[0].train(plan.task, Replicas(), "")
    command, step, steps = [tmp_path / "config.toml", "--out", out, "--overwrite"], Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda *given: steps.append(1) or step(*given))
    for phase, owner, name, count in PHASES:
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130|is gone"):
            stop = lose_the_data if phase == "a fault of the data" else send
            patch.setattr(owner, name, preceded(getattr(owner, name), stop, count))
            runs.run(*command)
        assert not list(out.rglob(".writing-*")), phase
    runs.run(*command)
    assert len(steps) == 8 and "pruned is saved at step 4;" in capsys.readouterr().err
    assert_close(runs.weights(out, "pruned"), runs.weights(tmp_path, "pruned"), 0)
    ours, unbroken = (folder.result(each, "pruned", 0) for each in (out, tmp_path))
    assert (ours["history"], ours["metric"]) == (unbroken["history"], unbroken["metric"])
