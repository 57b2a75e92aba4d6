"""An arm with `average_last` ends with the mean of the weights that it had without."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from experiments.config.schema import Training
from experiments.study import folder, models
from experiments.study.averaging import Average
from experiments.study.replicas import Replicas
from experiments.study.trainer import Trainer
from tests.experiments import runs
from tests.helpers import assert_close

CONFIG = """
data = {text = "text.txt", window = 6}
model.hidden = 8
training = {steps = 10, batch = 4, learning_rate = 0.1, average_last = "60%", validate_every = 2}
[[arm]]
train = false
[[arm]]
structure = "Pruned(0.5)"
"""


@pytest.mark.medium
def test_the_model_left_is_the_mean_of_the_last_steps(tmp_path):
    plan = runs.plan(tmp_path, CONFIG)
    (trial,) = plan.trials(tmp_path)
    trial.train(plan.task, Replicas(), "")

    model, path = models.build(plan.task, trial.arm, 0), []
    plain = Trainer(plan.task, model, trial.arm.training, 0, Replicas())
    for step in range(10):
        plain.step(plain.batch(step))
        path.append([np.array(v.numpy(), np.float64) for v in model.trainable_variables])
    for variable, *values in zip(model.trainable_variables, *path[4:], strict=True):
        variable.assign(np.mean(values, axis=0))
    ids = plain.batch(0)[0]
    assert_close(trial.trained_model()(ids), model(ids), 1e-5)

    result = folder.result(tmp_path, trial.arm.name, 0)
    assert result["history"][-1]["valid"] == pytest.approx(result["metric"]["valid"], 1e-5)


@pytest.mark.parametrize(
    "last, expected", [(0, -1), (1, 3000), (1000, 2500.5), (1001, 2500), (3000, 1501.5)]
)
def test_the_samples_are_even_and_end_at_the_last_step(last, expected):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    average, weight = Average(model, Training(steps=3000, average_last=last)), model.weights[0]
    for step in range(1, 3001):
        weight.assign([[step]])
        average.add(step)
    weight.assign([[-1]])
    with average.applied():
        assert weight.numpy().item() == pytest.approx(expected, 1e-5)
    assert weight.numpy().item() == -1


def test_a_run_whose_record_lacks_the_key_cannot_take_it_up(tmp_path):
    stored = Path(__file__).parents[2] / "stored/format-1/run"
    plan = runs.plan(tmp_path, (stored / "config.toml").read_text())
    out, record = shutil.copytree(stored, tmp_path / "out"), plan.record()
    assert folder.record(out)["arms"] == record["arms"]
    record["arms"]["pruned"]["training"]["average_last"] = 2
    with (
        pytest.raises(ValueError, match="average_last was 0, and is now 2"),
        folder.claimed(out, record, overwrite=False),
    ):
        pass
