"""That the benchmarks check and compare rightly. No test depends on a time."""

import importlib.util
from functools import partial

import numpy as np
import pytest

import compressproj as cp
from compressproj.reporting import timing
from experiments.benchmarks import (
    cases,
    frames,
    results,
    sequences,
    shipped,
    suite,
    tflite,
    transformers,
)
from experiments.benchmarks.contenders import Case, Contender, Job
from experiments.benchmarks.sequences import Workload as Task

needs_torch = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="it needs the extra 'torch'"
)
TASKS = [Task(3, 2, 16), Task(3, 2, 16, training=False), Task(3, 2, 16, cell="GRU")]


@pytest.mark.parametrize("task", TASKS, ids=str)
@pytest.mark.parametrize(
    "make",
    [
        partial(sequences.ours, structure=cp.Pruned(0.5)),
        sequences.in_keras,
        pytest.param(partial(sequences.in_torch, threads=1), marks=needs_torch),
    ],
    ids=["ours", "keras", "torch"],
)
def test_contenders_agree_with_float64(task, make):
    assert make(task).error() < 1e-5


def test_one_frame_agrees_with_float64():
    assert frames.ours(Task(1, 1, 16, training=False)).error() < 1e-5


@pytest.mark.parametrize(
    "make, tolerance",
    [
        (partial(shipped.ours, shipped.Calls(16, 3, 2), cp.Pruned(0.5)), 1e-5),
        (partial(shipped.in_onnx_runtime, shipped.Calls(16, 3, 2), False), 1e-5),
        (partial(shipped.in_onnx_runtime, shipped.Calls(64), True), 0.05),
        (partial(shipped.in_litert, shipped.Calls(16), False), 1e-5),
    ],
)
def test_shipped_models_agree_with_float64(make, tolerance, rt):
    assert make().error() < tolerance


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        partial(transformers.ours, steps=1, structure=cp.BlockDiagonal(2)),
        partial(transformers.in_onnx_runtime, steps=1),
        partial(transformers.in_onnx_runtime, steps=128),
        partial(transformers.frames_after, earlier=0),
        partial(transformers.frames_after, earlier=300),
        partial(transformers.whole, steps=20),
    ],
)
def test_shipped_transformers_agree_with_keras_call_after_call(make, rt):
    job = make(transformers.Transformer(blocks=1, width=64, heads=2, window=5))
    assert max(job.error(), job.error()) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("make", [tflite.exported, tflite.gathered])
def test_both_forms_of_a_sparse_matrix_in_tflite_agree_with_float64(make):
    assert make(1, cp.BlockSparse(0.9, (16, 16))).error() < 1e-5


def contender(name, seconds, value=1.0, **options):
    def call():
        return [np.array([value])]

    call.seconds = seconds
    return Contender(name, lambda: Job(call, lambda: [np.array([1.0])], 1.0), **options)


def test_ratios_are_against_the_best_peer(monkeypatch):
    monkeypatch.setattr(timing, "take_turn", lambda call, turn: [getattr(call, "seconds", 1)])
    contenders = [
        contender("slow", 8, baseline=True),
        contender("fast", 4, baseline=True),
        contender("ours", 2),
        contender("missing", 1, needs="no_such_package"),
    ]
    case = suite.measure(Case("case", "title", contenders), 2)
    assert [row["speedup"] for row in case["contenders"]] == [0.5, 1, 2]
    assert "against fast" in results.text(case) and "missing did not run" in results.text(case)


@pytest.mark.parametrize("value", [1.001, np.nan])
def test_a_wrong_result_is_not_timed(value):
    with pytest.raises(ValueError, match="ours is off by"):
        suite.measure(Case("case", "title", [contender("ours", 1, value)]), 1)


@pytest.mark.slow
def test_a_contender_in_a_process_of_its_own():
    case = cases.all_cases()["pinned-stream"]
    (row,) = suite.measure(Case(case.name, "", case.contenders[1:2]), 1)["contenders"]
    assert row["error"] < 1e-5 and row["calls"] >= 1


def test_a_job_that_runs_elsewhere_is_timed_there(monkeypatch):
    monkeypatch.setattr(timing, "take_turn", lambda call, turn: [1])
    job = contender("", 1).make()._replace(elsewhere=lambda turn: [0.25])
    case = Case("case", "title", [Contender("far", lambda: job, npm_project="A_FOLDER")])
    assert "A_FOLDER must name a folder" in suite.measure(case, 1)["absent"]["far"]
    monkeypatch.setenv("A_FOLDER", ".")
    assert suite.measure(case, 1)["contenders"][0]["call_ms"] == 250


def test_a_misspelt_case_is_named():
    with pytest.raises(ValueError, match="did you mean 'stream'"):
        suite.run(["straem"], 1, None)
