"""A training step of a Lingvo Conformer. Importing this module needs Lingvo."""

import warnings

import numpy as np
import tensorflow as tf
from lingvo.core import (
    base_input_generator,
    base_model,
    cluster_factory,
    conformer_layer,
    optimizer,
    py_utils,
    schedule,
)
from lingvo.core.base_layer import BaseLayer
from lingvo.core.hyperparams import InstantiableParams
from lingvo.core.py_utils import NestedMap

from compressproj import lingvo as cpl
from compressproj.lingvo import reading

from .contenders import Job, normal

BLOCKS, WIDTH, BATCH, STEPS = 2, 512, 8, 128


class Regression(base_model.BaseTask):
    """Conformer blocks, as Lingvo sets them up by default, learn to give a batch's targets."""

    def __init__(self, params: InstantiableParams) -> None:
        super().__init__(params)
        block = conformer_layer.ConformerLayer.CommonParams(
            input_dim=WIDTH,
            is_causal=True,
            atten_num_heads=8,
            atten_left_context=64,
            atten_right_context=0,
            kernel_size=32,
            fflayer_hidden_dim=4 * WIDTH,
        )
        self.CreateChildren("blocks", [block] * BLOCKS)

    def ComputePredictions(self, theta: NestedMap, batch: NestedMap) -> tf.Tensor:
        flowing = NestedMap(features=batch.features, paddings=batch.paddings)
        for block, weights in zip(self.blocks, theta.blocks, strict=True):
            flowing = block.FProp(weights, flowing)
        return flowing.features

    def ComputeLoss(
        self, theta: NestedMap, predictions: tf.Tensor, batch: NestedMap
    ) -> tuple[dict, dict]:
        return {"loss": (tf.reduce_mean(tf.square(predictions - batch.targets)), 1.0)}, {}


def trainer_step(structure: str | None) -> Job:
    """The trainer's own call: the train op and the metrics, in graph mode, with Adam."""
    stock = Regression.Params().Set(name="task", random_seed=1)
    stock.input = base_input_generator.BaseInputGenerator.Params()
    stock.train.Set(optimizer=optimizer.Adam.Params(), learning_rate=1e-4)
    stock.train.lr_schedule = schedule.Constant.Params()
    with warnings.catch_warnings(action="ignore"):  # The depthwise convolutions stay dense.
        p = cpl.compress(stock, structure) if structure else stock
    arrays = NestedMap(
        features=normal(0, BATCH, STEPS, WIDTH), targets=normal(1, BATCH, STEPS, WIDTH)
    )
    arrays.paddings = np.zeros((BATCH, STEPS), np.float32)
    with tf.Graph().as_default(), cluster_factory.ForTestingWorker(), py_utils.VariableStore():
        task = base_model.SingleTaskModel.Params(p).Instantiate().GetTask()
        batch = arrays.Transform(lambda array: tf.compat.v1.placeholder(tf.float32, array.shape))
        task.FPropDefaultTheta(batch)
        task.BProp()
        twin = stock.Copy().Set(name="twin").Instantiate()
        expected = twin.FPropTower(_dense_theta(task), batch)[0]["loss"][0]
        session = tf.compat.v1.Session(config=py_utils.SessionConfig())
        session.run(tf.compat.v1.global_variables_initializer())
    feed = {batch[key]: array for key, array in arrays.items()}
    return Job(
        lambda: [session.run([task.train_op, task.eval_metrics], feed)[1]["loss"][0]],
        lambda: [session.run(expected, feed)],
        3 * BATCH * STEPS * BLOCKS * 23 * WIDTH**2 * (0.1 if structure else 1),
    )


def _dense_theta(layer: BaseLayer) -> NestedMap:
    """The weights with which a stock layer computes what `layer` does."""
    theta = reading.bound(layer, layer.theta).Transform(tf.convert_to_tensor)
    theta.update(py_utils.Transform(_dense_theta, layer.children))
    return theta
