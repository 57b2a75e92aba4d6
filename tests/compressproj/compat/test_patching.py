"""What `compat` takes from Keras and TensorFlow is still there, and its loss would be loud."""

import ast

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam, LossScaleOptimizer, Optimizer, RMSprop

import compressproj as cp
from compressproj.compat import callbacks, optimizers, patching, probes, tracing, weights
from tests.helpers import ROOT, assert_close


def looked_up():
    """Each name that the source gives to `patching.find`. tf_keras is not always installed."""
    for file in sorted((ROOT / "compressproj").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "patching.find":
                name = node.args[0]
                if isinstance(name, ast.Constant) and not name.value.startswith("tf_keras"):
                    yield name.value


@pytest.mark.parametrize("name", sorted(set(looked_up())))
def test_each_name_that_is_looked_up_exists(name):
    assert patching.find(name) is not None


class Subclass(Adam):
    pass


@pytest.mark.parametrize(
    "use",
    [
        lambda: patching.find("keras.src.gone"),
        lambda: patching.find("keras.src.backend:gone"),
        lambda: patching.require(Subclass(), "beta_1", "gone"),
        lambda: patching.wrap(keras.ops, "gone", print),
    ],
)
def test_a_missing_name_is_reported_with_the_version_and_a_remedy(use):
    words = rf"\.gone, which keras {keras.__version__} does not have; install keras 3\.\d+"
    with pytest.raises(RuntimeError, match=words):
        use()


def test_a_replacement_is_handed_the_stock_function():
    class Owner:
        def double(self, x):
            return 2 * x

    patching.wrap(Owner, "double", lambda stock, self, x: stock(self, x) + 1)
    assert Owner().double(x=3) == 7


def test_kept_only_refuses_a_keras_without_the_methods_that_it_replaces(monkeypatch):
    owner = next(base for base in Optimizer.__mro__ if "_clip_gradients" in vars(base))
    monkeypatch.delattr(owner, "_clip_gradients")
    with pytest.raises(RuntimeError, match="SGD._clip_gradients, which keras"):
        cp.kept_only(SGD(), keras.layers.Dense(1))


def test_kept_only_refuses_to_clip_what_keras_has_clipped_in_another_way():
    class Moved(SGD):
        def _backend_apply_gradients(self, gradients, variables):
            clipped = SGD._clip_gradients(self, gradients)
            self._apply_weight_decay(variables)
            self._backend_update_step(clipped, variables, self.learning_rate)

    optimizer = cp.kept_only(Moved(clipnorm=1.0), keras.layers.Dense(1))
    with pytest.raises(RuntimeError, match="calls Optimizer._clip_gradients, which keras"):
        optimizer.apply([tf.ones([2])], [keras.Variable(np.ones(2, "float32"))])


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: SGD(), 0),
        (lambda: SGD(momentum=0.5), 1),
        (lambda: Adam(amsgrad=True), 3),
        (lambda: RMSprop(centered=True, momentum=0.5), 3),
    ],
)
def test_all_slots_of_an_optimizer_are_found(make, count):
    optimizer, w = cp.kept_only(make(), keras.layers.Dense(1)), keras.Variable(np.ones((2, 2)))
    optimizer.build([w])
    assert len(optimizers.OwnStep.of(optimizer).slots(w)) == count
    assert len(optimizers.slots_by_name(optimizer, w)) == count


def test_the_moving_average_and_the_rate_are_where_they_are_looked_for():
    optimizer, w = SGD(lambda: 0.1, use_ema=True), keras.Variable(np.ones((2, 2)))
    optimizer.build([w])
    assert list(optimizers.slots_by_name(optimizer, w)) == [optimizers.MOVING_AVERAGE]
    assert optimizers.config_without_rate(optimizer)["learning_rate"] == 1
    assert optimizers.initial_accumulator(tf.compat.v1.train.AdagradOptimizer(1.0, 0.25)) == 0.25


@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (lambda: SGD(gradient_accumulation_steps=2), 1),
        (lambda: SGD(gradient_accumulation_steps=2, use_ema=True), 1),
        (lambda: LossScaleOptimizer(SGD(gradient_accumulation_steps=2), initial_scale=8.0), 8),
    ],
)
def test_a_probe_receives_the_mean_of_the_true_gradients(make, scale):
    optimizer, w, probe = make(), keras.Variable(0.0), keras.Variable(0.0)
    probes.mark(probe)
    for gradient in (1.0, 3.0):
        optimizer.apply([tf.constant(1.0), tf.constant(gradient * scale)], [w, probe])
    assert_close(probe, 2.0)


def test_a_callback_finds_the_list_that_calls_it():
    found = []
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: found.append(callbacks.running_list(callback))
    )
    listed = keras.callbacks.CallbackList([callback])
    listed.on_train_begin()
    assert found == [listed]


def test_a_built_layer_takes_a_weight_that_has_a_value_and_is_checkpointed(tmp_path):
    layer = keras.layers.Dense(1)
    layer.build((None, 1))
    with keras.StatelessScope(), weights.unlocked(layer):
        weights.add_checkpointed_weight(layer, "late", shape=(), initializer="ones")
        path = tf.train.Checkpoint(layer=layer).write(tmp_path / "layer")
    assert tf.train.load_variable(path, "layer/late/.ATTRIBUTES/VARIABLE_VALUE") == 1


def test_the_seeds_of_random_ops_are_set_and_restored():
    tf.random.set_seed(0)
    expected = tf.random.uniform([])
    tf.random.set_seed(0)
    with tracing.own_operation_seeds():
        tracing.reseed_operations(1)
        assert tf.random.uniform([]) != expected
    assert tf.random.uniform([]) == expected


def test_a_tape_says_which_inputs_need_no_gradient(library, monkeypatch):
    stock, found = tracing.skipped_inputs, []
    monkeypatch.setattr(tracing, "skipped_inputs", lambda op: found.append(stock(op)) or ())
    layer = cp.ProjectionLayer(2, input_dim=2, path="native")
    with tf.GradientTape() as tape:
        y = layer(tf.ones([1, 2]))
    tape.gradient(y, layer.trainable_variables)
    assert 0 in found[0] and 1 not in found[0]


def test_a_function_and_a_variable_tell_how_they_were_made():
    copy = tracing.traced_like(tf.function(abs, jit_compile=True), lambda: tracing.compiling())
    assert copy() and not tracing.needs_session(tf.Variable(0.0))
    with tf.Graph().as_default():
        assert tracing.needs_session(tf.Variable(0.0))
