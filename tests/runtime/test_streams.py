"""A stream's rows, saved states and sums, and the threads and copies of a model."""

import copy
import pickle
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import compressproj as cp
from tests.compressproj.export.program import models
from tests.helpers import ROOT, assert_close, normal, python

STORED = ROOT / "runtime" / "tests" / "stored"


@pytest.fixture(scope="module")
def carrier(tmp_path_factory):
    """A Keras model with every kind of state, and the path of its export."""
    keras.utils.set_random_seed(0)
    x, h = keras.Input((None, 4)), keras.Input((5,))
    masked, sequences = layers.Masking()(x), {"return_sequences": True}
    outputs = [
        layers.GRU(5, **sequences)(layers.Conv1D(3, 3, padding="causal")(x), initial_state=h),
        layers.LSTM(5, **sequences)(masked, initial_state=[h, 2 * h]),
        layers.SimpleRNN(2, **sequences)(x),
        layers.GlobalAveragePooling1D()(masked),
        *(ops.sum(x, 1), ops.max(x - 9, 1), ops.min(x + 9, 1)),
    ]
    model, path = models.shaken(keras.Model([x, h], outputs)), tmp_path_factory.mktemp("s") / "m"
    cp.export(model, path, "runtime", check=False)
    return model, path


def drawn(rng, steps):
    x = normal(rng, 3, steps, 4)
    x[1, 0] = 0  # This step is masked.
    return [x, normal(rng, 3, 5)]


def assign_a_row(stream):
    stream.state[1] = 0


def assign_an_edited_state(stream):
    state = stream.state
    state[1] = 0
    stream.state = state


def subtract_a_row(stream):
    stream.state[1] -= stream.state[1]


RESETS = [assign_a_row, assign_an_edited_state, subtract_a_row]
RESETS += [lambda s: s.reset(1), lambda s: s.reset(row=-2), lambda s: s.state[1].fill(0)]


@pytest.mark.medium
def test_a_row_that_is_reset_starts_anew_and_the_others_go_on(carrier, rt, rng):
    (model, path), first, second = carrier, drawn(rng, 4), drawn(rng, 3)
    anew, going_on = model(second), model([np.hstack([first[0], second[0]]), first[1]])
    expected = [np.array(y[:, 4:] if y.ndim == 3 else y) for y in going_on]
    for y, own in zip(expected, anew, strict=True):
        y[1] = own[1]
    for reset in RESETS:
        stream = rt.load(path).stream(3)
        stream(first)
        reset(stream)
        assert_close(stream(second), expected)
        assert stream.state[1].any()


@pytest.mark.parametrize("row", [3, -4, 0.5, [0]])
def test_a_row_outside_the_batch_is_named(row, carrier, rt):
    with pytest.raises(ValueError, match="row must be a whole number from 0 to 2, got"):
        rt.load(carrier[1]).stream(3).reset(row)


@pytest.mark.parametrize("steps", [0, 1, 41])
def test_a_saved_state_restores_exactly(steps, carrier, rt, rng):
    (model, path), (x, h) = carrier, drawn(rng, steps + 5)
    stream, fresh, used = (rt.load(path).stream(3) for _ in range(3))
    used(drawn(rng, 2))
    if steps:
        stream([x[:, :steps], h])
    saved, copies = stream.state, [copy.copy(stream), pickle.loads(pickle.dumps(stream, 0))]
    stream.state = stream.state
    found = stream([x[:, steps:], h])
    assert_close(found, [y[:, steps:] if y.ndim == 3 else y for y in model([x, h])])
    stream.state = fresh.state = used.state = saved
    for other in (stream, fresh, used, *copies):
        np.testing.assert_equal(other([x[:, steps:], h]), found)


def test_a_saved_state_and_its_stream_leave_each_other_alone(carrier, rt, rng):
    stream = rt.load(carrier[1]).stream(3)
    stream(drawn(rng, 2))
    saved, values = stream.state, stream.state.tolist()
    stream.state[0] = 0
    stream(drawn(rng, 2))
    assert saved.tolist() == values
    values = stream.state.tolist()
    saved[:] = 7
    assert stream.state.tolist() == values


def test_a_state_written_into_a_new_stream_goes_before_the_initial_state(exported, rng):
    x, h, gru = keras.Input((None, 4)), keras.Input((5,)), layers.GRU(5)
    stream = exported(keras.Model([x, h], gru(x, initial_state=h))).stream(3)
    (x, h), written = drawn(rng, 2), normal(rng, 3, 5)
    stream.state[:, :5] = written
    assert_close(stream([x, h]), gru(x, initial_state=written))


def test_a_state_that_has_come_to_zero_does_not_start_anew(exported):
    x, h = keras.Input((None, 1)), keras.Input((1,))
    adding = layers.SimpleRNN(1, "relu", kernel_initializer="ones", recurrent_initializer="ones")
    stream = exported(keras.Model([x, h], adding(x, initial_state=h))).stream()
    assert [stream([[[[step]]], [[5]]]).item() for step in (1, -9, 2)] == [6, 0, 2]


@pytest.mark.medium
def test_sums_do_not_drift_where_a_float_stops_counting(exported, rng):
    x = keras.Input((None, 1))
    masked = layers.GlobalAveragePooling1D()(layers.Masking()(x))
    model = exported(keras.Model(x, [ops.sum(x, 1), ops.mean(x, 1), masked]))
    x = rng.random((1, 2**24 + 2**21, 1), np.float32) + 20
    x[:, ::50] = 0
    total, stream = x.sum(dtype=np.float64), model.stream()
    stream(x[:, :-3000])
    frames = [stream(frame) for frame in np.split(x[:, -3000:], 3000, 1)]
    for found in (frames[-1], model(x)):
        expected = [total, total / x.size, total / np.count_nonzero(x)]
        np.testing.assert_allclose(np.ravel(found), expected, 3e-7)


@pytest.mark.parametrize("shape", [(400_000,), (200_000, 2)])
def test_sums_over_a_fixed_number_of_steps_do_not_drift(shape, exported):
    x = keras.Input((400_000,))
    model, x = keras.Model(x, ops.mean(ops.reshape(x, (-1, *shape)), 1)), np.full(x.shape[1], 20.1)
    np.testing.assert_allclose(exported(model)(x[None]), 20.1, 2e-6)


def test_a_sum_keeps_infinity_and_nan(exported):
    x = keras.Input((None, 4))
    model = exported(keras.Model(x, ops.sum(x, 1)))
    x = np.float32([[[np.inf, np.inf, np.nan, 3e38], [1, -np.inf, 1, 3e38], [1, 1, 1, 1]]])
    np.testing.assert_array_equal(model(x), [[np.inf, np.nan, np.nan, np.inf]])


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_model_pickles_without_its_file(protocol, rt, tmp_path):
    (path := tmp_path / "model.cprt").write_bytes((STORED / "structures.cprt").read_bytes())
    model = rt.load(path)
    path.unlink()
    x, expected = np.split(np.fromfile(STORED / "structures.f32", "<f4"), [3 * 12 * 6])
    assert_close(pickle.loads(pickle.dumps(model, protocol))(x.reshape(3, 12, 6)).ravel(), expected)


THREADS = """
import os, signal, sys, time
import numpy as np
import compressproj_runtime as rt

def comes_to(count):  # The kernel lists a thread for a moment after it has ended.
    while len(os.listdir("/proc/self/task")) != alone + count:
        time.sleep(0.001)

signal.alarm(120)
alone, x = len(os.listdir("/proc/self/task")), np.ones((1024, 1, 6), "float32")
first, second = rt.load(sys.argv[1]), rt.load(sys.argv[1])
expected, streams = first(x), [first.stream(1024, threads=2) for _ in range(3)]
second(x, threads=2)
comes_to(2)
if os.fork() == 0:
    signal.alarm(120)
    alone = 1
    np.testing.assert_allclose(streams[0](x), expected, atol=1e-5)
    comes_to(1)
    del first, second, streams
    comes_to(0)
    os._exit(0)
assert os.wait()[1] == 0
del first, streams
comes_to(1)
del second
comes_to(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_each_model_has_its_own_threads_which_end_with_it_also_after_a_fork(rt):
    result = python("-c", THREADS, STORED / "structures.cprt", OPENBLAS_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
