import contextlib
import itertools
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.reporting import timing
from tests import zoo
from tests.helpers import normal

pytestmark = pytest.mark.filterwarnings("ignore:compress:")
STRUCTURES = [cp.Pruned(0.5), cp.Pruned(0.9), cp.BlockDiagonal(4)]


@pytest.fixture
def study(rng, monkeypatch, library):
    monkeypatch.setattr(timing, "take_turn", lambda f, turn: [0.001 if f.is_native() else 0.004])
    names = {"a": 32, "b": 64, "c": 6}
    model = keras.Sequential(
        [keras.Input((32,)), *(keras.layers.Dense(n, name=k) for k, n in names.items())]
    )
    x = normal(rng, 16, 32)

    def evaluate(other):
        return np.mean((other(x) - model(x)) ** 2)

    return model, evaluate, cp.sensitivity(model, STRUCTURES, evaluate, sample=x)


def size(model):
    return cp.report(model).to_dict()["arms"][0]["stored_bytes"]


@pytest.mark.medium
def test_each_row_is_one_layer_compressed_alone(study):
    model, evaluate, table = study
    assert len(table.rows) == 8 and "BlockDiagonal(4) leaves c as it is" in str(table)
    for row in table.rows:
        small = cp.compress(model, {row["layer"]: row["structure"]})
        expected = [evaluate(small), size(model) - size(small), 3]
        assert [row["lost"], row["saved_bytes"], row["saved_ms"]] == pytest.approx(
            expected, rel=1e-4
        )


@pytest.mark.medium
def test_a_plan_meets_its_budget_and_loses_least(study):
    model, _, table = study
    budget, options = (
        size(model) / 2,
        [[None, *(r for r in table.rows if r["layer"] == n)] for n in "abc"],
    )
    choices = [list(filter(None, rows)) for rows in itertools.product(*options)]
    fitting = [rows for rows in choices if sum(r["saved_bytes"] for r in rows) >= budget]
    best = min(fitting, key=lambda rows: sum(r["lost"] for r in rows))
    assert table.plan(max_bytes=budget) == {r["layer"]: r["structure"] for r in best}
    assert size(cp.compress(model, table.plan(max_bytes=budget))) <= budget
    assert len(table.plan(max_ms=2)) == 1 and table.plan(max_bytes=1e9) == {}
    with pytest.raises(ValueError, match="reach at best"):
        table.plan(max_bytes=10)


def stack(count):
    layers = [keras.layers.Dense(8, "tanh", name=f"dense_{i}") for i in range(count)]
    return keras.Sequential([keras.Input((8,)), *layers])


def assert_like_whole_copies(model, evaluate, structure=STRUCTURES[0], **options):
    table = cp.sensitivity(model, [structure], evaluate, **options)
    assert table.rows
    for row in table.rows:
        small = cp.freeze(cp.compress(model, {row["layer"]: structure}))
        assert row["quality"] == pytest.approx(evaluate(small), rel=1e-4), row["layer"]
        assert row["saved_bytes"] == size(model) - size(small)
    return table


def distance_from(model, x, run=lambda model, x: model(x)):
    expected = np.asarray(model(x))
    return lambda other: np.mean((np.asarray(run(other, x)) - expected) ** 2)


def all_slow_but(names, *quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in names]


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.MAKERS)
def test_trials_equal_whole_copies_in_models_of_every_make(name, monkeypatch):
    monkeypatch.setattr(timing, "take_turn", lambda function, turn: [0.001])
    model, x = zoo.build(name)
    table = assert_like_whole_copies(model, distance_from(model, x), sample=x)
    assert all(row["saved_ms"] == 0 and row["lost"] > 0 for row in table.rows)


class Sharing(keras.layers.Layer):
    def __init__(self, kernel, **options):
        super().__init__(**options)
        self.kernel = kernel

    def call(self, x):
        return keras.ops.matmul(x, self.kernel)


def test_a_matrix_that_two_layers_hold_is_compressed_in_both(rng):
    first = Sharing(keras.Variable(normal(rng, 8, 8), name="kernel"), name="first")
    model = keras.Sequential([keras.Input((8,)), first, Sharing(first.kernel, name="second")])
    assert len(assert_like_whole_copies(model, distance_from(model, normal(rng, 4, 8))).rows) == 1


def test_a_layer_alone_serves_as_the_model(rng):
    layer = stack(1).layers[0]
    assert_like_whole_copies(layer, distance_from(layer, normal(rng, 4, 8)))


def evaluated(model, x):
    model.compile("sgd", "mse", metrics=["mae"])
    losses = model.evaluate(x, x, verbose=0)
    assert len(losses) == 2
    return losses[0]


def trained(model, x):
    model.compile("sgd", "mse")
    model.train_on_batch(x, x)
    return model(x)


def through_features(model, x):
    return keras.Model(model.input, model.get_layer("dense_2").output)(x)


def through_a_file(model, x):
    with tempfile.TemporaryDirectory() as folder:
        cp.save(model, f"{folder}/a.keras")
        return cp.load(f"{folder}/a.keras")(x)


traced = tf.function(lambda model, x: model(x))
RUNS = {
    "predict": lambda model, x: model.predict_on_batch(x),
    "evaluate": evaluated,
    "train": trained,
    "a trace of the model": traced,
    "a trace of a part": lambda model, x: model.layers[1](traced(model.layers[0], x)),
    "predict on a part": lambda model, x: model.layers[1](model.layers[0].predict_on_batch(x)),
    "a model of its layers": through_features,
    "a file": through_a_file,
}


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_no_trial_meets_what_an_earlier_one_left(run, rng):
    x = keras.Input((8,))
    model = keras.Model(x, keras.layers.Dense(8, name="dense_2")(stack(2)(x)))
    model = keras.Sequential(model.layers) if "part" in run else model
    assert_like_whole_copies(model, distance_from(model, normal(rng, 4, 8), RUNS[run]))


class TracedBlock(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = keras.layers.Dense(8)

    def build(self, shape):
        self.dense.build(shape)

    @tf.function
    def call(self, x):
        return self.dense(x)


@pytest.mark.slow
def test_a_layer_that_traces_itself_does_not_hide_its_compression(rng):
    model = keras.Sequential([keras.Input((8,)), TracedBlock()])
    assert_like_whole_copies(model, distance_from(model, normal(rng, 4, 8)))


@pytest.mark.slow
def test_a_trial_of_attention_can_be_saved_and_loaded():
    model, x = zoo.build("attention")
    assert_like_whole_copies(model, distance_from(model, x, through_a_file))


@pytest.mark.slow
def test_models_that_evaluate_keeps_stay_as_they_were_tried(rng):
    model, kept = stack(2), []
    distance = distance_from(model, normal(rng, 4, 8))
    table = cp.sensitivity(model, "LowRank(1)", lambda m: kept.append(m) or distance(m))
    assert list(map(distance, kept)) == [0, *(row["quality"] for row in table.rows)]


@pytest.mark.parametrize("failing", all_slow_but([0, 1, None], 1))
def test_the_users_model_never_changes(failing, rng, monkeypatch):
    monkeypatch.setattr(timing, "take_turn", lambda function, turn: [0.001])
    rnn = keras.layers.RNN(zoo.OwnCell(), return_sequences=True, stateful=True)
    model = keras.Sequential([keras.Input((2, 8), 1), rnn, keras.layers.BatchNormalization()])
    x, calls = normal(rng, 1, 2, 8), itertools.count()
    model(x)
    before, starts = [v.numpy() for v in (*model.variables, *rnn.states)], []

    def evaluate(other):
        starts.append([v.numpy() for v in (*other.layers[1].variables, *other.layers[0].states)])
        other.compile(loss="mse")
        other(x, training=True)
        other.set_weights([0 * weight for weight in other.get_weights()])
        if next(calls) == failing:
            raise KeyboardInterrupt
        return 1

    with contextlib.nullcontext() if failing is None else pytest.raises(KeyboardInterrupt):
        cp.sensitivity(model, [cp.LowRank(1), cp.LowRank(2)], evaluate, sample=x)
    np.testing.assert_equal([v.numpy() for v in (*model.variables, *rnn.states)], before)
    np.testing.assert_equal(starts, [before[-5:]] * len(starts))
    assert not model.compiled and type(model.layers[0]) is keras.layers.RNN


def test_two_layers_of_one_name_are_refused():
    model = keras.layers.Layer()
    model.parts = [stack(1).layers[0], stack(1).layers[0]]
    with pytest.raises(ValueError, match="two layers 'dense_0' apart; rename"):
        cp.sensitivity(model, cp.LowRank(2), lambda _: 0)


def test_by_matrix_each_row_is_one_matrix_compressed_alone(rng):
    model = keras.Sequential([keras.Input((4, 8)), keras.layers.GRU(8, name="gru")])
    table = assert_like_whole_copies(model, distance_from(model, normal(rng, 3, 4, 8)), by="matrix")
    assert [row["layer"] for row in table.rows] == ["gru/kernel", "gru/recurrent_kernel"]


@pytest.mark.medium
def test_a_plan_saves_most_within_max_loss(study):
    model, evaluate, timed = study
    table = cp.sensitivity(model, STRUCTURES, evaluate)
    options = [[None, *(r for r in table.rows if r["layer"] == n)] for n in "abc"]
    choices = [list(filter(None, rows)) for rows in itertools.product(*options)]
    allowed = np.median([row["lost"] for row in table.rows])
    fitting = [rows for rows in choices if sum(r["lost"] for r in rows) <= allowed]
    best = max(fitting, key=lambda rows: sum(r["saved_bytes"] for r in rows))
    assert table.plan(max_loss=allowed) == {r["layer"]: r["structure"] for r in best} != {}
    assert table.plan(max_loss=0) == {} and len(timed.plan(max_loss=1e9)) == 3
    with pytest.raises(ValueError, match="over max_loss"):
        table.plan(max_bytes=size(model) / 2, max_loss=1e-6)
