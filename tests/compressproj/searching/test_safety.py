"""`shrink` ruins no model, loses no work, and keeps to its time."""

import contextlib
import itertools
import math

import keras
import numpy as np
import pytest
from keras import layers

import compressproj as cp
from compressproj.core import deadline
from compressproj.searching import direction, moves, search
from compressproj.searching.clock import Clock
from compressproj.searching.data import Data
from compressproj.searching.matrix_forms import Estimator
from compressproj.structures import solving
from tests.compressproj.searching import made_up
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("rt")
QUIET = {"goal": "size", "verbose": False}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(search, "_HOPELESS", -1)  # No step is trained, which would take long.
    return made_up.tick(monkeypatch, 0.001)


def build():
    """The same weights each time, under new names."""
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((32,)), layers.Dense(96, "tanh"), layers.Dense(4)])


@pytest.fixture
def task(rng):
    model, x = build(), normal(rng, 128, 4) @ normal(rng, 4, 32) / 2
    wanted = model(x).numpy()

    def accuracy(other):
        return np.mean(np.argmax(other(x), -1) == wanted.argmax(-1))

    return model, x, accuracy


def faulty(function, faults):
    """`faults` are what to raise or return instead, by the number of the call."""
    calls = itertools.count(1)

    def evaluate(other):
        score = function(other)
        if isinstance(fault := faults.get(next(calls), score), BaseException):
            raise fault
        return fault

    return evaluate


def until(count, function, faults=()):
    return faulty(function, {count + 1: KeyboardInterrupt(), **dict(faults)})


def content(result, tmp_path):
    result.export(tmp_path / "result.cprt")
    return (tmp_path / "result.cprt").read_bytes()


def test_max_loss_must_be_given_and_one_that_allows_ruin_is_named(task):
    with pytest.raises(TypeError, match="max_loss"):
        cp.shrink(*task)
    with pytest.warns(UserWarning, match="max_loss=1 allows a ruined model"):
        cp.shrink(*task, max_loss=1, higher_is_better=True, minutes=1e-6, **QUIET)


@pytest.mark.medium
def test_an_accuracy_is_kept_without_higher_is_better(task, rt, tmp_path):
    model, x, accuracy = task
    result = cp.shrink(model, x, until(6, accuracy, {6: 0.5}), max_loss=0.05, **QUIET)
    assert result._history[-1]["lost"] == 0.5
    assert 1 - accuracy(rt.load(content(result, tmp_path))) == result.lost <= 0.05


@pytest.mark.parametrize("stated", [False, True])
def test_a_wrong_higher_is_better_is_refused_however_short_the_time(task, stated):
    model, x, accuracy = task
    evaluate = (lambda other: 1 - accuracy(other)) if stated else accuracy
    with pytest.raises(ValueError, match=f"so {'lower' if stated else 'higher'} is better"):
        cp.shrink(model, x, evaluate, max_loss=0.05, higher_is_better=stated, minutes=1e-6, **QUIET)


@pytest.mark.parametrize(
    "scores, again, wanted",
    [
        ([math.nan, math.nan, 9, 6], 5, False),
        ([-math.inf, 1], 5, True),
        ([5, 5.00001, 5, 5], 5, None),
        ([4.9, 7, 7, 7], 5, False),  # One damaged model is better by luck.
        ([4.8, 4.9, 4.7, 9], 5.2, False),  # Those three are within the noise.
    ],
)
def test_the_direction_is_what_the_clear_scores_agree_on(scores, again, wanted):
    is_noise = direction.noise_test(5, 5.2, lambda: again)
    assert direction.found(scores, 5, is_noise, None)[0] is wanted


def test_the_first_damage_is_worse_even_than_a_model_that_loses_to_guessing(rng):
    model, x = keras.Sequential([keras.Input((8,)), layers.Dense(1)]), normal(rng, 500, 8)
    y = 0.3 * model(x).numpy() + normal(rng, 500, 1)
    own, damaged = (np.mean((m(x) - y) ** 2) for m in (model, next(direction.damaged(model))))
    assert np.mean(y**2) < own < damaged / 3


def test_sensitivity_finds_the_direction_too(task):
    model, _, accuracy = task
    rows = cp.sensitivity(model, cp.LowRank(1), accuracy).rows
    assert [row["lost"] for row in rows] == [1 - row["quality"] for row in rows] != [0, 0]
    with pytest.raises(ValueError, match="higher is better"):
        cp.sensitivity(model, cp.LowRank(1), accuracy, higher_is_better=False)


@pytest.mark.parametrize(
    "for_files, stated, message",
    [(math.nan, True, "gives nan for the model's exported file"), (1, None, "cannot tell")],
)
def test_a_metric_that_says_nothing_of_files_is_refused(task, for_files, stated, message):
    model, x, accuracy = task

    def evaluate(other):
        return accuracy(other) * 0 + (1 if other is model else for_files)

    with pytest.raises(ValueError, match=message):
        cp.shrink(model, x, evaluate, max_loss=0.1, higher_is_better=stated, **QUIET)


@pytest.mark.medium
def test_a_test_is_tried_first_and_its_later_failure_loses_no_result(task):
    model, x, accuracy = task
    options = {"max_loss": 0.05, "higher_is_better": True} | QUIET
    with pytest.raises(ValueError, match="test cannot score an exported file"):
        cp.shrink(model, x, until(2, accuracy), test=lambda m: m.layers[1].units, **options)
    test = faulty(accuracy, dict.fromkeys([3, 4], OSError("unplugged")))
    with pytest.warns(UserWarning, match="unplugged"):
        result = cp.shrink(model, x, until(3, accuracy), test=test, **options)
    assert result.test_lost == math.inf and result.lost <= 0.05


@pytest.mark.slow
def test_an_error_or_nan_from_evaluate_costs_one_step(task, tmp_path):
    model, x, accuracy = task
    evaluate = until(7, accuracy, {2: OSError("early"), 5: OSError("late"), 7: math.nan})
    with pytest.warns(UserWarning) as shown:
        result = cp.shrink(model, x, evaluate, max_loss=0.05, higher_is_better=True, **QUIET)
    assert ["early" in str(each.message) for each in shown] == [True, False]
    first, passed, nan = result._history[:3]
    assert "OSError: late" in result.reason and nan["lost"] == math.inf
    assert len(content(result, tmp_path)) == passed["shipped_bytes"] < first["shipped_bytes"]


@pytest.mark.slow
def test_a_move_that_fails_is_left_out_and_the_others_go_on(task, monkeypatch):
    (model, x, accuracy), take, error = task, moves.Stepper.take, Estimator.error

    def take_no_codes(self, step):
        if any(move.kind == "codes" for move in step.moves):
            raise np.linalg.LinAlgError("no convergence")
        return take(self, step)

    monkeypatch.setattr(moves.Stepper, "take", take_no_codes)
    monkeypatch.setattr(
        Estimator, "error", lambda self, form: error(self, form) / (len(self._whole.target) != 96)
    )
    with pytest.warns(UserWarning) as shown:
        result = cp.shrink(
            model, x, until(4, accuracy), max_loss=0.2, higher_is_better=True, **QUIET
        )
    messages = [str(each.message) for each in shown]
    assert sum("no convergence" in m for m in messages) == 1 and "survey of" in messages[0]
    assert "as given" not in result.reason


def test_data_goes_on_after_an_error(task):
    model, x, _ = task

    def batches():
        yield from [x] * 9
        raise OSError

    data = Data(model, batches(), 0)
    with pytest.raises(OSError):
        data.sample()
    assert_close(next(data).inputs, x, 0)


@pytest.mark.slow
def test_a_resume_of_the_model_built_again_gives_what_the_folder_holds(task, tmp_path):
    model, x, accuracy = task
    options = {"max_loss": 0.2, "folder": tmp_path / "search"} | QUIET
    first = cp.shrink(model, x, until(5, accuracy), **options)
    assert "as given" not in first.reason
    noisy = until(5, accuracy, {2: 0.7})
    for evaluate in (until(0, accuracy), until(2, accuracy), noisy):
        again = cp.shrink(rebuilt := build(), x, evaluate, **options)
        assert content(again, tmp_path) == content(first, tmp_path) and again.lost == first.lost
        assert [lr.name for lr in again.model.layers] == [lr.name for lr in rebuilt.layers]
        assert_close(again.model(x), first.model(x), 0)
    further = cp.shrink(build(), x, until(3, accuracy), **options)
    assert [row["change"] == "resumed" for row in further._history[-2:]] == [True, False]
    with pytest.raises(ValueError, match="higher_is_better=True, but"):
        cp.shrink(model, x, lambda other: -accuracy(other), **options)
    with pytest.raises(ValueError, match="give the same evaluate"):
        cp.shrink(model, x, lambda other: accuracy(other) - 0.5 * (other is not model), **options)


@pytest.mark.parametrize("slow", ["evaluate", "fit"])
def test_minutes_hold_when_one_kind_of_work_is_slow(task, slow, clock, monkeypatch):
    model, x, accuracy = task
    alternating = solving.alternating

    def slowly(function, seconds):
        def slowed(argument):
            clock.now += seconds
            return function(argument)

        return slowed

    if slow == "fit":  # One fit would take longer than the whole search.
        monkeypatch.setattr(solving, "alternating", lambda o, near: alternating(o, slowly(near, 6)))
    evaluate = slowly(accuracy, 25 if slow == "evaluate" else 0)
    result = cp.shrink(model, x, evaluate, max_loss=0.05, minutes=1, **QUIET)
    assert 45 < clock.now <= 60 and "time ran out" in result.reason and result.lost <= 0.05


def test_the_clock_sets_time_aside_for_a_check_and_the_test(clock):
    timer, done = Clock(100), []
    for work, seconds in {"check": 10, "test": 10}.items():
        with timer.timing(work):
            clock.now += seconds
    with contextlib.suppress(deadline.OutOfTime), timer.doing("step"):
        while True:
            deadline.check()
            clock.now += 5
            done.append(clock.now)
    assert done[-1] == pytest.approx(65, abs=0.1)  # Of 97 s, 15 are left for each.
