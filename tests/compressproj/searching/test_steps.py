"""The parts of the search: what it predicts, the steps that it plans, and how it trains."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.searching.costs import Layout, Workload
from compressproj.searching.data import Data
from compressproj.searching.fine_tuning import Tuner
from compressproj.searching.machine_profile import Profile
from compressproj.searching.matrix_forms import Estimator, Form
from compressproj.searching.moves import Move, Step, Stepper, Version
from compressproj.searching.search import State
from compressproj.structures.objective import Gram, Objective
from compressproj.training.teacher import Teacher
from tests.compressproj.searching import made_up
from tests.helpers import assert_close, normal, python, sparsity

pytestmark = pytest.mark.filterwarnings("ignore:compress:")
FORMS = [Form("blocks", 0.3), Form("runs", 0.25), Form("single", 0.2), Form("rank", 16)]
FORMS += [Form("codes", 3), Form("scaled", 4)]


def stepper(model, x, profile=None, batch=1):
    workload = Workload(profile and Profile(profile), batch, False)
    return Stepper(Version(model, Layout()), [tf.constant(x)], ["values"], workload, lambda: None)


@pytest.fixture(scope="module")
def text():
    keras.utils.set_random_seed(0)
    parts = [
        keras.layers.Embedding(20, 48, name="table"),
        keras.layers.GRU(64, return_sequences=True, name="gru"),
        keras.layers.Dense(32, name="head"),
    ]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *parts])
    return model, np.random.default_rng(0).integers(20, size=(40, 10), dtype="int32")


@pytest.mark.slow
def test_predicted_savings_in_bytes_are_those_of_the_file(text, rt):
    steps = stepper(*text)
    whole = len(RuntimeFile.of(text[0], quantize="int8").content)
    for move in [Move("gru", 32), *(Move("gru/recurrent_kernel", form) for form in FORMS)]:
        version = steps.take(Step([move], 0))
        saved = whole - len(RuntimeFile.of(version.model, quantize="int8").content)
        predicted = steps.costs.total(Layout()) - steps.costs.total(version.layout)
        assert predicted == pytest.approx(saved, rel=0.1), move


def test_predicted_time_counts_each_step_and_row_and_hardly_a_folded_embedding(text):
    costs = stepper(*text, made_up.profile(), batch=3).costs
    nanoseconds = {name: costs.of(name, Layout()) * 1e9 / (3 * 10) for name in costs.shapes()}
    assert nanoseconds["gru/recurrent_kernel"] == pytest.approx(64 * 192 + 3 * 64)
    assert nanoseconds["head/kernel"] == pytest.approx(64 * 32 + 32)
    assert nanoseconds["gru/kernel"] < 48 * 192 / 20
    unfolded = costs.of("gru/kernel", Layout({"table": 16}))
    assert unfolded * 1e9 / (3 * 10) == pytest.approx(16 * 192)


def test_a_step_saves_its_share_and_follows_the_machine_s_profile(rng):
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, name="only")])
    x, chosen = normal(rng, 500, 64), []
    for blocks in (0.3, 30):
        steps = stepper(model, x, made_up.profile(blocks))
        step = steps.plan(0.3, [], {})
        assert step.saving >= 0.3
        chosen.append(step.moves[0].value.pattern)
    assert chosen[0] == "blocks" != chosen[1]
    banned = [
        Move("only/kernel", Form(pattern, 64)) for pattern in ("rank", "blocks", "runs", "single")
    ]
    assert steps.plan(0.3, banned, {}) is None
    assert steps.plan(0.3, [], {chosen[1]: 1000}).moves[0].kind != chosen[1]


@pytest.mark.slow
def test_a_failed_step_is_not_planned_again_though_a_free_move_goes_with_it(text):
    steps = stepper(*text, made_up.profile())
    state, tried = State(steps.start, share=0.1), []
    for _ in range(4):
        tried.append(step := steps.plan(state.share, state.banned, {}))
        state.learn_from_failure(step)
    assert all(step.moves[0].name == "table" for step in tried)
    assert len({step.moves[-1] for step in tried}) == 4


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_an_estimate_from_some_columns_is_near_the_error_of_the_real_fit(form, rng):
    x, w = normal(rng, 2000, 64) @ (normal(rng, 64, 64) / 8 + np.eye(64)), normal(rng, 64, 512)
    objective, shape = Objective(w, Gram(x.T @ x / len(x)), np.ones(512)), cp.Shape(64, 512)
    structure = form.structure(shape)
    theta = structure.calibrated(structure.from_dense(w, shape), shape, objective)
    real = np.sum((x @ (structure.to_dense(theta, shape).numpy() - w)) ** 2) / len(x)
    assert Estimator(objective).error(form) == pytest.approx(real, rel=0.3)


@pytest.mark.medium
@pytest.mark.parametrize("scaled", [False, True])
def test_training_keeps_masks_moves_codes_and_can_be_taken_back(scaled, rng, monkeypatch):
    made_up.tick(monkeypatch, 1)
    model, x, evaluate = made_up.task(rng)
    small = cp.compress(model, {"hidden": cp.Clustered(4, scaled=scaled), "head": cp.Pruned(0.5)})
    start = evaluate(small)
    tuner = Tuner(small, Data(model, x, 0), Teacher(model, ["values"], 0), None)
    back, loss = tuner.snapshot(), tuner.loss()
    tuner.train(100, 0.03)
    tuned = tuner.tuned()
    assert evaluate(tuned) < start / 2 and evaluate(small) == start
    assert tuned.layers[0].structure == cp.Clustered(4, scaled=scaled)
    assert scaled or len(np.unique(tuned.layers[0].to_dense())) == 4
    assert not np.array_equal(*(m.layers[0].theta["kernel/codes"] for m in (small, tuned)))
    assert sparsity(tuned.layers[1].to_dense()) == 0.5
    back()
    assert tuner.loss() == loss
    assert_close(tuner.tuned()(x), small(x))


def test_models_are_compared_on_examples_that_they_do_not_train_on():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    data = Data(model, np.arange(300, dtype="float32")[:, None], 0)
    held_out = {*np.concatenate([batch.inputs for batch in data.fixed]).ravel()}
    trained = {*np.concatenate([next(data).inputs for _ in range(40)]).ravel()}
    assert len(held_out) == 30 and trained == {*range(300)} - held_out and data.passes >= 19


def test_perturbed_inputs_keep_their_padding_and_stay_among_the_batchs_values(rng):
    ports = [keras.Input((9,), dtype="int32"), keras.Input((9,))]
    model = keras.Model(ports, keras.layers.Embedding(50, 1)(ports[0])[..., 0] + ports[1])
    real = np.arange(9) < rng.integers(1, 10, (30, 1))
    data = Data(model, [rng.integers(1, 50, (30, 9)) * real, (1 + rng.random((30, 9))) * real], 0)
    batch = next(data)
    (ids, x), (new_ids, new_x) = (map(np.asarray, b.inputs) for b in (batch, data.perturbed(batch)))
    assert np.array_equal(new_ids == 0, ids == 0) and np.array_equal(new_x == 0, x == 0)
    assert 0 < np.mean(new_ids != ids) < 0.3 and np.isin(new_ids, ids).all()
    assert (new_x != x).any() and new_x[x != 0].min() >= 1 and new_x.max() <= 2


@pytest.mark.medium
def test_training_follows_the_targets_and_the_teacher_whatever_the_losss_units(rng, monkeypatch):
    made_up.tick(monkeypatch, 1)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.eye(2)])
    model.compile("sgd", lambda y, found: 1e-3 * (y[:, 0] - found[:, 0]) ** 2)  # of one output
    small, x = cp.compress(model, cp.Dense()), normal(rng, 4000, 2)
    small.set_weights([np.zeros((2, 2))])
    tuner = Tuner(small, Data(model, (x, 3 * x), 0), Teacher(model, ["values"], 0), model)
    tuner.train(60, 0.1)
    first, second = np.diag(tuner.tuned().get_weights()[0])
    assert first > 1.3 and second == pytest.approx(1, abs=0.3)


def test_codes_count_as_faster_only_where_a_profile_has_timed_them():
    profile, forms = made_up.profile(), [Form("scaled", 4), Form("codes", 3), Form("codes", 5)]
    assert [Profile(profile).product(form, 32, 64, 1) for form in forms] == pytest.approx(
        [2048e-9] * 3
    )
    halved = np.array(profile["products"]["dense"]["seconds"]) / 2
    profile["products"]["codes"] = {"densities": [1.0], "seconds": halved}
    found = [Profile(profile).product(form, 32, 64, 1) for form in forms]
    assert found == pytest.approx([1024e-9, 1024e-9, 2048e-9])


@pytest.mark.slow
def test_the_runtime_writes_a_profile_that_the_search_reads(rt, tmp_path):
    file = tmp_path / "profile.json"
    assert python("-m", "compressproj_runtime", "--profile", file).returncode == 0
    profile = Profile(file)
    assert all(0 < profile.product(form, 100, 300, 7) < np.inf for form in [Form(), *FORMS])
    file.write_text("notes")
    assert "other than a profile" in python("-m", "compressproj_runtime", "--profile", file).stderr
    assert file.read_text() == "notes"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_is_read_as_people_save_it(encoding, tmp_path):
    file = tmp_path / "profile.json"
    file.write_text(json.dumps(made_up.profile(), indent=1), encoding, newline="\r\n")
    assert Profile(file).product(Form(), 32, 64, 1) == pytest.approx(2048e-9)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": 2}, "upgrade compressproj"),
        ({"products": {}}, "it lacks 'dense'"),
        ({"weights": [1, 2]}, "not a whole profile"),
        ({"function_seconds": -1}, "not numbers above 0"),
    ],
)
def test_an_unfit_profile_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Profile(made_up.profile() | change)
