"""An export's format fits its path, its check fits the model, and its floats fit the numbers."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
from compressproj.export.lowering import rules
from compressproj.export.traced import tflite
from tests.helpers import assert_close, normal

PROGRAMS = ["model.cprt", "model.onnx"]
PATHS = [*PROGRAMS, "model.tflite", "folder"]


@pytest.fixture
def ship(rt, tmp_path):
    """Exports with the check and no `format`. The result runs the file for its one output."""

    def export(model, name, **options):
        cp.export(model, path := tmp_path / name, **options)
        if path.suffix.lower() == ".cprt":
            return rt.load(path)
        if path.suffix == ".onnx":
            return lambda x: onnxruntime.InferenceSession(path).run(None, {"input": x})[0]
        if path.suffix == ".tflite":
            return lambda x: tflite.runners(path.read_bytes())[0](input=x)["output"]
        return tf.saved_model.load(path)

    return export


@pytest.mark.parametrize("name", [*PATHS, "MODEL.CPRT", "version.2"])
def test_the_suffix_chooses_the_format(name, ship, rng):
    model, x = keras.Sequential([keras.Input((4,)), layers.Dense(3)]), normal(rng, 2, 4)
    assert_close(ship(model, name)(x), model(x))


def test_a_format_that_is_given_wins_over_the_suffix(rt, rng, tmp_path):
    model, x = keras.Sequential([keras.Input((4,)), layers.Dense(3)]), normal(rng, 2, 4)
    with pytest.warns(UserWarning, match="runtime export, although its suffix says onnx"):
        cp.export(model, tmp_path / "model.onnx", "runtime")
    assert_close(rt.load(tmp_path / "model.onnx")(x), model(x))


@pytest.mark.parametrize("given, kept", [("audio", "audio"), (None, "input")])
def test_a_sequential_model_keeps_the_name_of_its_input(given, kept, exported):
    model = keras.Sequential([keras.Input((None, 4), name=given), layers.GRU(3)])
    assert exported(model).inputs[0].name == kept


class Halves(layers.Layer):
    """Traced without a length, it crops nothing, and so is right at even lengths alone."""

    def call(self, x):
        odd = x[:, 1::2]
        return ops.sum(x[:, ::2][:, : odd.shape[1]], 1) * ops.sum(odd, 1)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("declared", [8, 9])
def test_a_length_is_freed_only_if_the_file_is_right_at_others(declared, name, check, ship, rng):
    run = ship(keras.Sequential([keras.Input((declared, 2)), Halves()]), name, check=check)
    x = normal(rng, 2, declared, 2)
    assert_close(run(x), x[:, 0:8:2].sum(1) * x[:, 1:8:2].sum(1))
    with pytest.raises(Exception, match="got|Got"):
        run(normal(rng, 2, 7, 2))


@pytest.mark.parametrize("name", PATHS)
def test_a_model_of_any_length_is_refused_if_it_is_wrong_at_some(name, ship):
    with pytest.raises(ValueError, match="Cannot export halves"):
        ship(keras.Sequential([keras.Input((None, 2)), Halves(name="halves")]), name)


def test_a_file_that_is_wrong_only_at_the_declared_length_gets_that_length(ship, monkeypatch, rng):
    def first_fifty(_, x):
        x = rules.lower_call(keras.src.ops.numpy.GetItem(), x, np.s_[:, :50]) if x.timed else x
        return rules.lower_call(layers.GlobalAveragePooling1D(), x)

    monkeypatch.setitem(rules._RULES, layers.GlobalMaxPooling1D, first_fifty)
    monkeypatch.setattr(layers.GlobalMaxPooling1D, "call", lambda _, x: ops.mean(x, 1))
    model = keras.Sequential([keras.Input((60, 2)), layers.GlobalMaxPooling1D()])
    x = normal(rng, 2, 60, 2)
    assert_close(ship(model, "model.cprt")(x), x.mean(1))


def convolutional(declared, taps):
    steps = [layers.Conv1D(2, taps), layers.Rescaling(2.0, name="twice")]
    last = [layers.GlobalMaxPooling1D(), layers.Activation("tanh")]
    return keras.Sequential([keras.Input((declared, 2)), *steps, *last])


@pytest.mark.parametrize(
    "name, declared, taps",
    [*((name, None, 7) for name in PATHS), ("model.cprt", 60, 7), ("model.cprt", None, 41)],
)
def test_the_check_takes_no_length_that_the_convolutions_use_up(name, declared, taps, ship, rng):
    model, x = convolutional(declared, taps), normal(rng, 2, 60, 2) / 4
    assert_close(ship(model, name)(x), model(x))


@pytest.mark.parametrize("taps", [7, 100])
def test_a_model_that_needs_long_sequences_is_still_checked(taps, ship, monkeypatch):
    monkeypatch.setitem(rules._RULES, layers.Rescaling, lambda _, x: x / 4)
    with pytest.raises(ValueError, match="Cannot export twice as onnx: its outputs are off"):
        ship(convolutional(None, taps), "model.onnx")


def wide_dense():
    return layers.Dense(2, dtype="float64")


class Shifted(layers.Layer):
    def call(self, x):
        return x + 1e9 - 1e9


IN_FLOAT64 = {
    "own layer": lambda: [keras.Input((3, 2)), Shifted(dtype="float64")],
    "input": lambda: [keras.Input((3, 2), dtype="float64"), layers.Dense(2)],
    "layer": lambda: [keras.Input((3, 2)), wide_dense(), layers.Dense(2)],
    "wrapped": lambda: [keras.Input((3, 2)), layers.TimeDistributed(wide_dense())],
    "cell": lambda: [keras.Input((3, 2)), layers.Bidirectional(layers.GRU(2, dtype="float64"))],
    "cast": lambda: [
        keras.Input((3, 2)),
        layers.Lambda(lambda x: ops.cast(ops.cast(x, "float64") + 1e9 - 1e9, "float32")),
    ],
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("place", IN_FLOAT64)
def test_float64_is_refused_wherever_it_is(place, name, ship):
    with pytest.raises(ValueError, match="uses float64.*write a SavedModel"):
        ship(keras.Sequential(IN_FLOAT64[place]()), name, check=False)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_numpy_constant_does_not_make_a_model_float64(name, ship):
    given, window = keras.Input((None, 8)), np.hanning(8)
    windowed = layers.Lambda(lambda x: x * window)(given)
    model = keras.Model(given, layers.Identity()(windowed / np.sqrt(2)))
    x = np.arange(16, dtype="float32").reshape(1, 2, 8)
    np.testing.assert_allclose(ship(model, name)(x), x * window / np.sqrt(2), 1e-6)


def test_a_saved_model_keeps_float64(ship):
    times = keras.Input((None,), dtype="float64")
    run = ship(keras.Model(times, times[:, 1:] - times[:, :-1]), "folder")
    np.testing.assert_array_equal(run(1.7e9 + np.arange(4.0)[None]), [[1, 1, 1]])


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    "dtype, function, fine, beyond",
    [
        ("int64", lambda x: ops.equal(x[:, 0], x[:, 1]), [2**24, 2**24 - 1], [2**24, 2**24 + 1]),
        ("int32", lambda x: x[:, 0] * x[:, 1], [4095, 4097], [4097, 4097]),
        ("int32", lambda x: ops.sum(x, 1), [2**24 - 2, 1], [2**24, 1]),
        ("uint8", lambda x: x[:, 0] - x[:, 1], [200, 100], [100, 200]),
        ("float32", lambda x: ops.cast(x, "int64"), [1e9, -2.5], [3e9, 0]),
    ],
)
def test_whole_numbers_are_exact_or_the_run_fails(dtype, function, fine, beyond, name, ship):
    given = keras.Input((2,), dtype=dtype)
    model = keras.Model(given, function(given))
    run, x = ship(model, name, check=False), np.array([fine], dtype)
    np.testing.assert_array_equal(run(x), model(x))
    with pytest.raises(Exception, match="whole numbers"):
        run(np.array([beyond], dtype))


def test_a_constant_that_float32_would_round_is_refused(ship):
    ids = keras.Input((2,), dtype="int64")
    with pytest.raises(ValueError, match="it holds 16,777,217"):
        ship(keras.Model(ids, ops.equal(ids, 2**24 + 1)), "model.onnx")
