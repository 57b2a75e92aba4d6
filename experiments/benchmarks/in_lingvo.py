"""Lingvo's FRNN beside our layer, and steps of its trainer. They need a Python with Lingvo."""

import keras
import numpy as np
import tensorflow as tf

from compressproj.reporting.timing import Traced

from .contenders import Job, Outputs
from .sequences import Workload

STEPS, BATCH, UNITS = 35, 20, 650  # of the language model


def layer_step(workload: Workload, stock: bool) -> Job:
    from absl import flags
    from lingvo.core import py_utils, rnn_cell, rnn_layers

    from compressproj import lingvo as cpl

    flags.FLAGS.mark_as_parsed()
    py_utils.SetEagerMode(True)
    cell = rnn_cell.LSTMCellSimple.Params().Set(
        num_input_nodes=workload.features, num_output_nodes=workload.hidden
    )
    cell.cell_value_cap = None
    layer = (
        (rnn_layers.FRNN if stock else cpl.LSTM).Params().Set(name="lstm", cell=cell).Instantiate()
    )
    twin = workload.layer()
    if stock:
        variables, weights = layer.cell.vars, twin.export_weights("lingvo")
    else:
        variables, weights = layer.vars, twin.export_weights("keras")
    for name, value in weights.items():
        variables[name].assign(value)

    def step(x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y, _ = layer.FPropDefaultTheta(x, tf.zeros([workload.steps, workload.batch, 1]))
        return [y, *tape.gradient(y, [x, *variables.Flatten()], dy)]

    traced = Traced(step, *(tf.constant(array.swapaxes(0, 1)) for array in workload.data()))

    def call() -> list[np.ndarray]:
        return [np.asarray(result).swapaxes(0, 1) for result in traced()[:2]]

    return workload.job(call, twin.to_dense)


def trainer_step(vocabulary: int, fast: bool, structure: str | None = None) -> Job:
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
    if structure:
        for layer in (p.lm.emb, *p.lm.rnns.cell_tpl, p.lm.softmax):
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


def conformer_step(structure: str | None = None) -> Job:
    from absl import flags
    from lingvo.core import py_utils

    from . import lingvo_conformer

    flags.FLAGS.mark_as_parsed()
    py_utils.SetEagerMode(False)
    return lingvo_conformer.trainer_step(structure)
