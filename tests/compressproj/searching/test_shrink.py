import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.searching import folder, search
from tests import zoo
from tests.compressproj.searching import made_up
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("rt")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return made_up.tick(monkeypatch)


@pytest.fixture
def task(rng):
    return made_up.task(rng)


def size_of(result, tmp_path):
    result.export(tmp_path / "result.cprt")
    return (tmp_path / "result.cprt").stat().st_size


def int8_size(model, x):
    return len(RuntimeFile.of(model, quantize="int8", sample=x, tolerance=np.inf).content)


@pytest.mark.medium
@pytest.mark.parametrize(
    "recurrent, options",
    [
        (False, {"goal": "size"}),
        pytest.param(True, {"profile": made_up.profile()}, marks=pytest.mark.slow),
    ],
)
def test_the_file_is_cheaper_and_within_max_loss(recurrent, options, rng, rt, clock, tmp_path):
    model, x, evaluate = made_up.task(rng, recurrent)
    before, tested = model.get_weights(), []

    def test(other):
        tested.append(other)
        return 2 * evaluate(other)

    result = cp.shrink(model, x, evaluate, max_loss=0.05, minutes=0.4, test=test, **options)
    assert clock.monotonic() < 0.4 * 60
    assert size_of(result, tmp_path) < 0.6 * int8_size(model, x)
    assert evaluate(rt.load(tmp_path / "result.cprt")) == pytest.approx(result.lost, rel=1e-6)
    assert result.lost <= 0.05 and result.test_lost == pytest.approx(2 * result.lost)
    assert len(tested) == 3 and tested[0] is model
    assert evaluate(result.model) < 0.06
    assert [layer.name for layer in result.model.layers] == ["hidden", "head"]
    assert_close(model.get_weights(), before, 0)


@pytest.mark.medium
def test_if_even_int8_loses_too_much_the_answer_is_the_given_model(task, tmp_path, rt):
    model, x, _ = task

    def is_exact(other):
        return float(np.array_equal(other(x), model(x)) and other is model)

    result = cp.shrink(model, x, is_exact, max_loss=0.5, higher_is_better=True, minutes=0.05)
    assert "as given, since no exported file" in result.reason and result.lost == 1
    assert "in float32" in str(result)
    assert_close(result.model(x), model(x), 0)
    result.export(tmp_path / "given.cprt")
    assert_close(rt.load(tmp_path / "given.cprt")(x), model(x))


@pytest.mark.slow
def test_a_matrix_that_is_too_sensitive_for_int8_stays_in_floats(rng, capsys):
    names = {"delicate": 32, "robust": 32}
    dense = [keras.layers.Dense(units, name=name) for name, units in names.items()]
    model, x = keras.Sequential([keras.Input((32,)), *dense]), normal(rng, 64, 32)
    x += 300 * normal(rng, 64, 1)  # What all inputs share cancels in floats, but not in int8.
    dense[0].kernel.assign_sub(dense[0].kernel.numpy().mean(0) * np.ones((32, 1), "float32"))

    def evaluate(other):
        return np.linalg.norm(other(x) - model(x)) / np.linalg.norm(model(x))

    result = cp.shrink(model, x, evaluate, max_loss=0.05, minutes=0.05, goal="size")
    assert 1e-4 < result.lost <= 0.05
    assert "in int8 but for matrices" in capsys.readouterr().out


@pytest.mark.slow
def test_ctrl_c_gives_the_best_so_far_and_a_folder_goes_on_from_there(task, tmp_path, capsys):
    (model, x, evaluate), calls = task, []

    def interrupted(other):
        calls.append(other)
        if len(calls) == 6:  # The model, its file, two damaged ones, and one step came before.
            raise KeyboardInterrupt
        return evaluate(other)

    options = {"max_loss": 0.1, "goal": "size", "folder": tmp_path / "search"}
    first = cp.shrink(model, x, interrupted, **options)
    assert "interrupted" in first.reason
    assert size_of(first, tmp_path) < int8_size(model, x)
    capsys.readouterr()
    second = cp.shrink(model, x, evaluate, minutes=0.15, **options)
    (resumed,) = [line for line in capsys.readouterr().out.splitlines() if "resumed" in line]
    assert f"lost {first.lost:<9.3g}" in resumed and f"{size_of(first, tmp_path):,}" in resumed
    assert size_of(second, tmp_path) < size_of(first, tmp_path)

    file = tmp_path / "search" / folder.FILE
    whole = file.read_bytes()
    with pytest.raises(ValueError, match="another max_loss"):
        cp.shrink(model, x, evaluate, **options | {"max_loss": 0.2})
    with pytest.raises(ValueError, match="another model"):
        cp.shrink(keras.models.clone_model(model), x, evaluate, **options)
    assert file.read_bytes() == whole
    for damaged in (b"", whole[: len(whole) // 2], b"text"):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            cp.shrink(model, x, evaluate, **options)


@pytest.mark.slow
def test_targets_train_on_the_compiled_loss_and_evaluate_may_be_keras_own(rng, tmp_path):
    model, x, _ = made_up.task(rng)
    y = model(x).numpy() + 0.2
    model.compile("sgd", "mse")
    scores = []

    def evaluate(other):
        scores.append(other.evaluate(x, y, verbose=0))
        return scores[-1]

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(50)
    result = cp.shrink(model, dataset, evaluate, max_loss=0, minutes=0.25, goal="size")
    # The model starts away from its targets, so distillation could not have made it better.
    assert min(scores) < 0.998 * scores[0] and result.lost <= 0
    report = result.report.to_dict()
    assert [arm["metric"]["valid"] for arm in report["arms"]] == pytest.approx(
        [scores[0], scores[0] + result.lost]
    )
    (own,) = [file for file in report["shipped"]["files"] if file["arm"] == "shrunk"]
    assert own["shipped_bytes"] == size_of(result, tmp_path) and len(report["search"]) > 2
    result.report.write(tmp_path)
    assert (tmp_path / "plots/quality-against-shipped-time.svg").is_file()


def named_inputs():
    inputs = {"b": keras.Input((None, 8)), "a": keras.Input((None, 8))}
    both = keras.layers.Bidirectional(keras.layers.GRU(24))(inputs["a"] - inputs["b"])
    return keras.Model(inputs, {"y": keras.layers.Dense(2)(both)})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:compress:")
@pytest.mark.parametrize("name", ["named_inputs", "subclassed", "compressed", "tied"])
def test_other_kinds_of_model_and_a_generator_of_ragged_batches(name, rng, rt, tmp_path):
    def batch(steps):
        if name == "tied":
            return rng.integers(16, size=(16, 5), dtype="int32")
        x = normal(rng, 16, steps, 8)
        return {"a": x, "b": x[:, ::-1]} if name == "named_inputs" else x

    model = {
        "named_inputs": named_inputs,
        "subclassed": zoo.Tagger,
        "compressed": lambda: cp.compress(named_inputs().layers[-2], cp.Pruned(0.3)),
        "tied": zoo.tied,
    }[name]()
    x = batch(4)
    (wanted,) = keras.tree.flatten(model(x))

    def evaluate(other):
        return np.linalg.norm(keras.tree.flatten(other(x))[0] - wanted) / np.linalg.norm(wanted)

    batches = (batch(steps) for steps in (5, 7, 6))
    result = cp.shrink(model, batches, evaluate, max_loss=0.4, minutes=0.12, goal="size")
    first, *later = result._history
    result.export(tmp_path / "model.cprt")
    assert evaluate(rt.load(tmp_path / "model.cprt")) == pytest.approx(result.lost)
    assert result.lost <= 0.4 and evaluate(result.model) == pytest.approx(result.lost, abs=0.05)
    assert name == "tied" or min(row["shipped_bytes"] for row in later) < first["shipped_bytes"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_loss": -1}, "max_loss must be"),
        ({"max_loss": float("nan")}, "max_loss must be"),
        ({"minutes": 0}, "minutes must be"),
        ({"goal": "sped"}, "did you mean 'speed'"),
        ({"batch": 0}, "batch must be"),
        ({"test": [1]}, "test must be a function"),
        ({"higher_is_better": "lower"}, "must be True, False or None"),
        ({"profile": "none.json"}, "none.json is not a file"),
        ({"profile": made_up.profile(), "goal": "size"}, "no bearing"),
        ({"data": np.zeros((0, 5, 32))}, "count of examples"),
        ({"data": (np.zeros((3, 5, 32)), np.zeros(4))}, "count of examples"),
        ({"data": np.zeros((3, 5, 31))}, "31"),
        ({"evaluate": lambda model: np.nan}, "evaluate gives nan"),
        ({"evaluate": lambda model: 1.0}, "never ran the model"),
        ({"evaluate": lambda m: m.get_layer("head").units}, "cannot score an exported file"),
    ],
)
def test_bad_arguments_are_refused(task, options, message):
    given = dict(zip(["model", "data", "evaluate", "max_loss"], [*task, 0.1], strict=True))
    with pytest.raises(ValueError, match=message):
        cp.shrink(**given | {"goal": "speed" if "profile" in options else "size"} | options)


def test_a_stateful_model_is_refused_and_unused_targets_are_named(task):
    lstm = keras.layers.LSTM(4, stateful=True, name="memory")
    with pytest.raises(ValueError, match="memory is stateful"):
        cp.shrink(keras.Sequential([keras.Input((5, 32), 2), lstm]), *task[1:], max_loss=1)
    model, x, evaluate = task
    with pytest.warns(UserWarning, match="has no loss"):
        cp.shrink(model, (x, x[..., :4]), evaluate, max_loss=0.1, minutes=0.001, goal="size")


@pytest.mark.medium
def test_a_step_that_failed_is_tried_again_with_more_training(rng, monkeypatch):
    """Here a model is good again after one round of 25 seconds, and the first rounds have 10."""
    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(32)])
    x, rounds = normal(rng, 64, 32), [0.0]

    class Tuner:
        def __init__(self, model, *others):
            self.tuned, self.train = lambda: model, lambda seconds, rate: rounds.append(seconds)
            self.race, self.loss = lambda seconds: 0.001, lambda: 1.0

    def evaluate(other):
        error = np.linalg.norm(other(x) - model(x)) / np.linalg.norm(model(x))
        return 0.0 if rounds[-1] > 25 else error

    monkeypatch.setattr(search, "Tuner", Tuner)
    result = cp.shrink(model, x, evaluate, max_loss=0.025, minutes=10, goal="size", verbose=False)
    assert rounds[1] == 10 and max(rounds) >= 30
    assert result.model.layers[0].structure != cp.Dense()
