"""Which matrices an export rounds, and that the model is as good afterwards."""

import tracemalloc
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
from compressproj.export import int8_error
from compressproj.export.traced import tflite
from compressproj.program import file
from tests.compressproj.export.program.test_int8 import ALL_ROUNDED
from tests.helpers import assert_close, every_structure, normal

pytestmark = pytest.mark.filterwarnings("ignore:export in int8", "ignore:.*before its schedules")


def error(found, expected):
    """Against what varies in each feature."""
    expected = np.float64(expected).reshape(-1, expected.shape[-1])
    off = np.float64(found).reshape(expected.shape) - expected
    return np.linalg.norm(off) / np.linalg.norm(expected - expected.mean(0))


def is_rounded(loaded, name, weights):
    return sum(each.bytes for each in loaded.operations if each.name == name) < 3 * weights


def readings(rng, count=400, features=32):
    """Each is in a unit of its own, and most are far from 0. Also their means and deviations."""
    deviation = 10 ** rng.uniform(-2, 3, features)
    mean = deviation * rng.choice([0, 30, 300], features)
    return np.float32(mean + deviation * rng.normal(size=(count, features))), mean, deviation


def on_readings(rng):
    """A model that standardises its inputs in its first matrix, as training would have it."""
    x, mean, deviation = readings(rng)
    first = layers.Dense(64, "tanh", name="first")
    model = keras.Sequential([keras.Input((32,)), first, layers.Dense(48, name="second")])
    kernel = first.kernel.numpy() / deviation[:, None]
    first.set_weights([kernel, -mean @ kernel])
    return model, x


def test_without_a_sample_raw_inputs_stay_in_floats_and_bounded_ones_do_not(exported, rng):
    model, x = on_readings(rng)
    assert error(exported(model, **ALL_ROUNDED)(x), model(x)) > 0.5
    with pytest.warns(UserWarning, match="of first stays .* A sample of real inputs") as caught:
        loaded = exported(model, quantize="int8")
    assert caught[0].filename.endswith("conftest.py")
    assert error(loaded(x), model(x)) < 0.01
    assert not is_rounded(loaded, "first", 32 * 64) and is_rounded(loaded, "second", 64 * 48)


BEFORE_A_MATRIX = {
    "a spectrum": (lambda x: ops.log(ops.abs(x) + 1e-6), False),
    "relu": (lambda x: layers.Dense(32, "relu")(x), False),
    "clipped readings": (lambda x: ops.clip(x, 0, 2000), False),
    "normalised readings": (lambda x: layers.LayerNormalization()(x), False),
    "gated readings": (lambda x: x * ops.sigmoid(x), False),
    "a ratio": (lambda x: ops.tanh(x) / ops.cos(x), False),
    "a sum over time": (lambda x: ops.sum(ops.tanh(x), 1), False),
    "an LSTM's c": (lambda x: layers.LSTM(32, return_state=True)(x)[2], False),
    "a cell with relu": (lambda x: layers.SimpleRNN(32, "relu")(x), False),
    "a GRU": (lambda x: layers.GRU(32)(x), True),
    "relu after tanh": (lambda x: layers.Dense(32, "relu")(ops.tanh(x)), True),
    "a normalised product": (lambda x: layers.LayerNormalization()(layers.Dense(32)(x)), True),
    "a table": (lambda x: layers.Embedding(99, 32)(ops.argmax(x, -1)), True),
}


@pytest.mark.parametrize("make, bounded", BEFORE_A_MATRIX.values(), ids=BEFORE_A_MATRIX)
def test_without_a_sample_a_matrix_is_rounded_if_the_model_bounds_its_inputs(
    make, bounded, exported
):
    x = keras.Input((None, 32))
    loaded = exported(keras.Model(x, layers.Dense(64, "tanh", name="it")(make(x))), quantize="int8")
    assert is_rounded(loaded, "it", 32 * 64) == bounded


def test_without_a_sample_a_bounded_matrix_that_is_plainly_ruined_stays_in_floats(exported):
    table, head = layers.Embedding(50, 32), layers.Dense(64, "tanh")
    model = keras.Sequential([keras.Input((None,), dtype="int32"), table, head])
    loud = np.float32([1e4, *[1] * 31])
    table.set_weights([table.embeddings * loud])
    head.set_weights([head.kernel / loud[:, None], head.bias])
    ids = np.arange(50)[None]
    assert error(exported(model, **ALL_ROUNDED)(ids), model(ids)) > 0.5
    assert error(exported(model, quantize="int8")(ids), model(ids)) < 1e-4


def test_with_a_sample_unlike_inputs_are_evened_out_and_rounded(exported, rng):
    model, x = on_readings(rng)
    with warnings.catch_warnings(action="error"):
        loaded = exported(model, quantize="int8", sample=x[:200], check=True)
    assert is_rounded(loaded, "first", 32 * 64) and is_rounded(loaded, "second", 64 * 48)
    assert error(loaded(x[200:]), model(x[200:])) < 0.02


@every_structure
def test_the_means_of_its_inputs_do_no_structure_harm(structure, exported, rng):
    layer = cp.ProjectionLayer(96, structure, name="it")
    model, x = keras.Sequential([keras.Input((64,)), layer]), normal(rng, 200, 64) + 200
    loaded = exported(model, sample=x[:100], check=True, **ALL_ROUNDED)
    expected = np.float64(x[100:]) @ np.float64(layer.to_dense())
    assert error(loaded(x[100:]), expected) < 0.03


@pytest.mark.medium
def test_a_cells_own_state_is_evened_out_and_streams(exported, rng):
    """Most units are stuck at 1, which leaves few levels for the small rest."""
    gru = layers.GRU(48, return_sequences=True, name="gru")
    model = keras.Sequential([keras.Input((None, 2)), gru])
    kernel, loop, bias = gru.get_weights()
    bias[0, 96:128] = 9
    bias[1] = -loop[:32].sum(0)
    gru.set_weights([kernel / 100, loop, bias])
    x = normal(rng, 8, 300, 2)
    expected = model(x).numpy()[:, 50:, 32:]
    loaded = exported(model, sample=x, **ALL_ROUNDED)
    assert error(exported(model, **ALL_ROUNDED)(x)[:, 50:, 32:], expected) > 0.3
    assert error(loaded(x)[:, 50:, 32:], expected) < 0.1 and is_rounded(loaded, "gru", 48 * 144)
    stream = loaded.stream(8)
    assert np.array_equal(np.concatenate([stream(x[:, :7]), stream(x[:, 7:])], 1), loaded(x))


def test_a_tied_table_keeps_its_rows_when_its_product_is_centred(exported, rng):
    ids, table = keras.Input((None,), dtype="int32"), layers.ReversibleEmbedding(200, 32)
    rows = table(ids)
    model = keras.Model(ids, [rows, table(rows * np.geomspace(1, 9, 32) + 50, reverse=True)])
    x = rng.integers(200, size=(20, 10))
    for found, expected in zip(exported(model, sample=x, **ALL_ROUNDED)(x), model(x), strict=True):
        assert 1e-4 < error(found, expected) < 0.02


def test_a_tied_product_is_evened_out_if_a_few_of_its_inputs_are_outliers(exported, rng):
    """As in GPT-2, the outliers meet small weights, so the other inputs matter as much."""
    sizes = np.where(np.arange(64) < 2, 100, 1).astype(np.float32)
    ids, table = keras.Input((None,), dtype="int32"), layers.ReversibleEmbedding(200, 64)
    hidden = keras.Input((None, 64))
    model = keras.Model([ids, hidden], [table(ids), table(hidden, reverse=True)])
    table.set_weights([normal(rng, 200, 64) / sizes])
    x = [rng.integers(200, size=(20, 10)), normal(rng, 20, 10, 64) * sizes]
    for found, expected in zip(exported(model, sample=x, **ALL_ROUNDED)(x), model(x), strict=True):
        assert 1e-4 < error(found, expected) < 0.02


def beside_a_knob(rng, level, knob):
    signal = np.float32(level) * normal(rng, 16, 30, 15)
    return np.concatenate([signal, np.broadcast_to(np.float32(knob), (16, 30, 1))], -1)


@pytest.mark.parametrize("knob", [1, np.linspace(0, 1, 16)[:, None, None]], ids=["set", "turned"])
def test_a_quiet_signal_beside_a_knob_keeps_its_accuracy_though_the_sample_is_loud(
    knob, exported, rng
):
    layer = layers.Dense(128, name="it")
    model = keras.Sequential([keras.Input((None, 16)), layer])
    layer.kernel.assign(layer.kernel * np.float32([*[8] * 15, 0.02])[:, None])
    loaded = exported(model, quantize="int8", sample=beside_a_knob(rng, 0.3, knob))
    quiet = beside_a_knob(rng, 0.003, 1)
    assert error(exported(model, **ALL_ROUNDED)(quiet), model(quiet)) > 0.3
    assert error(loaded(quiet), model(quiet)) < 0.03 and is_rounded(loaded, "it", 16 * 128)


@pytest.mark.medium
def test_a_few_quiet_examples_at_the_end_of_a_sample_keep_a_matrix_in_floats(exported, rng):
    """The hidden layer's bias drowns a quiet signal, and does not stand out in a loud one."""
    hidden = layers.Dense(64, "tanh", bias_initializer=keras.initializers.RandomNormal(0, 0.3))
    model = keras.Sequential([keras.Input((None, 16)), hidden, layers.Dense(32, name="head")])
    loud, quiet = normal(rng, 900, 40, 16), normal(rng, 100, 40, 16) / 300
    on_loud = exported(model, quantize="int8", sample=loud)
    assert is_rounded(on_loud, "head", 64 * 32) and error(on_loud(quiet), model(quiet)) > 0.3
    with pytest.warns(UserWarning, match="of head stays in float32, since its rounding alone"):
        on_both = exported(model, quantize="int8", sample=np.concatenate([loud, quiet]))
    assert error(on_both(quiet), model(quiet)) < 0.02


def cancelling(rng):
    """Its outputs are 1000 and a little, which is the difference of inputs that nearly agree."""
    steps = [layers.Dense(64, name="fine"), layers.Dense(64, name="calm")]
    model = keras.Sequential([keras.Input((32,)), *steps])
    steps[0].kernel.assign(steps[0].kernel - np.mean(steps[0].kernel, 0))
    steps[1].bias.assign(np.full(64, 1000))
    return model, normal(rng, 200, 1) * 100 + normal(rng, 200, 32)


def test_the_error_is_measured_against_what_varies_and_the_tolerance_can_be_set(exported, rng):
    model, x = cancelling(rng)
    with pytest.warns(UserWarning, match="A matrix of fine stays in float32") as caught:
        loaded = exported(model, quantize="int8", sample=x)
    assert "calm" not in str(caught[0].message) and 1e-3 < error(loaded(x), model(x)) < 0.02
    lenient = exported(model, quantize="int8", sample=x, tolerance=10)
    assert is_rounded(lenient, "fine", 32 * 64) and error(lenient(x), model(x)) > 0.2
    assert_close(exported(model, quantize="int8", sample=x, tolerance=0)(x), model(x), 1e-6)
    with pytest.raises(ValueError, match="tolerance must be a number from 0 up"):
        exported(model, quantize="int8", tolerance=np.nan)
    with pytest.raises(ValueError, match="needs quantize='int8'"):
        exported(model, tolerance=0.1)


def test_many_matrices_together_stay_within_twice_the_tolerance(exported, rng):
    steps = [layers.Dense(32, kernel_initializer="orthogonal") for _ in range(16)]
    model, x = keras.Sequential([keras.Input((32,)), *steps]), normal(rng, 200, 32)
    assert error(exported(model, **ALL_ROUNDED)(x), model(x)) > 0.025
    assert error(exported(model, quantize="int8", sample=x, tolerance=0.01)(x), model(x)) <= 0.02


def test_a_small_output_beside_a_large_one_counts(rng):
    expected = normal(rng, 100, 2) * np.float32([1000, 1])
    found = expected + np.float32([0, 0.5])
    measured = int8_error.error([(0, [])], lambda _: [expected], lambda _: [found])
    assert measured == pytest.approx(0.5 / expected[:, 1].std() / 2, rel=1e-4)


@pytest.mark.parametrize("rows", [np.s_[:1], [0] * 9], ids=["one", "the same"])
def test_a_sample_that_does_not_vary_vouches_for_nothing(rows, exported, rng):
    model, x = on_readings(rng)
    with pytest.warns(UserWarning, match="they do not vary in the sample"):
        assert error(exported(model, quantize="int8", sample=x[rows])(x), model(x)) < 0.01


@pytest.mark.parametrize("sizes", [(3, 2000), (20, 4), (300, 1)])
def test_a_matrix_that_int8_cannot_shrink_stays_in_floats_without_a_word(sizes, exported, rng):
    model = keras.Sequential([keras.Input(sizes[:1]), layers.Dense(sizes[1])])
    with warnings.catch_warnings(action="error"):
        loaded = exported(model, **ALL_ROUNDED)
    assert_close(loaded(x := normal(rng, 5, sizes[0])), model(x), 1e-6)


@pytest.mark.parametrize("shape", [(64, 50), (1, 3200)], ids=["many examples", "a long one"])
def test_the_memory_of_an_export_does_not_grow_with_its_sample(shape, exported, rng, monkeypatch):
    monkeypatch.setattr(int8_error, "_MOST_NUMBERS", 2**17)
    steps = [layers.Embedding(2000, 16), layers.Dense(2000)]
    model, peaks = keras.Sequential([keras.Input((None,), dtype="int32"), *steps]), []
    for sample in (rng.integers(2000, size=(2, 50)), rng.integers(2000, size=shape)):
        tracemalloc.start()
        exported(model, quantize="int8", sample=sample)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 3200 * 2000  # The outputs alone take four times that.


def test_a_dataset_is_measured_as_its_arrays_are(exported, rng):
    model, x = on_readings(rng)
    dataset = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).batch(7)
    found, expected = (exported(model, quantize="int8", sample=s)(x) for s in (dataset, x))
    assert np.array_equal(found, expected)


def test_a_damaged_affine_stage_is_refused(exported, rng, rt, tmp_path):
    model, x = on_readings(rng)
    exported(model, quantize="int8", sample=x)
    before, mark, after = (tmp_path / "model.cprt").read_bytes()[24:].partition(b"affine")
    shorter = np.int32(31).tobytes() + after[8:]
    with pytest.raises(ValueError, match="an affine stage lacks a scale for each shift"):
        rt.load(file.with_header(before + mark + shorter))


def test_a_keras_file_in_int8_spares_the_matrix_of_raw_readings(rng, tmp_path):
    model, x = on_readings(rng)
    with pytest.warns(UserWarning, match="first/kernel will be saved in floats"):
        cp.save(model, tmp_path / "model.keras", quantize="int8")
    assert 1e-3 < error(cp.load(tmp_path / "model.keras")(x), model(x)) < 0.01


@pytest.mark.parametrize("make", [on_readings, cancelling])
def test_a_tflite_file_stays_in_floats_if_int8_would_ruin_it(make, rng, tmp_path):
    (model, x), path = make(rng), tmp_path / "model.tflite"
    with pytest.warns(UserWarning, match="The TFLite file stays in float32"):
        cp.export(model, path, "tflite", quantize="int8", sample=x if make is cancelling else None)
    assert error(tflite.runners(path.read_bytes())[-1](input=x)["output"], model(x)) < 1e-3
