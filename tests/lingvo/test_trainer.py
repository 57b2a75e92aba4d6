"""A user's whole path: Lingvo's own trainer and evaler, and then a graph and a file to ship."""

import subprocess

import compressproj_runtime as rt
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import flagsaver
from lingvo.core import base_model, cluster_factory, inference_graph_exporter, py_utils

import compressproj as cp
from compressproj import lingvo as cpl
from experiments.examples import lingvo_lm
from tests.helpers import ROOT, assert_close
from tests.lingvo.twins import PYTHON, graph_mode

SPARSITY = "sparsity/lm.rnns.frnn_0.rnns_0.wm"
LOADING = """
import sys, numpy as np
from lingvo.core import predictor
model = predictor.Predictor("graph.pbtxt", device_type="cpu")
np.save("logits", model.Run("logits", ids=np.load("ids.npy")))
assert not any(name.startswith("compressproj") for name in sys.modules)
"""


def run(*arguments, cwd=ROOT):
    result = subprocess.run(
        [PYTHON, *arguments], capture_output=True, text=True, cwd=cwd, timeout=900
    )
    assert result.returncode == 0, result.stderr[-3000:]


def trainer(folder, eager, job, steps):
    run(
        *("-m", "lingvo.trainer", "--model=experiments.examples.lingvo_lm.Pruned"),
        *("--run_locally=cpu", "--mode=sync", f"--logdir={folder}", f"--job={job}"),
        f"--model_params_override=train.max_steps:{steps}",
        f"--use_eager={eager}",
    )


def curve(folder, tag):
    """What TensorBoard plots, by step."""
    found = {}
    for file in sorted(folder.glob("events.out.*")):
        for event in tf.compat.v1.train.summary_iterator(str(file)):
            for value in (value for value in event.summary.value if value.tag == tag):
                plain = not value.HasField("tensor")
                found[event.step] = value.simple_value if plain else tf.make_ndarray(value.tensor)
    return {step: float(value) for step, value in sorted(found.items())}


class Served(lingvo_lm.model.LanguageModel):
    def Inference(self):
        ids = tf.compat.v1.placeholder(tf.int32, [None, None])
        state = self.lm.zero_state(self.theta.lm, tf.shape(ids)[1])
        found, _ = self.lm.FPropDefaultTheta(ids, tf.zeros(tf.shape(ids)), state)
        return {"default": ({"logits": found.logits}, {"ids": ids})}


def served():
    registered = lingvo_lm.Pruned()
    task = registered.Task().Set(cls=Served, input=registered.Test())
    return base_model.SingleTaskModel.Params(task)


@pytest.mark.parametrize("eager", [False, True], ids=["graph", "eager"])
def test_train_resume_evaluate_and_ship(eager, tmp_path, rng):
    job = "trainer_client" if eager else "controller,trainer_client"
    trainer(tmp_path, eager, job, 100)
    trainer(tmp_path, eager, job, 220)
    trainer(tmp_path, eager, "evaler_test", 220)

    sparsity, loss = (curve(tmp_path / "train", tag) for tag in (SPARSITY, "loss"))
    assert list(sparsity) == list(range(1, 221))
    assert sorted(sparsity.values()) == list(sparsity.values())
    assert sparsity[105] == pytest.approx(0.9 * (1 - 0.5**3), abs=1e-3)
    assert sparsity[220] == pytest.approx(0.9, abs=1e-3) and loss[101] < 0.6 * loss[1]
    assert curve(tmp_path / "eval_test", "loss")[220] < 0.6 * loss[1]
    assert curve(tmp_path / "eval_test", SPARSITY)[220] == pytest.approx(sparsity[220])

    checkpoint = tf.train.latest_checkpoint(tmp_path / "train")
    assert cp.report(checkpoint).to_dict()["arms"][0]["sparsity"] > 0.75
    ids = rng.integers(128, size=(40, 3), dtype=np.int32)
    np.save(tmp_path / "ids.npy", ids)
    with graph_mode(), flagsaver.flagsaver():
        export = inference_graph_exporter.InferenceGraphExporter.Export
        export(served(), freeze_checkpoint=checkpoint, export_path=str(tmp_path / "graph.pbtxt"))
    run("-c", LOADING, cwd=tmp_path)

    with cluster_factory.SetEval(True), py_utils.VariableStore({}):
        model = cpl.to_keras(served().Instantiate(), checkpoint)
    cp.export(model, tmp_path / "lm.cprt", format="runtime")
    stream = rt.load(tmp_path / "lm.cprt").stream(batch=3)
    logits = [stream(token[:, None])[:, 0] for token in ids]
    assert_close(np.array(logits), np.load(tmp_path / "logits.npy"), 1e-4)
