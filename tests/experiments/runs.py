"""Small data and configs for the tests of runs."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import compressproj as cp
from compressproj.reporting import plots, shipped, timing
from experiments import cli
from experiments.config import reading
from experiments.study import folder
from experiments.study.study import Study
from experiments.study.trial import Trial
from tests.helpers import ROOT

PROSE = "".join(f"Café {n % 7} serves {n % 5} teas.\n" for n in range(200))
PICTURE = {"svg": b"<svg/>", "pdf": b"%PDF"}

# All that a resumed run must get right: dropout, carried state, Adam, masks, regrowth, a mean.
STATEFUL = """
checkpoint_seconds = 0
data = {text = "text.txt", window = 6, carry_state = true}
model = {hidden = 8, dropout = 0.2}
training = {steps = 150, batch = 4, weight_decay = 0.01, clip_norm = 0.1, average_last = "90%"}
[[arm]]
train = false
[[arm]]
name = "pruned"
structure.lstm = "Pruned(Polynomial(0.7, end_step=90%, frequency=3), score=FirstOrder())"
structure.softmax = "Pruned(0.5, regrow=RigL(end_step=90%, frequency=7))"
"""


def write(place, config):
    (place / "text.txt").write_text(PROSE, "utf-8")
    (place / "config.toml").write_text(config, "utf-8")
    return place / "config.toml"


def plan(place, config, **overrides):
    return Study(reading.read(write(place, config), overrides), place, place)


def run(*arguments):
    cli.main(["run", *map(str, arguments)])


def start(*arguments, limit=None, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "experiments", "run", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=limit,
    )


def report(out):
    return json.loads((out / "report.json").read_text("utf-8"))


def weights(out, arm, seed=0):
    model = cp.load(folder.trial(out, arm, seed) / folder.MODEL)
    return [np.asarray(weight) for weight in model.weights]


def pictures(file, count=240):
    """Four classes, each with one bright quarter."""
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=count)
    quarters = np.kron(np.eye(4)[labels].reshape(-1, 2, 2), np.ones((1, 3, 3)))
    np.savez(
        file, x_train=np.uint8(150 * quarters + 100 * rng.random((count, 6, 6))), y_train=labels
    )


def hurry(monkeypatch):
    """Spares a command the seconds in which it would export and time its arms, and draw plots."""
    monkeypatch.setattr(timing, "interleaved", _untimed)
    monkeypatch.setattr(shipped, "measure", lambda *_, **__: {"files": [], "notes": []})
    monkeypatch.setattr(plots, "drawn", lambda arms, formats: {"Validation": PICTURE})


def _untimed(functions, *_, **__):
    return {key: timing.Timing.of([1]) for key in functions}


def stored_run(place):
    """A copy of a finished run with the arms dense and pruned, and the command that made it."""
    out = shutil.copytree(ROOT / "tests/stored/format-1/run", place / "out")
    return out, [write(place, (out / "config.toml").read_text()), "--out", out]


def contents(place):
    return {file: file.read_bytes() for file in place.rglob("*") if file.is_file()}


def forbid_training(monkeypatch):
    monkeypatch.setattr(Trial, "train", lambda *_: pytest.fail("It was trained again."))
