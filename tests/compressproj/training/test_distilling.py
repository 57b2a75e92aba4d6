import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, normal


def tagger(units, activation=None):
    gru = rc.GRU(units, return_sequences=True, name="gru")
    head = layers.Dense(4, activation, name="head")
    return keras.Sequential([keras.Input((None, 3)), layers.Masking(), gru, head])


def loss_of(student, teacher, x, hidden):
    distillation = cp.Distillation(student, teacher, hidden=hidden)
    distillation(x)
    return float(sum(distillation.losses))


@pytest.fixture
def padded(rng):
    x, real = normal(rng, 40, 6, 3), np.arange(6) < rng.integers(1, 7, (40, 1))
    return x * real[..., None], real


@pytest.mark.parametrize("kind", ["values", "probabilities", "logits"])
def test_the_loss_suits_the_kind_of_output_and_leaves_out_padding(kind, padded):
    x, real = padded
    student, teacher = (tagger(n, "softmax" if kind == "probabilities" else None) for n in (4, 8))
    if kind == "logits":
        teacher.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    q, p = (np.float64(model(x))[real] for model in (student, teacher))
    if kind == "logits":
        q, p = special.softmax(q, 1), special.softmax(p, 1)
    wanted = np.sum((q - p) ** 2) / np.sum(p**2)
    if kind != "values":
        wanted = special.rel_entr(p, q).sum(1).mean()
    assert loss_of(student, teacher, x, 0) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("units", [4, 8])
def test_hidden_states_are_compared_through_a_linear_map_if_their_widths_differ(units, padded):
    x, real = padded
    student, teacher = tagger(units), tagger(8)
    own, theirs = (np.float64(m.layers[1](m.layers[0](x)))[real] for m in (student, teacher))
    mapped = own if units == 8 else own @ np.linalg.lstsq(own, theirs)[0]
    added = loss_of(student, teacher, x, 2) - loss_of(student, teacher, x, 0)
    assert added == pytest.approx(2 * np.sum((mapped - theirs) ** 2) / np.sum(theirs**2), rel=0.02)


@pytest.mark.slow
def test_inputs_alone_train_a_pruned_student_and_the_teacher_stays(padded):
    x, _ = padded
    teacher = tagger(8)
    student, before = cp.compress(teacher, cp.Pruned(0.5)), teacher.get_weights()
    distillation = cp.Distillation(student, teacher)
    distillation.compile(keras.optimizers.Adam(0.02))
    start = np.mean((student(x) - teacher(x)) ** 2)
    distillation.fit(x, batch_size=8, epochs=8, verbose=0)
    assert np.mean((student(x) - teacher(x)) ** 2) < start / 3
    assert_close(teacher.get_weights(), before, 0)
    with pytest.raises(ValueError, match="compile with a loss"):
        distillation.train_step((x, teacher(x)))


@pytest.mark.slow
def test_stock_layers_of_two_widths_train_on_batches_of_two_sizes(padded):
    x, lstm = padded[0], layers.LSTM(8, return_sequences=True)
    teacher = keras.Sequential([keras.Input((None, 3)), lstm, layers.Dense(2)])
    distillation = cp.Distillation(cp.narrow(teacher, 0.5), teacher)
    distillation.compile(keras.optimizers.Adam(0.02))
    losses = distillation.fit(x, batch_size=16, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


def test_a_teacher_of_another_task_is_refused(padded):
    other = keras.Sequential([keras.Input((None, 3)), layers.Dense(5)])
    with pytest.raises(ValueError, match="for the same task"):
        loss_of(other, tagger(8), padded[0], 0)
    with pytest.raises(ValueError, match="hidden must be"):
        cp.Distillation(other, other, hidden=-1)


def constant(logits, head=None, loss=None):
    """A model that gives those logits through a `head`, which is an activation or a layer."""
    dense = layers.Dense(len(logits), None if isinstance(head, layers.Layer) else head)
    ending = [head] if isinstance(head, layers.Layer) else []
    model = keras.Sequential([keras.Input((1,)), dense, *ending])
    dense.set_weights([np.zeros((1, len(logits))), np.float32(logits)])
    if loss:
        model.compile(loss=loss)
    return model


def loss_and_gradient(student, teacher):
    distillation = cp.Distillation(student, teacher)
    with tf.GradientTape() as tape:
        distillation(np.zeros((2, 1), "float32"))
        loss = sum(distillation.losses)
    return float(loss), tape.gradient(loss, student.layers[0].bias).numpy()


FROM_LOGITS = {"loss": keras.losses.CategoricalCrossentropy(from_logits=True)}
SOFTMAX, SIGMOID = {"head": "softmax"}, {"head": "sigmoid"}


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (FROM_LOGITS, FROM_LOGITS),
        (SOFTMAX, SOFTMAX),
        ({}, SOFTMAX),
        (SOFTMAX, {}),
        (FROM_LOGITS, {}),
        ({"head": "log_softmax"}, {}),
        (SOFTMAX, {"head": "log_softmax"}),
    ],
)
def test_a_confidently_wrong_student_gets_the_true_divergence_whatever_the_heads(ours, theirs):
    q, p = np.array([0.0, 120, 1]), np.array([20.0, 0, 19])
    loss, gradient = loss_and_gradient(constant(q, **ours), constant(p, **theirs))
    wanted = special.softmax(p) @ (special.log_softmax(p) - special.log_softmax(q))
    assert loss == pytest.approx(wanted, rel=1e-5)
    assert_close(gradient, special.softmax(q) - special.softmax(p))


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (SIGMOID, SIGMOID),
        (SIGMOID, {}),
        ({}, {"head": layers.Lambda(tf.sigmoid)}),
        ({}, {"loss": keras.losses.BinaryCrossentropy(from_logits=True)}),
    ],
)
def test_a_sigmoid_is_compared_as_a_yes_or_no_in_each_place(ours, theirs):
    q, p = np.array([40.0, -1, 0.5]), np.array([-2.0, 3, 0.5])
    loss, gradient = loss_and_gradient(constant(q, **ours), constant(p, **theirs))
    each = sum(
        special.expit(s * p) * (special.log_expit(s * p) - special.log_expit(s * q))
        for s in (1, -1)
    )
    assert loss == pytest.approx(each.mean(), rel=1e-5)
    assert_close(gradient, (special.expit(q) - special.expit(p)) / 3)


def test_one_sigmoid_learns_from_a_softmax_of_two_and_a_regression_is_no_logit():
    loss, _ = loss_and_gradient(constant([-1.0], **SIGMOID), constant([1.0, 3], **SOFTMAX))
    wanted = special.rel_entr(special.softmax([1, 3]), special.softmax([0, -1])).sum()
    assert loss == pytest.approx(wanted, rel=1e-5)
    loss, _ = loss_and_gradient(constant([0.0], **SIGMOID), constant([0.25], loss="mse"))
    assert loss == pytest.approx(1)


@pytest.mark.parametrize("ours, theirs", [("sigmoid", "softmax"), ("softmax", "tanh")])
def test_heads_that_cannot_be_compared_are_refused(ours, theirs):
    with pytest.raises(ValueError, match="cannot be compared"):
        cp.Distillation(constant([1, 2, 3], ours), constant([1, 2, 3], theirs))


@pytest.mark.parametrize("activation, by_step", [(None, True), ("softmax", False)])
def test_sample_weights_weigh_the_outputs_and_the_hidden_states(activation, by_step, padded, rng):
    x, real = padded
    student, teacher = tagger(4, activation), tagger(8, activation)
    weights = np.float32(rng.integers(0, 3, real.shape if by_step else len(x)))
    w = np.broadcast_to(weights.reshape(len(x), -1), real.shape)[real][:, None]
    q, p = (np.float64(model(x))[real] for model in (student, teacher))
    own, theirs = (np.float64(m.layers[1](m.layers[0](x)))[real] for m in (student, teacher))
    mapped = own @ np.linalg.lstsq(own * w**0.5, theirs * w**0.5)[0]

    def relative(found, expected):
        return w.mean() * np.sum(w * (found - expected) ** 2) / np.sum(w * expected**2)

    wanted = np.mean(w.T * special.rel_entr(p, q).sum(1)) if activation else relative(q, p)
    for hidden, added in [(0, 0), (2, 2 * relative(mapped, theirs))]:
        distillation = cp.Distillation(student, teacher, hidden=hidden)
        distillation.compile("sgd", run_eagerly=True)
        found = distillation.evaluate(x, sample_weight=weights, batch_size=len(x), verbose=0)
        assert found == pytest.approx(wanted + added, rel=0.02 if hidden else 1e-3)
    distillation.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    options = {"validation_data": (x, None, 2 * weights), "batch_size": len(x), "verbose": 0}
    history = distillation.fit(x, sample_weight=weights, **options).history
    assert history["loss"] + history["val_loss"] == pytest.approx([found, 2 * found], rel=1e-3)


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x


@pytest.mark.medium
def test_a_teacher_keeps_its_weights_statistics_seeds_and_flags_though_it_shares_them(rng):
    shared = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.1)]
    teacher = keras.Sequential([keras.Input((3,)), *shared, Counting(), layers.Dense(2)])
    student = keras.Sequential([keras.Input((3,)), *shared, layers.Dense(2)])
    x = normal(rng, 64, 3)
    wanted, before = teacher(x), [variable.numpy() for variable in teacher.variables]
    start = np.mean((student(x) - wanted) ** 2)
    distillation = cp.Distillation(student, teacher)
    distillation.compile(keras.optimizers.AdamW(0.05))
    distillation.fit(x, batch_size=8, epochs=6, verbose=0)
    np.testing.assert_equal([variable.numpy() for variable in teacher.variables], before)
    assert all(layer.trainable for layer in teacher.layers) and len(teacher.trainable_weights) == 6
    assert np.mean((student(x) - wanted) ** 2) < start / 20
    with pytest.raises(ValueError, match="give a copy"):
        cp.Distillation(teacher, teacher)


@pytest.mark.parametrize("kind", [layers.GRU, rc.GRU])
def test_a_stateful_teacher_keeps_its_state_and_yet_goes_along_with_the_student(kind, rng):
    teacher = keras.Sequential([keras.Input((2, 3), 4), kind(5, stateful=True)])
    student, x = keras.models.clone_model(teacher), normal(rng, 4, 2, 3)
    student.set_weights(teacher.get_weights())
    distillation = cp.Distillation(student, teacher)
    for is_reset in (False, False, True):
        if is_reset:
            student.layers[0].reset_state()
        distillation(x)
        assert sum(distillation.losses) < 1e-10 and np.any(student.layers[0].states[0].numpy())
    assert not np.any(teacher.layers[0].states[0].numpy())


@pytest.mark.medium
def test_a_masked_model_has_the_same_loss_under_xla(rng):
    parts = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(8, name="hidden")]
    parts += [layers.Dense(5, "softmax")]
    teacher = keras.Sequential([keras.Input((6,), dtype="int32"), *parts])
    x, weights = rng.integers(9, size=(8, 6)), np.float32(rng.random((8, 6)))
    distillation = cp.Distillation(cp.narrow(teacher, {"hidden": 0.75}), teacher)
    distillation.compile("sgd", run_eagerly=True)
    wanted = distillation.test_on_batch(x, sample_weight=weights)
    distillation.compile("sgd", jit_compile=True)
    assert distillation.jit_compile
    assert distillation.train_on_batch(x, sample_weight=weights) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.medium
def test_checkpoints_hold_the_student_and_weights_alone_also_the_optimizer(rng, tmp_path):
    teacher = keras.Sequential([keras.Input((3,)), layers.Dense(8, "relu"), layers.Dense(2)])
    x, whole, weights = normal(rng, 16, 3), tmp_path / "a.keras", tmp_path / "a.weights.h5"
    first, second = (cp.Distillation(cp.compress(teacher, "LowRank(1)"), teacher) for _ in "12")
    first.compile("adam")
    saving = keras.callbacks.ModelCheckpoint
    first.fit(x, verbose=0, callbacks=[saving(whole), saving(weights, save_weights_only=True)])
    assert_close(cp.load(whole)(x), first.student(x), 0)
    (student := cp.compress(teacher, "LowRank(1)")).load_weights(weights)
    assert_close(student(x), first.student(x), 0)
    second.compile("adam")
    second.optimizer.build(second.trainable_variables)
    for write in (first.save_weights, functools.partial(keras.Model.save_weights, first)):
        write(weights)
        for variable in (state := [*second.weights, *second.optimizer.variables]):
            variable.assign(variable * 0)
        second.load_weights(weights)
        for found, wanted in zip(state, [*first.weights, *first.optimizer.variables], strict=True):
            np.testing.assert_array_equal(found, wanted)
