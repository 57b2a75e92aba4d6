"""Lingvo's speech encoder and translation model train, prune and restore by hparams alone."""

import os

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import base_input_generator, base_model, layers, optimizer, py_utils, schedule
from lingvo.tasks.asr import encoder
from lingvo.tasks.mt import model as translation

from tests.helpers import assert_close, normal
from tests.lingvo.test_task import matrices
from tests.lingvo.twins import graph_mode

pytestmark = pytest.mark.skipif(
    os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0",
    reason="set TF_ENABLE_ONEDNN_OPTS=0: with oneDNN, even the stock translation model can crash",
)

HPARAMS = {"target_sparsity": 0.75, "sparsity_function_end_step": 20, "block_width": 4}
PADDINGS = np.float32(np.arange(8) >= np.array([[8], [5], [7], [3]]))


class Frames(base_input_generator.BaseInputGenerator):
    def _InputBatch(self):
        frames = tf.constant(normal(np.random.default_rng(0), 4, 8, 16, 1))
        return py_utils.NestedMap(src_inputs=frames, paddings=tf.constant(PADDINGS))


class Speech(base_model.BaseTask):
    """Two bidirectional layers of projected LSTMs learn to give back their input."""

    def __init__(self, params):
        super().__init__(params)
        p = encoder.AsrEncoder.Params().Set(
            input_shape=[None, None, 16, 1],
            num_cnn_layers=0,
            conv_filter_shapes=[],
            conv_filter_strides=[],
            num_conv_lstm_layers=0,
            num_lstm_layers=2,
            lstm_cell_size=8,
            pad_steps=0,
        )
        p.lstm_tpl.Set(num_hidden_nodes=24, pruning_hparams_dict=HPARAMS)
        p.proj_tpl.pruning_hparams_dict = HPARAMS
        self.CreateChild("encoder", p)

    def ComputePredictions(self, theta, batch):
        return tf.transpose(self.encoder.FProp(theta.encoder, batch).encoded, [1, 0, 2])

    def ComputeLoss(self, theta, predictions, batch):
        errors = (predictions - batch.src_inputs[..., 0]) * (1 - batch.paddings[..., None])
        return {"loss": (tf.reduce_mean(errors**2), 1.0)}, {}


class Pairs(base_input_generator.BaseInputGenerator):
    def _InputBatch(self):
        ids = tf.constant(np.random.default_rng(0).integers(16, size=(4, 8)), tf.int32)
        paddings, before = tf.constant(PADDINGS), tf.pad(ids[:, :-1], [(0, 0), (1, 0)])
        return py_utils.NestedMap(
            src=py_utils.NestedMap(ids=ids, paddings=paddings),
            tgt=py_utils.NestedMap(ids=before, labels=ids, paddings=paddings, weights=1 - paddings),
        )


def speech():
    return Speech.Params().Set(input=Frames.Params())


def with_attention():
    p = translation.RNMTModel.Params().Set(input=Pairs.Params())
    embedding = layers.SimpleEmbeddingLayer.Params().Set(vocab_size=16, embedding_dim=16)
    encoder, decoder = p.encoder, p.decoder
    encoder.Set(emb=embedding.Copy(), lstm_cell_size=16, num_lstm_layers=1, encoder_out_dim=16)
    decoder.Set(emb=embedding.Copy(), source_dim=16, rnn_cell_dim=16, rnn_layers=2)
    decoder.attention.hidden_dim = 16
    decoder.softmax.Set(num_classes=16, num_shards=2)
    cells = [encoder.lstm_tpl, decoder.atten_rnn_cell_tpl, decoder.rnn_cell_tpl]
    for layer in [*cells, encoder.emb, decoder.emb, encoder.proj_tpl, decoder.softmax]:
        layer.pruning_hparams_dict = HPARAMS
    return p


def built(make):
    p = make().Set(name="task", random_seed=1)
    p.train.Set(
        optimizer=optimizer.Adam.Params(),
        learning_rate=0.03,
        lr_schedule=schedule.Constant.Params(),
    )
    model = base_model.SingleTaskModel.Params(p).Instantiate()
    model.ConstructFPropBPropGraph()
    return model.GetTask(), tf.compat.v1.train.Saver()


@pytest.mark.parametrize("make, count, loops", [(speech, 9, 4), (with_attention, 9, 3)])
def test_trains_prunes_and_restores(make, count, loops, library, tmp_path):
    with graph_mode() as session:
        task, saver = built(make)
        session.run(tf.compat.v1.global_variables_initializer())
        losses = [session.run([task.loss, task.train_op])[0] for _ in range(80)]
        expected, metrics = session.run([matrices(task), task.eval_metrics])
        checkpoint = saver.save(session, str(tmp_path / "c"))
        assert [op.type for op in session.graph.get_operations()].count(
            "CompressprojLoopV2"
        ) == loops
    assert losses[-1] < 0.7 * losses[0]
    assert [np.mean(matrix == 0) for matrix in expected] == [0.75] * count
    assert [value for name, (value, _) in metrics.items() if "sparsity/" in name] == [0.75] * count
    with graph_mode() as session:
        task, saver = built(make)
        saver.restore(session, checkpoint)
        assert_close(session.run([matrices(task), task.loss]), [expected, metrics["loss"][0]], 1e-6)
