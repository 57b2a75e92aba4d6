"""Lingvo's FRNN, and our layer that stands in for it. They need a Python that has Lingvo."""

import numpy as np
import tensorflow as tf

from compressproj.reporting.timing import Traced

from .contenders import Job
from .sequences import Workload


def run(workload: Workload, stock: bool) -> Job:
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
