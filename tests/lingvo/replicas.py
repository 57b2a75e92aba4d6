"""Prints the masks after the steps of `HostDrivenTrainProgram`, on one CPU replica and on two.

It is a program of its own, since a process can split its CPU only before its first op.
"""

import json
import sys
from unittest import mock

import tensorflow as tf
from absl import flags
from lingvo.core import base_model, cluster_factory, py_utils

from compressproj import lingvo as cpl
from tests.lingvo.test_methods import Regression, X, Y


class Sharded(Regression):
    def ComputeLoss(self, theta, predictions, batch):
        return {"loss": (tf.nn.l2_loss(predictions - batch.y), 1.0)}, {}


def masks(structure, count):
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)])
    parts = [py_utils.NestedMap(x=X[i::count], y=Y[i::count]) for i in range(count)]
    batch = strategy.experimental_distribute_values_from_function(
        lambda context: parts[context.replica_id_in_sync_group].Transform(tf.constant)
    )
    with (
        cluster_factory.ForTestingWorker(),
        py_utils.VariableStore(),
        strategy.scope(),
        mock.patch.multiple(py_utils, _IsHostDrivenExecutor=lambda: True, _GLOBAL_STEP_TF2=None),
    ):
        p = base_model.SingleTaskModel.Params(Sharded.Params().Set(structure=structure))
        task = p.Instantiate().GetTask()

        def step(batch):
            with py_utils.GradientTape(persistent=True):
                task.FPropDefaultTheta(batch)
                task.BProp()

        train = tf.function(lambda: strategy.run(step, (batch,)), autograph=False)
        first = task.linear.vars.mask.numpy().tolist()
        for _ in range(4):
            train()
    last = strategy.experimental_local_results(task.linear.vars.mask)
    return {"first": first, "last": [mask.numpy().tolist() for mask in last]}


if __name__ == "__main__":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    flags.FLAGS.mark_as_parsed()
    py_utils.SetEagerMode(True)
    cpl.install()
    print(json.dumps([[masks(text, count) for count in (1, 2)] for text in sys.argv[1:]]))
