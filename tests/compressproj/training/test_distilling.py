import keras
import numpy as np
import pytest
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
