import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import flagsaver
from lingvo.core import (
    base_input_generator,
    base_model,
    cluster_factory,
    inference_graph_exporter,
    layers,
    optimizer,
    predictor,
    py_utils,
    rnn_cell,
    rnn_layers,
)

import compressproj as cp
from compressproj import lingvo as cpl
from compressproj.lingvo import slots, stock
from compressproj.reporting import sources
from tests.helpers import ROOT, assert_close
from tests.lingvo.twins import INPUT_OUTPUT, PRUNED, as_dense, graph_mode

HPARAMS = {"target_sparsity": 0.75, "sparsity_function_end_step": 25, "block_width": 4}


class Counting(base_input_generator.BaseInputGenerator):
    def _InputBatch(self):
        return py_utils.NestedMap(
            ids=tf.constant((np.arange(7)[:, None] + np.arange(8)) % 16, tf.int32)
        )


class NextNumber(base_model.BaseTask):
    @classmethod
    def Params(cls):
        p = super().Params().Set(name="task", input=Counting.Params(), random_seed=1)
        p.Define("layer_options", {}, "")
        p.train.Set(optimizer=optimizer.Adam.Params(), learning_rate=0.03)
        return p

    def __init__(self, params):
        super().__init__(params)
        options = self.params.layer_options
        cell = rnn_cell.LSTMCellSimple.Params().Set(
            num_input_nodes=8, num_output_nodes=16, **options
        )
        wide = layers.ProjectionLayer.Params().Set(
            input_dim=16, output_dim=32, batch_norm=False, **options
        )
        self.CreateChild(
            "emb",
            layers.SimpleEmbeddingLayer.Params().Set(vocab_size=16, embedding_dim=8, **options),
        )
        self.CreateChild("rnn", rnn_layers.FRNN.Params().Set(cell=cell))
        self.CreateChild("wide", wide)
        self.CreateChild(
            "softmax",
            layers.SimpleFullSoftmax.Params().Set(input_dim=32, num_classes=16, **options),
        )

    def ComputePredictions(self, theta, batch):
        x = self.emb.EmbLookup(theta.emb, batch.ids[:-1])
        return self.wide.FProp(theta.wide, self.rnn.FProp(theta.rnn, x, tf.zeros([6, 8, 1]))[0])

    def ComputeLoss(self, theta, predictions, batch):
        found = self.softmax.FProp(
            theta.softmax, predictions, tf.ones([6, 8]), class_ids=batch.ids[1:, :, None]
        )
        return {"loss": (found.avg_xent, 1.0)}, {}

    def Inference(self):
        ids = tf.compat.v1.placeholder(tf.int32, [7, 8])
        features = self.ComputePredictions(self.theta, py_utils.NestedMap(ids=ids))
        return {"default": ({"features": features}, {"ids": ids})}


def build(**options):
    p = NextNumber.Params().Set(layer_options=options)
    p.train.pruning_hparams_dict = HPARAMS if options.get("apply_pruning") else None
    return base_model.SingleTaskModel.Params(p).Instantiate().GetTask()


def matrices(task):
    return [
        slot.structure.to_dense(slot.theta(layer.vars), slot.shape)
        for layer in slots.descendants(task)
        for slot in slots.slots(layer).values()
    ]


@contextlib.contextmanager
def graph(**options):
    with graph_mode() as session:
        task = build(**options)
        task.FPropDefaultTheta()
        task.BProp()
        session.run(tf.compat.v1.global_variables_initializer())
        yield task, session, tf.compat.v1.train.Saver()


@pytest.mark.parametrize(
    "options", [{"pruning_hparams_dict": HPARAMS}, {"apply_pruning": True}], ids=["dict", "switch"]
)
def test_trains_by_its_own_op_reaches_the_sparsity_and_restores(options, tmp_path):
    with graph(**options) as (task, session, saver):
        losses = [session.run([task.loss, task.train_op])[0] for _ in range(25)]
        assert [np.mean(m == 0) for m in session.run(matrices(task))] == [0.75] * 4
        losses += [session.run([task.loss, task.train_op])[0] for _ in range(75)]
        expected, checkpoint = (
            session.run([task.loss, matrices(task)]),
            saver.save(session, str(tmp_path / "c")),
        )
    assert losses[-1] < losses[0] / 2
    with graph(**options) as (task, session, saver):
        saver.restore(session, checkpoint)
        assert_close(session.run([task.loss, matrices(task)]), expected, 1e-6)
    rows = sources.report_on(tmp_path).to_dict()["arms"][0]["layers"]
    assert [row["sparsity"] for row in rows if row["matrices"]] == [0.75] * 4


def test_a_report_takes_a_task_or_its_checkpoint(tmp_path):
    rigl = {"structure": "Pruned(0.75, regrow=RigL(end_step=9))"}
    with graph(pruning_hparams_dict=rigl) as (task, session, saver):
        with tf.compat.v1.variable_scope("twin"):
            twin = build()
        session.run(tf.compat.v1.global_variables_initializer())
        saver.save(session, str(tmp_path / "c"))
        baseline, arm = cp.report(task, twin).to_dict()["arms"]
        with pytest.raises(ValueError, match="Cannot tell the order of the layers"):
            cp.report(task, sample=np.ones([2, 3]))
    weights, biases = 16 * 8 + 24 * 64 + 16 * 32 + 32 * 16, 64 + 16
    assert (baseline["parameters"], arm["parameters"]) == (weights + biases, weights // 4 + biases)
    assert {row["name"] for row in arm["layers"]} == {"emb", "rnn.cell", "wide", "softmax"}
    assert cp.report(tmp_path).to_dict()["arms"][0]["parameters"] == arm["parameters"]


def test_trains_in_eager_mode():
    task = build(pruning_hparams_dict=HPARAMS)

    @tf.function(autograph=False)
    def step():
        with py_utils.GradientTape(persistent=True):
            task.FPropDefaultTheta()
        task.BProp()
        return task.loss

    py_utils.GetOrCreateGlobalStepVar().assign(0)
    losses = [step() for _ in range(60)]
    assert losses[-1] < losses[0] and [np.mean(m == 0) for m in matrices(task)] == [0.75] * 4


def test_warm_start_fits_a_dense_checkpoint_and_prints_the_errors(tmp_path, capsys):
    with graph() as (task, session, saver):
        for _ in range(5):
            session.run(task.train_op)
        w, b = session.run([task.wide.vars.w, task.softmax.vars.bias_0])
        saver.save(session, str(tmp_path / "dense"))
    halves = {
        "prune_option": "compression",
        "compression_option": 10,
        "block_compression_factor": 2,
    }
    with (
        pytest.warns(UserWarning, match="blind"),
        graph(pruning_hparams_dict=halves) as (task, session, _),
    ):
        errors = cpl.warm_start(task, tmp_path)
        given = session.run([task.wide.vars.c_matrix_tfvar, task.softmax.vars.bias_0])
    assert_close(given, [np.stack([w[:8, :16], w[8:, 16:]]), b], 0)
    (error,) = [error for name, error in errors.items() if name.endswith("wide.w")]
    assert error == pytest.approx(np.linalg.norm([w[8:, :16], w[:8, 16:]]) / np.linalg.norm(w))
    assert len(errors) == 4 and f"wide.w: relative error {error:.1%}" in capsys.readouterr().out


@pytest.mark.parametrize("index", sorted(ROOT.glob("tests/stored/format-*/lingvo.index")))
def test_a_stored_checkpoint_restores(index):
    """Each was saved after 100 steps of this task."""
    with graph(pruning_hparams_dict=HPARAMS) as (task, session, saver):
        untrained = session.run(task.loss)
        saver.restore(session, str(index.with_suffix("")))
        assert [np.mean(m == 0) for m in session.run(matrices(task))] == [0.75] * 4
        assert session.run(task.loss) < untrained / 2


@pytest.mark.parametrize("hparams", [PRUNED, INPUT_OUTPUT], ids=["pruned", "factored"])
def test_evaluation_uses_the_moving_averages_of_the_compressed_weights(hparams):
    p = NextNumber.Params().Set(layer_options={"pruning_hparams_dict": hparams})
    p.train.ema_decay = 0.9
    with graph_mode() as session:
        model = base_model.SingleTaskModel.Params(p).Instantiate()
        model.ConstructFPropBPropGraph()
        task = model.GetTask()
        with tf.compat.v1.variable_scope("twin"):
            twin = build()
        averages = task.vars.Transform(lambda v: task.ema.average(v) if v.trainable else v)
        batch = task.input.GetPreprocessedInputBatch()
        with cluster_factory.SetEval(True):
            given = task.ComputePredictions(task.theta, batch)
            expected = twin.ComputePredictions(as_dense(task, averages), batch)
        session.run(tf.compat.v1.global_variables_initializer())
        for _ in range(3):
            session.run(task.train_op)
        assert_close(*session.run([given, expected]))


@pytest.mark.parametrize("hparams", [PRUNED, INPUT_OUTPUT], ids=["pruned", "factored"])
def test_a_frozen_inference_graph_gives_the_tasks_results(hparams, tmp_path):
    with graph(pruning_hparams_dict=hparams) as (task, session, saver):
        session.run(task.train_op)
        batch = task.input.GetPreprocessedInputBatch()
        ids, expected = session.run([batch.ids, task.ComputePredictions(task.theta, batch)])
        checkpoint = saver.save(session, str(tmp_path / "c"))
    p = NextNumber.Params().Set(layer_options={"pruning_hparams_dict": hparams})
    with graph_mode(), flagsaver.flagsaver():
        exported = inference_graph_exporter.InferenceGraphExporter.Export(
            base_model.SingleTaskModel.Params(p), freeze_checkpoint=checkpoint
        )
        given = predictor.Predictor(exported, device_type="cpu").Run("features", ids=ids)
    assert_close(given, expected)
    assert b"Compressproj" not in exported.SerializeToString()


@pytest.mark.parametrize("name", ["ProjectionLayer", "LSTM"])
def test_our_own_layers_install_the_hook_that_advances_their_schedules(name):
    sizes = {"input_dim": 4, "output_dim": 4}
    if name == "LSTM":
        sizes = {
            "cell": rnn_cell.LSTMCellSimple.Params().Set(num_input_nodes=4, num_output_nodes=4)
        }
    with mock.patch.object(stock, "install") as install:
        getattr(cpl, name).Params().Set(name="ours", **sizes).Instantiate()
    install.assert_called_once_with()


def test_a_dict_of_the_task_that_reaches_no_layer_is_an_error():
    p = NextNumber.Params()
    p.train.pruning_hparams_dict = HPARAMS
    with pytest.raises(ValueError, match="task has a train.pruning_hparams_dict that reaches no"):
        base_model.SingleTaskModel.Params(p).Instantiate()
