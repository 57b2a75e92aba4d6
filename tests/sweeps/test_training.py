"""Each optimizer and callback of Keras against each pruning method.

The model is one projection. The oracle trains a plain variable by the same optimizer, with the
gradient and the method worked out in NumPy.
"""

import inspect
import math
import pickle
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, optimizers

import compressproj as cp
from tests.helpers import assert_close, normal, sparsity

SIZE, BATCH, STEPS = 8, 4, 12
rng = np.random.default_rng(0)
START, X, Y = normal(rng, SIZE, SIZE), normal(rng, 36 * BATCH, SIZE), normal(rng, 36 * BATCH, SIZE)
GRADUAL = cp.Polynomial(0.75, begin_step=1, end_step=9, frequency=2)

METHODS = {
    "gradual": cp.Pruned(GRADUAL),
    "rewinding": cp.Pruned(GRADUAL, rewind_to=3),
    "rigl": cp.Pruned(0.75, regrow=cp.RigL(end_step=20, frequency=4, fraction=0.6)),
    "set": cp.Pruned(0.75, regrow=cp.SET(end_step=20, frequency=4, fraction=0.6)),
    "accumulated": cp.Pruned(0.75, score=cp.AccumulatedGradient(threshold=0.15, frequency=3)),
    "first order": cp.Pruned(GRADUAL, score=cp.FirstOrder(decay=0.5)),
}


def several():
    return optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.SGD(0.05), {".*kernel.*": optimizers.Adagrad(0.05)})
    )


class RateWithoutConfig(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.05


WRAPPERS = (optimizers.Optimizer, optimizers.LossScaleOptimizer, optimizers.MultiOptimizer)
PLAIN = {
    name: kind
    for name, kind in inspect.getmembers(optimizers, inspect.isclass)
    if issubclass(kind, optimizers.Optimizer) and kind not in WRAPPERS
}
# Each gives the optimizer under test, and then the plain one that the oracle takes for it.
OPTIMIZERS = {name: (lambda kind=kind: (kind(0.02), kind(0.02))) for name, kind in PLAIN.items()}
OPTIMIZERS |= {
    "momentum": lambda: (optimizers.SGD(0.05, 0.9), optimizers.SGD(0.05, 0.9)),
    "amsgrad": lambda: tuple(optimizers.Adam(0.02, amsgrad=True) for _ in "ab"),
    "clipped": lambda: tuple(optimizers.SGD(0.1, global_clipnorm=0.3) for _ in "ab"),
    "accumulation": lambda: (
        optimizers.Adam(0.02, gradient_accumulation_steps=3),
        optimizers.Adam(0.02),
    ),
    "fixed loss scale": lambda: (
        optimizers.Adam(0.02, loss_scale_factor=64),
        optimizers.Adam(0.02),
    ),
    "loss scaling": lambda: (
        optimizers.LossScaleOptimizer(optimizers.Adagrad(0.05), dynamic_growth_steps=2),
        optimizers.Adagrad(0.05),
    ),
    "scaling and accumulation": lambda: (
        optimizers.LossScaleOptimizer(
            optimizers.Adam(0.02, gradient_accumulation_steps=2), dynamic_growth_steps=3
        ),
        optimizers.Adam(0.02),
    ),
    "ema": lambda: tuple(optimizers.Adam(0.02, use_ema=True, ema_momentum=0.7) for _ in "ab"),
    "ema with overwriting": lambda: tuple(
        optimizers.SGD(0.05, use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=5)
        for _ in "ab"
    ),
    "own schedule": lambda: (optimizers.Adagrad(RateWithoutConfig()), optimizers.Adagrad(0.05)),
    "several": lambda: (several(), optimizers.Adagrad(0.05)),
}


def largest(scores, count, allowed):
    order = np.argsort(-np.where(allowed, scores, -np.inf), axis=None, kind="stable")
    return np.isin(np.arange(scores.size), order[:count]).reshape(scores.shape)


class Oracle:
    def __init__(self, method, optimizer):
        self.method, self.optimizer, self.steps = method, optimizer, 0
        everything = np.ones(START.shape, bool)
        self.mask = largest(abs(START), 16, everything) if method in ("rigl", "set") else everything
        self.w = keras.Variable(START * self.mask, name="kernel")
        self.sum, self.movement, self.previous = 0, 0, START
        optimizer.build([self.w])

    def step(self, x, y, drawn):
        """`drawn` is our layer's mask after this step, which SET chooses at random."""
        gradient = 2 * x.T @ (x @ (self.w.numpy() * self.mask) - y) / y.size
        self.optimizer.apply([keras.ops.convert_to_tensor(gradient * self.mask)], [self.w])
        self.steps += 1
        scores = abs(self.w.numpy())
        if self.method in ("rigl", "set"):
            return self.regrow(scores, gradient, drawn)
        if self.method == "accumulated":
            return self.drop_by_gradient(gradient)
        if self.method == "first order":
            visible = self.w.numpy() * self.mask
            change, self.previous = abs(visible - self.previous), visible
            self.movement = 0.5 * self.movement + 0.5 * change / np.linalg.norm(change)
            scores *= self.movement
        if self.steps in (1, 3, 5, 7, 9):
            target = 0.75 * (1 - (1 - (self.steps - 1) / 8) ** 3)
            self.mask = largest(scores, 64 - math.floor(64 * target + 0.5), self.mask)
        if self.method == "rewinding" and self.steps == 3:
            self.early = self.w.numpy()
        if self.method == "rewinding" and self.steps == 9:
            self.restart(np.ones_like(self.mask), self.early)
        return None

    def regrow(self, scores, gradient, drawn):
        if self.steps % 4 == 0:
            count = int(0.3 * (1 + math.cos(math.pi * self.steps / 20)) * 16)
            left = largest(scores, 16 - count, self.mask)
            mask = left | largest(abs(gradient), count, ~left) if self.method == "rigl" else drawn
            assert mask.sum() == 16 and (mask >= left).all()
            self.restart(mask & ~self.mask, np.zeros_like(START))
            self.mask = mask

    def drop_by_gradient(self, gradient):
        self.sum = self.sum + gradient
        if self.steps % 3 == 0:
            left = (self.mask & (abs(self.sum) >= 0.15)).sum()
            self.mask, self.sum = largest(abs(self.sum), max(left, 16), self.mask), 0

    def restart(self, where, values):
        """Those weights get the state that a new optimizer has for them."""
        self.w.assign(np.where(where, values, self.w.numpy()))
        new = type(self.optimizer).from_config(self.optimizer.get_config())
        new.build([keras.Variable(self.w.numpy(), name="kernel")])
        for slot, fresh in zip(self.optimizer.variables, new.variables, strict=True):
            if slot.shape == self.w.shape:
                fresh = self.w if slot.name.endswith("average") else fresh
                slot.assign(np.where(where, fresh.numpy(), slot.numpy()))


def projection(method, built=True):
    layer = cp.ProjectionLayer(
        SIZE,
        METHODS[method],
        use_bias=False,
        kernel_initializer=keras.initializers.Constant(START),
        name="projection",
    )
    return keras.Sequential([keras.Input((SIZE,)), layer] if built else [layer]), layer


def kept(layer):
    return layer.structure.unpruned({"mask": layer.theta["kernel/mask"]}, cp.Shape(SIZE, SIZE))


def compare_with_the_oracle(method, name, built):
    (optimizer, plain), (model, layer) = OPTIMIZERS[name](), projection(method, built)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    together = getattr(inner, "gradient_accumulation_steps", None) or 1
    # Built inside a graph, this optimizer loses the first weights, of stock layers too.
    model.compile(optimizer, "mse", run_eagerly=name == "ScheduleFreeAdamW")
    oracle, rows, masks = Oracle(method, plain), BATCH * together, []
    watch = callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: masks.append(kept(layer)))
    for steps in (range(7), range(7, STEPS)):  # The first fit, and the second.
        part = np.s_[steps[0] * rows : (steps[-1] + 1) * rows]
        with warnings.catch_warnings(action="ignore"):
            both = [cp.PruningCallback(), watch]
            model.fit(X[part], Y[part], BATCH, verbose=0, shuffle=False, callbacks=both)
        for step in steps:
            part, drawn = np.s_[step * rows : (step + 1) * rows], masks[(step + 1) * together - 1]
            oracle.step(X[part], Y[part], drawn)
            np.testing.assert_array_equal(drawn, oracle.mask, f"at step {step + 1}")
        plain.finalize_variable_values([oracle.w])
        assert_close(layer.to_dense(), oracle.w.numpy() * oracle.mask, 2e-4)
    assert 0.2 < 1 - oracle.mask.mean() <= 0.75


@pytest.mark.sweep
@pytest.mark.parametrize("built", [True, False], ids=["built", "unbuilt"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("method", METHODS)
def test_fit_trains_and_prunes_as_the_oracle_does(method, name, built):
    compare_with_the_oracle(method, name, built)


@pytest.mark.medium
@pytest.mark.parametrize(
    "method, name",
    [("rigl", "ema"), ("rewinding", "loss scaling"), ("accumulated", "accumulation")],
)
def test_the_first_fit_of_an_unbuilt_model_is_that_of_the_oracle(method, name):
    compare_with_the_oracle(method, name, built=False)


# Each is made for a folder. None of them may change what is trained.
CALLBACKS = {
    "BackupAndRestore": lambda folder: callbacks.BackupAndRestore(folder / "backup", save_freq=2),
    "CSVLogger": lambda folder: callbacks.CSVLogger(folder / "log.csv"),
    "Callback": lambda _: callbacks.Callback(),
    "EarlyStopping": lambda _: callbacks.EarlyStopping("loss", patience=9),
    "History": lambda _: callbacks.History(),
    "LambdaCallback": lambda _: callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: None),
    "LearningRateScheduler": lambda _: callbacks.LearningRateScheduler(lambda _, rate: rate),
    "ModelCheckpoint": lambda folder: callbacks.ModelCheckpoint(
        folder / "m.weights.h5", save_weights_only=True
    ),
    "ProgbarLogger": lambda _: callbacks.ProgbarLogger(),
    "ReduceLROnPlateau": lambda _: callbacks.ReduceLROnPlateau("loss", patience=9),
    "SwapEMAWeights": lambda _: callbacks.SwapEMAWeights(),
    "TensorBoard": lambda folder: callbacks.TensorBoard(str(folder), histogram_freq=1),
    "TerminateOnNaN": lambda _: callbacks.TerminateOnNaN(),
}
NOT_RUN = {
    "CallbackList": "it is what runs the others",
    "OrbaxCheckpoint": "it needs JAX",
    "RemoteMonitor": "it only posts the logs to a server",
}


def test_every_callback_of_keras_is_covered():
    assert dict(inspect.getmembers(callbacks, inspect.isclass)).keys() == {*CALLBACKS, *NOT_RUN}


def fit(method, listed, built=True, **options):
    """Three epochs of four steps."""
    model, layer = projection(method, built)
    model.compile(optimizers.Adam(0.02, use_ema=True, ema_momentum=0.5), "mse")
    x, y = X[: 4 * BATCH], Y[: 4 * BATCH]
    model.fit(x, y, BATCH, 3, verbose=0, shuffle=False, callbacks=listed, **options)
    return layer


def in_order(other, ours_first):
    return [cp.PruningCallback(), other][:: 1 if ours_first else -1]


either_order = pytest.mark.parametrize("ours_first", [True, False], ids=["before", "after"])


@pytest.mark.sweep
@pytest.mark.filterwarnings("error:Training ended")
@either_order
@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("method", METHODS)
def test_another_callback_changes_nothing(method, name, ours_first, tmp_path):
    if name == "TensorBoard":
        pytest.importorskip("tensorboard")
    built = name == "BackupAndRestore" or ours_first  # Keras restores only into a built model.
    listed = in_order(CALLBACKS[name](tmp_path), ours_first)
    layer = fit(method, listed, built, validation_data=(X[:4], Y[:4]))
    assert_close(layer.to_dense(), fit(method, [cp.PruningCallback()]).to_dense())


@pytest.mark.sweep
@either_order
@pytest.mark.parametrize("save_freq", ["epoch", 4])
@pytest.mark.parametrize("method", METHODS)
def test_a_restored_backup_goes_on_to_the_same_weights(method, save_freq, ours_first, tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def listed():
        return in_order(callbacks.BackupAndRestore(tmp_path / "backup", save_freq), ours_first)

    with pytest.raises(KeyboardInterrupt):
        fit(method, [*listed(), callbacks.LambdaCallback(on_epoch_begin=crash)])
    # After a batch Keras notes the epoch as unfinished, and so repeats it.
    resumed, steps = fit(method, listed()), STEPS + 4 * (save_freq != "epoch")
    model, layer = projection(method)
    model.compile(optimizers.Adam(0.02, use_ema=True, ema_momentum=0.5), "mse")
    x, y = X[: 4 * BATCH], Y[: 4 * BATCH]
    model.fit(x, y, BATCH, steps // 4, verbose=0, shuffle=False, callbacks=[cp.PruningCallback()])
    assert int(resumed.theta["kernel/step"]) == steps
    assert_close(resumed.to_dense(), layer.to_dense())


@pytest.mark.medium
@either_order
def test_restoring_the_best_weights_is_named_as_the_cause(ours_first):
    stopping = callbacks.EarlyStopping("loss", min_delta=99, patience=9, restore_best_weights=True)
    with pytest.warns(UserWarning, match="at step 4, short.*come to step 12.*restore_best_weights"):
        layer = fit("gradual", in_order(stopping, ours_first))
    assert sparsity(layer.to_dense()) == 28 / 64


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options, other, cause",
    [
        ({}, callbacks.EarlyStopping("loss", min_delta=99), "A callback stopped the training"),
        ({"gradient_accumulation_steps": 4}, callbacks.Callback(), "12 batches made only 3 steps"),
    ],
)
def test_other_shortfalls_have_their_own_cause(options, other, cause):
    model, _ = projection("gradual")
    model.compile(optimizers.SGD(0.01, **options), "mse")
    with pytest.warns(UserWarning, match=cause):
        model.fit(X[:16], Y[:16], BATCH, 3, verbose=0, callbacks=in_order(other, True))


def test_a_frozen_layer_is_named_as_the_cause():
    frozen, layer = projection("gradual")
    layer.trainable = False
    model = keras.Sequential([frozen, keras.layers.Dense(SIZE)])
    model.compile("sgd", "mse")
    with pytest.warns(
        UserWarning, match="is 0.0% sparse at step 0.*trainable=False keeps its mask"
    ):
        model.fit(X, Y, BATCH, verbose=0, callbacks=[cp.PruningCallback()])


class Pair(keras.Model):
    """Trains two nets, each by an optimizer of its own, as a GAN does."""

    def __init__(self, nets, own, hidden):
        super().__init__()
        self.nets, self.built = nets, True
        self.own = (lambda: own) if hidden else own

    def train_step(self, batch):
        own = self.own() if callable(self.own) else self.own
        for net, optimizer in zip(self.nets, own, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((net(batch[0]) - batch[1]) ** 2)
            optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
        return {"loss": loss}


@pytest.mark.medium
@pytest.mark.parametrize("hidden", [False, True])
def test_each_layer_follows_the_optimizer_that_a_train_step_has_for_it(hidden):
    own = [optimizers.Adam(0.02), optimizers.Adam(0.02, gradient_accumulation_steps=2)]
    (fast, first), (slow, second) = projection("rewinding"), projection("rigl")
    pair = Pair([fast, slow], own, hidden)
    pair.compile()
    callback = cp.PruningCallback(optimizer=own if hidden else None)
    pair.fit(
        X[: 12 * BATCH], Y[: 12 * BATCH], BATCH, verbose=0, shuffle=False, callbacks=[callback]
    )
    for layer, method, rows in [(first, "rewinding", BATCH), (second, "rigl", 2 * BATCH)]:
        oracle = Oracle(method, optimizers.Adam(0.02))
        for begin in range(0, 12 * BATCH, rows):
            oracle.step(X[begin : begin + rows], Y[begin : begin + rows], None)
        assert_close(layer.to_dense(), oracle.w.numpy() * oracle.mask, 2e-4)
    if hidden:
        with pytest.raises(ValueError, match=r"pass PruningCallback\(optimizer="):
            pair.fit(X[:4], Y[:4], verbose=0, callbacks=[cp.PruningCallback()])


@pytest.mark.medium
def test_a_callback_that_has_run_can_be_pickled_and_used_again():
    callback = cp.PruningCallback()
    expected = fit("gradual", [callback]).to_dense()
    again = pickle.loads(pickle.dumps(callback))
    assert_close(fit("gradual", [again]).to_dense(), expected, 0)


def test_a_loop_of_ones_own_can_drive_the_callback():
    (model, _), callback = projection("gradual"), cp.PruningCallback()
    model.compile(optimizers.SGD(0.01), "mse")
    callback.set_model(model)
    callback.on_train_begin()
    for step in range(5):
        model.train_on_batch(X[:BATCH], Y[:BATCH])
        callback.on_train_batch_end(step % 2)
    with pytest.warns(UserWarning, match="65.6% sparse at step 5.*Train for longer"):
        callback.on_train_end()


def test_a_matrix_that_lora_has_frozen_is_not_regrown():
    model, layer = projection("set")
    before = layer.dense_matrix("kernel")
    layer.enable_lora(2)
    model.compile("sgd", "mse")
    model.fit(X[:20], Y[:20], BATCH, verbose=0, callbacks=[cp.PruningCallback()])
    assert_close(layer.dense_matrix("kernel"), before, 0)
