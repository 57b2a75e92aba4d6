"""The dtypes of the variables that hold whole numbers."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

import compressproj as cp
import recurrent as rc
from compressproj.backend import paths
from tests.helpers import STRUCTURES, assert_close, normal

WITH_STATE = [
    cp.Pruned(0.5, score=cp.AccumulatedGradient()),
    cp.Pruned(0.5, score=cp.Random(), regrow=cp.RigL(end_step=9)),
]


def dtypes_on_gpu(op):
    return {
        tf.as_dtype(number)
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
        if kernel.device_type in ("GPU", "DEFAULT")
        for constraint in kernel.constraint
        for number in constraint.allowed_values.list.type
    }


def test_every_variable_can_lie_on_a_gpu_and_be_sent_to_other_workers():
    sent = op_def_registry.get("CollectiveBcastSend").attr[0].allowed_values.list.type
    allowed = dtypes_on_gpu("VarHandleOp") & dtypes_on_gpu("AssignVariableOp")
    if not allowed:
        pytest.skip("this TensorFlow has no kernels for a GPU")

    def found():
        layers = [rc.GRU(8, structure, input_dim=8) for structure in [*STRUCTURES, *WITH_STATE]]
        return {tf.as_dtype(variable.dtype) for layer in layers for variable in layer.variables}

    assert {tf.int64, tf.uint32} <= found() <= allowed
    with tf.distribute.MirroredStrategy(["CPU"]).scope():
        assert {tf.int64} <= found() <= allowed & set(map(tf.as_dtype, sent))


def test_a_checkpoint_of_indices_goes_into_a_strategy_and_out_of_it(tmp_path):
    def sparse():
        return cp.ProjectionLayer(8, cp.BlockSparse(0.5), input_dim=8)

    first, last = sparse(), sparse()
    with tf.distribute.MirroredStrategy(["CPU"]).scope():
        between = sparse()
    assert not np.array_equal(first.theta["kernel/rows"], last.theta["kernel/rows"])
    for source, target in [(first, between), (between, last)]:
        path = tf.train.Checkpoint(layer=source).write(tmp_path / source.name)
        tf.train.Checkpoint(layer=target).read(path).assert_consumed()
    assert_close(last.to_dense(), first.to_dense())


def test_the_native_product_does_not_copy_the_indices(library):
    layer = cp.ProjectionLayer(8, cp.BlockSparse(0.5), input_dim=8, path="native")
    graph = tf.function(layer).get_concrete_function(tf.zeros([1, 8])).graph
    (product,) = (op for op in graph.get_operations() if op.type == "CompressprojProduct")
    assert product.inputs[2].op.type == "Bitcast"


@dataclasses.dataclass(frozen=True, repr=False)
class Fading(cp.Dense):
    """Halves its weights at each step, which it counts in int32."""

    def variables(self, shape):
        step = cp.Variable((), "int32", trainable=False, role="step")
        return super().variables(shape) | {"step": step}

    def init(self, shape, draw):
        return super().init(shape, draw) | {"step": np.int32(0)}

    def update(self, theta, step, shape):
        return {"w": theta["w"] * 0.5 ** tf.cast(step - theta["step"], tf.float32), "step": step}


@dataclasses.dataclass(frozen=True, repr=False)
class Counting(cp.Magnitude):
    def variables(self, grid, final):
        return {"seen": cp.Variable((), "int32", trainable=False)}

    def observe(self, theta, step):
        return {"seen": theta["seen"] + step - theta["step"]}


def test_a_structure_or_score_may_still_count_in_int32(rng):
    fading = cp.ProjectionLayer(4, Fading(), input_dim=4, name="fading")
    counting = cp.ProjectionLayer(4, cp.Pruned(0.5, score=Counting()), input_dim=4)
    model, before = keras.Sequential([fading, counting]), fading.to_dense().numpy()
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x = normal(rng, 3, 4)
    model.fit(x, x, batch_size=1, verbose=0, callbacks=[cp.PruningCallback()])
    assert_close(fading.to_dense(), before / 8)
    assert int(counting.theta["kernel/seen"]) == 3


def test_an_int32_variable_keeps_keras_from_compiling_for_a_gpu(monkeypatch):
    monkeypatch.setattr(paths, "accelerators", lambda: ["/physical_device:GPU:0"])
    assert not cp.ProjectionLayer(4, Fading(), input_dim=4).supports_jit
    assert cp.ProjectionLayer(4, cp.Pruned(0.5), input_dim=4).supports_jit


@pytest.mark.parametrize(
    ("structure", "bytes_a_weight"), [(cp.BlockSparse(0.5), 8), (cp.Clustered(4, 0.5), 5)], ids=repr
)
def test_a_saved_model_keeps_narrow_indices(structure, bytes_a_weight, tmp_path):
    model = keras.Sequential([keras.Input((256,)), cp.ProjectionLayer(64, structure)])
    cp.export(model, tmp_path / "served", "saved_model")
    (data,) = (tmp_path / "served/variables").glob("*.data-*")
    assert 0 < data.stat().st_size - bytes_a_weight * 256 * 64 // 2 < 8000
