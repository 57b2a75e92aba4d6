"""Fine-tuning with int8's rounding, and saving in int8."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
import recurrent as rc
from tests.compressproj.export.program.test_int8 import product, relative_error, rounded
from tests.helpers import assert_close, every_structure, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*before its schedules")


def projection(structure):
    return keras.Sequential([keras.Input((32,)), cp.ProjectionLayer(48, structure, use_bias=False)])


@every_structure
def test_the_forward_pass_is_that_of_the_runtime(structure, exported, rng):
    model, x = cp.with_rounding(plain := projection(structure)), normal(rng, 5, 32)
    found = exported(model, quantize="int8", check=True)(x)
    assert_close(tf.function(model, autograph=False)(x), model(x))
    assert relative_error(found, model(x)) < relative_error(found, plain(x)) / 5


@pytest.mark.parametrize("inputs", [True, False])
def test_the_gradients_pass_through_the_rounding(inputs, rng):
    model = keras.Sequential([keras.Input((32,)), layers.Dense(48, use_bias=False)])
    w, x, dy = model.get_weights()[0], tf.constant(normal(rng, 5, 32)), normal(rng, 5, 48)
    tuned = cp.with_rounding(model, inputs=inputs)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tuned(x)
    dx, dw = tape.gradient(y, [x, *tuned.trainable_weights], tf.constant(dy))
    seen = rounded(x, 1) if inputs else x.numpy()
    assert_close([y, dx, dw], [seen @ rounded(w, 0), dy @ rounded(w, 0).T, seen.T @ dy], 1e-5)


@pytest.mark.parametrize("make", [rc.LSTM, rc.GRU], ids=["LSTM", "GRU"])
def test_a_recurrent_layer_rounds_its_state_and_has_autodiffs_gradients(make, exported, rng):
    x, found = normal(rng, 2, 4, 8), []
    for path in ("auto", "reference"):
        keras.utils.set_random_seed(0)
        layer = make(16, cp.Pruned(0.5, (2, 4)), return_sequences=True, path=path)
        tuned = cp.with_rounding(keras.Sequential([keras.Input((None, 8)), layer]))
        with tf.GradientTape() as tape:
            y = tuned(x)
        found.append([y, *tape.gradient(y, tuned.trainable_weights)])
    assert_close(*found, 1e-3)
    assert relative_error(exported(tuned, quantize="int8")(x), y) < 1e-3


@pytest.mark.medium
def test_fine_tuning_wins_back_what_rounding_lost(exported, rng):
    """The first input's large weights leave the others few levels, though it is always 0."""
    model = keras.Sequential([keras.Input((8,)), layers.Dense(64), layers.Dense(4)])
    kernel, *others = model.get_weights()
    model.set_weights([np.vstack([np.full((1, 64), 60), kernel[1:]]), *others])
    x = normal(rng, 256, 8) * np.float32([0, *[1] * 7])
    y, tuned = model(x).numpy(), cp.with_rounding(model)
    tuned.compile(keras.optimizers.Adam(3e-3), "mse")
    tuned.fit(x, y, epochs=12, verbose=0)
    before = relative_error(cp.with_rounding(model)(x), y)
    assert relative_error(exported(tuned, quantize="int8")(x), y) < before / 2


def test_a_model_that_rounds_only_its_weights_keeps_those_in_floats_too(exported, rng):
    tuned, x = (
        cp.with_rounding(plain := projection(cp.Pruned(0.5)), inputs=False),
        normal(rng, 5, 32),
    )
    with pytest.warns(UserWarning, match="nothing in the model bounds"):
        found = exported(tuned, quantize="int8")(x)
    assert_close(found, x @ rounded(plain.layers[0].to_dense(), 0), 1e-5)


def test_a_nested_layer_that_was_tuned_for_rounding_is_rounded(exported, rng):
    inner = keras.Sequential([keras.Input((None, 8)), layers.Bidirectional(layers.GRU(6))])
    tuned = cp.with_rounding(plain := keras.Sequential([keras.Input((None, 8)), inner]))
    found = exported(tuned, quantize="int8")(x := normal(rng, 3, 2, 8))
    assert relative_error(found, tuned(x)) < relative_error(found, plain(x)) / 5


def test_a_rounding_model_is_saved_and_its_export_in_floats_warns(exported, rng, tmp_path):
    plain, x = projection(cp.Pruned(0.5)), normal(rng, 5, 32)
    cp.save(tuned := cp.with_rounding(cp.with_rounding(plain)), tmp_path / "model.keras")
    assert_close(cp.load(tmp_path / "model.keras")(x), tuned(x))
    assert_close(tuned(x), product(x, plain.layers[0].to_dense()), 1e-5)
    with pytest.warns(UserWarning, match="this export does not round"):
        assert_close(exported(tuned, check=True)(x), plain(x))
    with pytest.raises(ValueError, match="has a mask or a schedule"):
        projection("Rounded(Pruned(0.5))")


@every_structure
def test_every_structure_is_saved_in_int8(structure, rng, tmp_path):
    model, x = projection(structure), normal(rng, 5, 32)
    cp.save(model, tmp_path / "model.keras", quantize="int8")
    loaded = cp.load(tmp_path / "model.keras")
    assert loaded.layers[0].structure == structure
    assert relative_error(loaded(x), model(x)) < 0.02


@pytest.mark.parametrize(
    "structure", [None, cp.Pruned(0.8, (4, 16)), cp.BlockSparse(0.8)], ids=repr
)
def test_a_saved_weight_takes_a_byte_and_is_rounded_by_its_outputs_scale(structure, tmp_path):
    lstm = rc.LSTM(250, structure) if structure else layers.LSTM(250)
    model = keras.Sequential([keras.Input((None, 250)), lstm])
    cp.save(model, tmp_path / "floats.keras")
    cp.save(model, tmp_path / "int8.keras", quantize="int8")
    *kernels, bias = map(np.asarray, lstm.to_dense() if structure else lstm.get_weights())
    expected = [*(rounded(kernel, 0) for kernel in kernels), bias]
    for found, wanted in zip(
        cp.load(tmp_path / "int8.keras").layers[0].to_dense(), expected, strict=True
    ):
        assert np.mean(np.abs(found - wanted) > 1e-6) < 1e-4  # A tie may fall either way.
    saved = (tmp_path / "floats.keras").stat().st_size - (tmp_path / "int8.keras").stat().st_size
    assert saved > 3 * sum(map(np.count_nonzero, kernels)) - 20_000


def test_saving_in_int8_names_what_it_cannot_round(tmp_path):
    own = keras.Sequential([keras.Input((6, 4)), layers.DepthwiseConv1D(3, name="deep")])
    with pytest.warns(UserWarning, match="deep/kernel will be saved in floats"):
        cp.save(own, tmp_path / "model.keras", quantize="int8")
    broken = projection(cp.Dense())
    broken.set_weights([np.full((32, 48), np.nan)])
    with pytest.raises(ValueError, match="kernel holds NaN"):
        cp.save(broken, tmp_path / "model.keras", quantize="int8")
    assert cp.load(tmp_path / "model.keras").layers[0].name == "deep"
    with pytest.raises(ValueError, match="'int4'"):
        cp.save(own, tmp_path / "model.keras", quantize="int4")


def test_a_pruned_convolution_can_be_rounded():
    model = keras.Sequential([keras.Input((6, 4)), layers.Conv1D(8, 3)])
    frozen = cp.freeze(cp.compress(model, cp.Pruned(0.5)))
    exact, rounded = (np.asarray(m.layers[0].kernel) for m in (frozen, cp.with_rounding(frozen)))
    assert 0 < np.abs(rounded - exact).max() <= np.abs(exact).max() / 254 * 1.001  # half a step
