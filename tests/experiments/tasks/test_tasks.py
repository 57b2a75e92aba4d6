import keras
import numpy as np
import pytest

import compressproj as cp
from experiments import limits
from experiments.config.schema import Training
from experiments.study import folder
from experiments.study.optimizers import LearningRate
from experiments.study.replicas import Replicas
from experiments.study.trainer import Trainer
from experiments.tasks import gnmt
from experiments.tasks.language import Language
from experiments.tasks.translation import Translation
from tests.experiments import runs
from tests.helpers import assert_close


@pytest.mark.parametrize("carry_state, length", [(False, 219), (True, 7)])
def test_perplexity_scores_every_token_but_the_first_once(carry_state, length, tmp_path):
    runs.write(tmp_path, "")
    task = Language(tmp_path / "text.txt", carry_state=carry_state)
    model, ids = task.model(hidden=4, layers=2, dropout=0.5), task.splits["test"]
    assert len(ids) == 220
    losses = []
    for row in (ids[first:][: length + 1] for first in range(0, 219, length)):
        logits = np.float64(model(row[None, :-1])[0])
        losses += [*np.log(np.exp(logits).sum(1)) - logits[np.arange(len(row) - 1), row[1:]]]
    assert task.evaluate(model, "test") == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)


def test_held_out_words_stay_out_of_the_vocabulary(tmp_path):
    (tmp_path / "text").write_text("a b\n" * 90 + "c d\n" * 10)
    task = Language(tmp_path / "text", unit="word", window=2)
    assert task.vocabulary == ["<eos>", "<unk>", "a", "b"] and set(task.splits["test"]) == {0, 1}


def test_with_carried_state_an_epoch_reads_each_row_through(tmp_path):
    runs.write(tmp_path, "")
    task = Language(tmp_path / "text.txt", window=5, carry_state=True)
    steps, ids = task.steps_in_epoch(3), task.splits["train"]
    batches = [task.batch(step, 3, 0) for step in range(steps + 1)]
    read = np.concatenate([windows[:, :-1] for windows, _ in batches[:-1]], 1)
    assert np.array_equal(read, ids.reshape(3, -1)[:, : 5 * steps])
    assert [step for step, (_, anew) in enumerate(batches) if anew.all()] == [0, steps]


@pytest.mark.parametrize(
    "options, rates",
    [
        (
            {"decay": "staircase", "hold": 4, "decay_every": 2, "decay_to": 0.5},
            [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25],
        ),
        ({"decay": "linear", "warmup": 4, "decay_to": 0}, [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
        ({"decay": "none"}, [1] * 8),
        ({}, [keras.optimizers.schedules.CosineDecay(1.0, 8, 0.1)(step) for step in range(8)]),
    ],
)
def test_learning_rates(options, rates):
    schedule = LearningRate(
        Training(**{"steps": 8, "learning_rate": 1, "decay_every": 1} | options)
    )
    assert_close([schedule(step) for step in range(8)], rates)


def test_a_step_is_that_of_keras_with_clipping_and_decay_of_the_matrices(tmp_path):
    runs.pictures(tmp_path / "a.npz")
    config = "task = 'images'\ndata.images = 'a.npz'\n"
    plan = runs.plan(
        tmp_path,
        config + "training = {decay = 'none', weight_decay = 0.5, clip_norm = 0.1, "
        "optimizer = 'sgd', momentum = 0.9}",
    )
    ours, stock = plan.task.model(hidden=6), plan.task.model(hidden=6)
    stock.set_weights(ours.get_weights())
    optimizer = keras.optimizers.SGD(0.01, 0.9, weight_decay=0.5, global_clipnorm=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    stock.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    trainer = Trainer(plan.task, ours, plan.arms[0].training, 0, Replicas())
    for batch in map(trainer.batch, range(3)):
        trainer.step(batch)
        stock.train_on_batch(*batch)
    assert_close(ours.get_weights(), stock.get_weights())


@pytest.fixture
def corpus(tmp_path, rng):
    """The target is the source in capitals."""
    for split, count in {"train": 256, "valid": 16, "test": 16}.items():
        lines = "\n".join(
            " ".join(rng.choice([*"abcde"], rng.integers(4, 7))) for _ in range(count)
        )
        (tmp_path / f"{split}.x").write_text(lines)
        (tmp_path / f"{split}.y").write_text(lines.upper())
    return Translation("x", "y", *(tmp_path / split for split in ("train", "valid", "test")))


def test_too_many_logits_are_refused_before_the_batch_that_has_them(corpus, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUTS", 8 * 7 * 9)  # 6 words and an end, of 5 + 4 kinds
    assert corpus.steps_in_epoch(8) == 32
    with pytest.raises(ValueError, match="The logits of a batch: 567 is over the limit"):
        corpus.steps_in_epoch(9)


def test_an_epoch_of_translation_has_each_pair_once(corpus):
    batches = [corpus.batch(step, 8, 0) for step in range(corpus.steps_in_epoch(8))]
    seen = [
        (s[s > 0].tolist(), t[t > 0][1:].tolist()) for b in batches for s, t in zip(*b, strict=True)
    ]
    pairs = zip(*corpus.splits["train"], strict=True)
    assert sorted(seen) == sorted((s.tolist(), t.tolist()) for s, t in pairs)


@pytest.mark.medium
@pytest.mark.parametrize("layers", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_decoding_step_by_step_agrees_with_the_model_whatever_the_padding(corpus, layers):
    model = corpus.model(hidden=8, layers=layers)
    model.set_weights([4 * weight for weight in model.get_weights()])
    source = np.int32([[4, 5, 6, 7, 2], [6, 4, 2, 0, 0]])
    words = gnmt.translator(model)(source)
    target = np.insert(words[:, :-1], 0, gnmt.START, 1)
    logits = model([source, target])
    assert np.array_equal(gnmt.END + np.argmax(logits[..., gnmt.END :], -1), words)
    assert_close(model([source[1:, :3], target[1:]]), logits[1:], 1e-4)


@pytest.mark.slow
def test_translation_learns(corpus, tmp_path):
    config = """
    task = "translation"
    data = {source = "x", target = "y"}
    model = {hidden = 32, layers = 1, dropout = 0}
    training = {steps = 400, batch = 16, learning_rate = 0.02}
    arm = [{train = false}, {structure = "Pruned(0.3)"}]
    """
    runs.run(runs.write(tmp_path, config), "--out", tmp_path / "out")
    assert runs.report(tmp_path / "out")["arms"][1]["metric"]["test"] > 70


@pytest.mark.slow
def test_a_convolutional_net_learns_with_its_convolutions_pruned(tmp_path):
    runs.pictures(tmp_path / "a.npz")
    config = "task = 'images'\ndata.images = 'a.npz'\nmodel.kind = 'convolutional'"
    runs.run(
        runs.write(tmp_path, config),
        "--steps",
        40,
        "--hidden",
        16,
        "--arm",
        "Pruned(0.5)",
        "--out",
        tmp_path / "out",
    )
    pruned = runs.report(tmp_path / "out")["arms"][1]
    assert pruned["metric"]["test"] > 90
    assert [layer["sparsity"] for layer in pruned["layers"]] == [0.5] * 4


OWN = """
import keras
import numpy as np
from experiments import Task

class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x

class Line(Task):
    METRIC, HIGHER_IS_BETTER = "error", False

    def __init__(self, slope: float):
        x = np.random.default_rng(0).normal(size=(3, 64, 4)).astype("float32")
        self.splits = {s: (v, slope * v[:, 0]) for s, v in zip(["train", "valid", "test"], x)}

    def model(self):
        return keras.Sequential([keras.Input((4,)), Doubled(), keras.layers.Dense(1)])

    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - batch[1]) ** 2

    def evaluate(self, model, split):
        return np.mean(self.loss(model, self.splits[split]))
"""


@pytest.mark.slow
def test_a_task_of_ones_own(tmp_path):
    (tmp_path / "my task.py").write_text(OWN)
    config = """
    task = "my task.py:Line"
    data.slope = 3
    training = {steps = 100, learning_rate = 0.1}
    arm = [{train = false}, {name = "one", structure = "Pruned(OneShot(0.75, 60%))"}]
    """
    runs.run(runs.write(tmp_path, config), "--out", tmp_path / "out")
    assert runs.report(tmp_path / "out")["arms"][1]["metric"]["test"] < 1e-3
    model = cp.load(folder.trial(tmp_path / "out", "one", 0) / folder.MODEL)
    assert_close(model.layers[-1].to_dense(), np.float32([[1.5], [0], [0], [0]]), 0.02)
    (tmp_path / "my task.py").write_text(OWN + "# edited")
    runs.run(tmp_path / "config.toml", "--out", tmp_path / "out")
    assert "code of the task was changed" in runs.report(tmp_path / "out")["notes"][0]
