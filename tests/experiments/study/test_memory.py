"""Memory does not grow with the seeds, nor evaluation's beyond training's."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from experiments import Task
from experiments.config.schema import Training
from experiments.study.replicas import Replicas
from experiments.study.trainer import Trainer
from experiments.tasks import base, gnmt, language
from experiments.tasks.images import Images
from experiments.tasks.translation import Translation
from tests.experiments import runs

REGROWN = """
task = "images"
data.images = "a.npz"
arm = [{train = false}, {structure = "Pruned(0.5, regrow=RigL(end_step=3, frequency=2))"}]
"""


@pytest.mark.medium
@pytest.mark.parametrize(
    "config",
    [REGROWN, pytest.param(runs.STATEFUL, marks=pytest.mark.slow)],
    ids=["images", "language"],
)
def test_a_finished_trial_leaves_no_weights_and_no_traces(config, tmp_path, monkeypatch):
    def watched(trainer, *given):
        """It is called as a step is traced."""
        made.append(weakref.ref(tf.compat.v1.get_default_graph()))
        made.extend(weakref.ref(weight.value) for weight in trainer.model.weights)
        return trace(trainer, *given)

    runs.pictures(tmp_path / "a.npz")
    plan = runs.plan(tmp_path, config, **{"training.steps": 4, "model.hidden": 4})
    trace, made = Trainer._one_replica, []
    monkeypatch.setattr(Trainer, "_one_replica", watched)
    gc.disable()  # A chance collection would hide the fault.
    try:
        plan.trials(tmp_path)[0].train(plan.task, Replicas(), "")
        assert made and not [each() for each in made if each() is not None]
    finally:
        gc.enable()


def spy(monkeypatch, owner, name, measure):
    """A list that gets a measure of the arguments of each call."""
    function, seen = getattr(owner, name), []

    def measured(*given, **options):
        seen.append(measure(*given))
        return function(*given, **options)

    monkeypatch.setattr(owner, name, measured)
    return seen


@pytest.mark.parametrize("carry_state, length", [(False, 39), (True, 2)])
def test_a_language_model_holds_no_more_logits_than_weights(
    carry_state, length, tmp_path, monkeypatch
):
    (tmp_path / "text").write_text(" ".join(f"w{n}" for n in range(799)))
    task = language.Language(tmp_path / "text", unit="word", window=4, carry_state=carry_state)
    model, ids = task.model(hidden=6), task.splits["test"]
    rows = np.pad(ids, (0, 1))[np.arange(0, 39, length)[:, None] + np.arange(length + 1)]
    logits = np.float64(model(rows[:, :-1])).reshape(-1, len(task.vocabulary))[:39]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(39), ids[1:]]
    monkeypatch.setattr(base, "_SMALL", 1)
    held = spy(monkeypatch, language, "cross_entropy", lambda _, logits: np.size(logits))
    assert task.evaluate(model, "test") == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    assert max(held) <= model.count_params() < logits.size


def test_large_pictures_are_evaluated_a_few_at_a_time(tmp_path, rng, monkeypatch):
    x, y = rng.integers(256, size=(12, 200, 200), dtype=np.uint8), np.arange(12) % 3
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y, x_test=x[:5], y_test=y[:5])
    task = Images(tmp_path / "a.npz")
    model = task.model("convolutional", hidden=2)
    expected = 100 * np.mean(np.argmax(model(x[:5, ..., None]), -1) == y[:5])
    counts = spy(monkeypatch, keras.Sequential, "__call__", lambda _, pictures: len(pictures))
    assert task.evaluate(model, "test") == expected and counts == [3, 2]


@pytest.mark.slow
def test_sentences_are_translated_alike_however_few_at_a_time(tmp_path, monkeypatch):
    for name in ("all.x", "all.y"):
        (tmp_path / name).write_text("a b c d\nb a\nc\nd c a")
    task = Translation("x", "y", *[tmp_path / "all"] * 3)
    model = task.model(hidden=2, layers=1)
    model.set_weights([8 * weight for weight in model.get_weights()])
    together = task.translations(model, "test")
    monkeypatch.setattr(base, "_SMALL", 1)
    counts = spy(monkeypatch, gnmt, "_encode", lambda _, source, drop: len(source))
    assert task.translations(model, "test") == together and any(together)
    assert max(counts) < sum(counts) == 4


def test_a_task_of_ones_own_is_evaluated_in_batches_of_its_training(monkeypatch):
    class Own(Task):
        def model(self):
            return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])

    task = Own()
    task.splits = {"valid": (np.ones((10, 2), np.float32), np.arange(10) % 2)}
    trainer = Trainer(task, task.model(), Training(batch=4, decay_every=1), 0, Replicas())
    counts = spy(monkeypatch, keras.Sequential, "__call__", lambda _, inputs: len(inputs))
    assert trainer.quality(trainer.model, "valid") == 50 and counts == [4, 4, 2]
