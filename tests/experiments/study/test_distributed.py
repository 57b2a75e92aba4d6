"""Real processes, on loopback."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from experiments.study import folder
from experiments.study.replicas import Replicas, is_chief
from tests.experiments import runs
from tests.helpers import ROOT, assert_close

# Without dropout, whose draws depend on how a batch is shared out.
CONFIG = runs.STATEFUL.replace("dropout = 0.2", "dropout = 0").replace("150", "30")

# All processes must take the width that the chief found.
CONTROL = '[[arm]]\nname = "control of pruned"\nmatch = "pruned"\nby = "size"\nsteps = 2\n'

LONG = CONFIG.replace("seconds = 0", "seconds = 9999").replace(
    "steps = 30", "steps = 99999, validate_every = 20"
)

WORKER = """
import sys
import numpy as np
from experiments import cli
from experiments.study.trainer import Trainer

step, trainers = Trainer.step, []
Trainer.step = lambda self, batch: trainers.append(self) or step(self, batch)
cli.main(["run", *sys.argv[2:]])
np.savez(sys.argv[1], **trainers[0].state())
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    place = tmp_path_factory.mktemp("alone")
    plan = runs.plan(place, CONFIG)
    plan.trials(place)[0].train(plan.task, Replicas(), "")
    return runs.weights(place, "pruned")


def start_workers(place, config):
    cluster = [f"127.0.0.1:{port}" for port in free_ports(2)]
    return [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, place / f"{i}.npz", config, "--out", place / "out"],
            cwd=ROOT,
            env=os.environ
            | {
                "TF_CONFIG": json.dumps(
                    {"cluster": {"worker": cluster}, "task": {"type": "worker", "index": i}}
                )
            },
        )
        for i in range(2)
    ]


def assert_control_has_its_width(out):
    width = folder.record(out)["controls"]["control of pruned"]["width"]
    assert runs.weights(out, "control of pruned")[0].shape[1] == width < 8


def assert_signal_saves(processes, out):
    """Once training is under way. The config must have no checkpoint due for long."""
    place = folder.trial(out, "pruned", 0)
    try:
        while sum(file.stat().st_size for file in place.glob(folder.EVENTS)) < 400:
            assert all(process.poll() is None for process in processes)
            time.sleep(0.05)
        for process in processes:
            process.terminate()
        assert [process.wait(200) for process in processes] == [130] * len(processes)
    finally:
        for process in processes:
            process.kill()
    with np.load(place / folder.CHECKPOINT) as stored:
        assert json.loads(str(stored["progress"]))["step"] > 0


@pytest.mark.slow
def test_workers_that_all_get_a_signal_save_their_last_step(tmp_path):
    assert_signal_saves(start_workers(tmp_path, runs.write(tmp_path, LONG)), tmp_path / "out")


@pytest.mark.slow
def test_two_workers_end_with_the_weights_and_masks_of_one(alone, tmp_path):
    workers = start_workers(tmp_path, runs.write(tmp_path, CONFIG + CONTROL))
    try:
        assert [worker.wait(400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert_close(*(dict(np.load(tmp_path / f"{i}.npz")) for i in range(2)), 0)
    assert_close(runs.weights(tmp_path / "out", "pruned"), alone, 1e-3)
    assert_control_has_its_width(tmp_path / "out")


@pytest.mark.slow
def test_mirrored_replicas_do_too(alone, tmp_path):
    unfinished = 'structure = "LowRank(2, hand_over=HandOver(end_step=9))"'
    config = runs.write(tmp_path, CONFIG + '[[arm]]\nname = "short"\nsteps = 2\n' + unfinished)
    process = runs.start(config, "--mirrored", 2, "--out", tmp_path / "out")
    errors = process.communicate(timeout=400)[1]
    assert process.returncode == 0 and all(
        "step" in line for line in errors.splitlines() if line
    ), errors
    assert_close(runs.weights(tmp_path / "out", "pruned"), alone, 1e-3)
    assert any("short: The hand-over" in flag for flag in runs.report(tmp_path / "out")["flags"])


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"cluster": {"worker": ["a"]}, "task": {"type": "worker", "index": 1}}']
)
def test_a_bad_tf_config_is_refused(text, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match="Cannot use TF_CONFIG"):
        is_chief()


@pytest.fixture
def ray_cluster(tmp_path):
    pytest.importorskip("ray")
    # Without this file, Ray asks the clouds' metadata services where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
    }
    (port,) = free_ports(1)
    options = ["--head", "--block", f"--port={port}", "--num-cpus=2", "--include-dashboard=false"]
    head = subprocess.Popen(
        [
            Path(sys.executable).with_name("ray"),
            "start",
            *options,
            "--object-store-memory=100000000",
        ],
        env=os.environ | environment | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        assert any("--block" in line for line in head.stdout)
        yield f"127.0.0.1:{port}", environment
    finally:
        head.terminate()
        time.sleep(2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(head.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_sweep_over_ray_gives_what_one_process_does(alone, ray_cluster, tmp_path):
    address, environment = ray_cluster
    config = runs.write(
        tmp_path,
        CONFIG + CONTROL + '[[arm]]\nname = "more"\nbranch = "pruned"\nsteps = 2\nbatch = 2\n',
    )
    process = runs.start(
        config, "--set=seeds=[0, 1]", "--ray", address, "--out", tmp_path / "out", **environment
    )
    errors = process.communicate(timeout=500)[1]
    assert process.returncode == 0, errors
    assert_close(runs.weights(tmp_path / "out", "pruned"), alone, 1e-3)
    results = [
        folder.result(tmp_path / "out", arm, seed) for arm in ("pruned", "more") for seed in (0, 1)
    ]
    assert all(result["metric"] and result["machine"]["threads"] == 1 for result in results)
    assert_control_has_its_width(tmp_path / "out")


@pytest.mark.slow
def test_a_signal_reaches_the_trials_on_ray(ray_cluster, tmp_path):
    (address, environment), out = ray_cluster, tmp_path / "out"
    process = runs.start(runs.write(tmp_path, LONG), "--ray", address, "--out", out, **environment)
    assert_signal_saves([process], out)
