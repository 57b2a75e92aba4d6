"""A step of Lingvo's trainer, on a language model. It needs a Python that has Lingvo."""

import keras
import numpy as np
import tensorflow as tf

from .contenders import Job, Outputs

STEPS, BATCH, UNITS = 35, 20, 650


def run(vocabulary: int, fast: bool, structure: str | None = None) -> Job:
    """The trainer's own call: the train op and the metrics, in graph mode, with Adam."""
    from absl import flags
    from lingvo.core import base_model, cluster_factory, py_utils

    from compressproj import lingvo as cpl

    from ..examples import lingvo_lm

    flags.FLAGS.mark_as_parsed()
    py_utils.SetEagerMode(False)
    cpl.install(fast=fast)
    registered = lingvo_lm.Dense()
    registered.UNITS, registered.VOCABULARY = UNITS, vocabulary
    p = registered.Task().Set(input=registered.Train().Set(rows=BATCH, window=STEPS))
    p.train.learning_rate = 1e-4
    for layer in (p.lm.emb, *p.lm.rnns.cell_tpl, p.lm.softmax) if structure else ():
        layer.pruning_hparams_dict = {"structure": structure}
    with tf.Graph().as_default(), cluster_factory.ForTestingWorker(), py_utils.VariableStore():
        task = base_model.SingleTaskModel.Params(p).Instantiate().GetTask()
        batch = task.input.GetPreprocessedInputBatch()
        task.FPropDefaultTheta(batch)
        task.BProp()
        session = tf.compat.v1.Session(config=py_utils.SessionConfig())
        session.run(tf.compat.v1.global_variables_initializer())
    ids = np.random.default_rng(0).integers(vocabulary, size=(BATCH, STEPS + 1), dtype=np.int32)
    feed = {batch.ids: ids[:, :-1], batch.labels: ids[:, 1:]}

    def call() -> Outputs:
        return [session.run([task.train_op, task.eval_metrics], feed)[1]["loss"][0]]

    def expected() -> Outputs:
        with session.as_default():
            logits = tf.cast(cpl.to_keras(task, check=False)(ids[:, :-1]), tf.float64)
        return [np.mean(keras.losses.sparse_categorical_crossentropy(ids[:, 1:], logits, True))]

    share = 0.1 if structure else 1
    return Job(call, expected, 3 * STEPS * BATCH * share * UNITS * (16 * UNITS + vocabulary))
