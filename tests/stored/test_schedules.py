"""Version 0.2 stored no default frequency, and kept masks, indices and counters in int32."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.training.updates import structured_layers
from experiments.study import folder as layout
from tests.experiments import runs
from tests.helpers import assert_close
from tests.stored import make_schedules

STORED = Path(__file__).parent / "schedules-0.2"
ARM = "Pruned(Polynomial(0.75, end_step=6))"


def assert_is_the_stored_model(model):
    stored = np.load(STORED / "model.npz")
    assert_close(model(stored["inputs"]), stored["outputs"], 1e-4)
    assert int(model.get_layer("p0").theta["kernel/step"]) == 95


def test_a_stored_model_keeps_the_defaults_that_it_was_trained_with():
    model = cp.load(STORED / "model.keras")
    assert_is_the_stored_model(model)
    ramp = cp.Polynomial(0.8, end_step=90, frequency=100)
    assert {m.structure for layer in structured_layers(model) for m in layer.matrices.values()} == {
        cp.Pruned(ramp),
        cp.Pruned(ramp, score=cp.AccumulatedGradient()),
        cp.Pruned(cp.Window(ramp, begin_step=5, frequency=100), score=cp.Random()),
        cp.Pruned(0.5, regrow=cp.SET(end_step=90, frequency=100)),
        cp.LowRank(2, hand_over=cp.HandOver(end_step=90, frequency=10, decrement=0.01)),
        cp.Clustered(4, sparsity=0.5),
        cp.BlockDiagonal(2, method="mask"),
        cp.BlockSparse(0.99),
    }


@pytest.mark.parametrize("frequency", [None, 100])
def test_a_new_file_spells_out_the_frequency(frequency, tmp_path):
    structure = cp.Pruned(cp.Polynomial(0.8, end_step=90, frequency=frequency))
    model = keras.Sequential([keras.Input((4,)), cp.ProjectionLayer(4, structure)])
    model.save(tmp_path / "model.keras")
    config = zipfile.ZipFile(tmp_path / "model.keras").read("config.json").decode()
    assert f"Polynomial(0.8, end_step=90, frequency={frequency or 1})" in config
    assert cp.load(tmp_path / "model.keras").layers[0].structure == structure


@pytest.mark.medium
def test_stored_weights_and_checkpoints_fill_a_model_that_is_built_today(tmp_path):
    weights = zipfile.ZipFile(STORED / "model.keras").extract("model.weights.h5", tmp_path)
    one, other = make_schedules.build(), make_schedules.build()
    one.load_weights(weights)
    tf.train.Checkpoint(model=other).read(str(STORED / "objects")).assert_consumed()
    assert_is_the_stored_model(one)
    assert_is_the_stored_model(other)


def test_a_checkpoint_of_another_dtype_is_still_refused(tmp_path):
    cp.ProjectionLayer(4, cp.Pruned(0.5), input_dim=4)
    prefix = tf.train.Checkpoint(count=tf.Variable(0.5)).write(str(tmp_path / "c"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="dtype"):
        tf.train.Checkpoint(count=tf.Variable(0, dtype=tf.int64)).read(prefix)


@pytest.mark.medium
def test_a_stored_run_resumes_on_its_schedule_and_a_new_one_is_gradual(tmp_path, monkeypatch):
    runs.hurry(monkeypatch)
    out = shutil.copytree(STORED / "run", tmp_path / "out")
    plan = runs.plan(tmp_path, make_schedules.RUN)
    runs.run(tmp_path / "config.toml", "--out", out, "--overwrite")  # It resumes, being unfinished.
    recorded = json.loads((out / layout.RECORD).read_text())["arms"][ARM]["structure"]
    assert recorded == "Pruned(Polynomial(0.75, end_step=6, frequency=100))"
    assert_close(runs.weights(out, ARM), cp.load(STORED / "finished.keras").get_weights(), 1e-3)
    for overwrite, frequency in [(False, 100), (True, 1)]:
        arm = plan.into(out, overwrite).arms[1]
        assert (arm.name, arm.structure.sparsity.frequency) == (ARM, frequency)


def test_arms_that_differ_only_in_frequency_have_names_of_their_own(tmp_path):
    texts = [ARM, "Pruned(Polynomial(0.75, end_step=6, frequency=100))"]
    plan = runs.plan(tmp_path, make_schedules.RUN, arm=[{"structure": text} for text in texts])
    named = {arm.name: arm.structure.sparsity.frequency for arm in plan.arms[1:]}
    assert named == dict(zip(texts, [1, 100], strict=True))
