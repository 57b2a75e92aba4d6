"""Quick tests of `from_tfmot`. `with_tfmot.py` has more, and `tests/sweeps` has every layer."""

import importlib
import importlib.util
import json
import os
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.importers.tf_keras.layers import literals, operations
from tests.helpers import assert_close, normal, python

needs_tfmot = pytest.mark.skipif(
    not os.environ.get("CI") and not importlib.util.find_spec("tensorflow_model_optimization"),
    reason="it needs the extra 'tfmot'",
)


@pytest.fixture
def k():
    """Unlike tfmot, tf_keras leaves `tf.keras` as it is."""
    return (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("tf_keras")


@needs_tfmot
@pytest.mark.slow
def test_with_tfmot():
    result = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("with_tfmot.py")
    )
    assert result.returncode == 0, result.stdout


def test_an_lstm_keeps_its_dropout(k, rng):
    old = k.Sequential([k.Input((3, 4)), k.layers.LSTM(4, dropout=0.2, recurrent_dropout=0.3)])
    new, x = cp.from_tfmot(old), normal(rng, 2, 3, 4)
    assert_close(new(x), old(x))
    assert (new.layers[0].dropout, new.layers[0].recurrent_dropout) == (0.2, 0.3)


def test_the_old_hard_sigmoid_exports_in_a_cell_and_outside(k, exported, rng):
    lstm = k.layers.LSTM(4, recurrent_activation="hard_sigmoid")
    old = k.Sequential([k.Input((3, 4)), lstm, k.layers.Dense(4, "hard_sigmoid")])
    x = 4 * normal(rng, 2, 3, 4)
    assert_close(exported(cp.from_tfmot(old))(x), old(x))


def test_a_mask_passes_through_recurrent_layers_and_a_file(k, rng, tmp_path):
    layers = [k.layers.SimpleRNN(4, return_sequences=True), k.layers.SimpleRNN(4)]
    old = k.Sequential([k.Input((None,)), k.layers.Embedding(9, 4, mask_zero=True), *layers])
    old.set_weights([rng.normal(size=weight.shape) for weight in old.weights])
    cp.save(cp.from_tfmot(old), tmp_path / "model.keras")
    padded = cp.load(tmp_path / "model.keras")(np.array([[3, 4, 5, 0, 0]]))
    assert_close(padded, old(np.array([[3, 4, 5]])))


def test_text_attention_and_spatial_dropout_come_over(k):
    text = k.Input((1,), dtype="string")
    ids = k.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=3)(text)
    h = k.layers.SpatialDropout1D(0.1)(k.layers.Embedding(4, 4)(ids))
    old, x = k.Model(text, k.layers.MultiHeadAttention(2, 2)(h, 1 - h)), tf.constant([["b a c"]])
    assert_close(cp.from_tfmot(old)(x), old(x))


def test_ops_and_lambdas_come_over(k, rng):
    inputs, x = k.Input((5, 4)), normal(rng, 2, 5, 4)
    h = tf.reduce_mean(tf.reshape(1 - inputs, [-1, 2, 10]), 1)
    old = k.Model(inputs, k.layers.Lambda(lambda h: h * 2)(h))
    expected = (1 - x).reshape(2, 2, 10).mean(1) * 2
    for custom in (None, {"Lambda": keras.layers.Lambda}):
        assert_close(cp.from_tfmot(old, custom)(x), expected)


@pytest.mark.parametrize(
    "symbol",
    [
        *("io.write_file", "io.read_file", "raw_ops.WriteFile", "print", "py_function"),
        *("load_op_library", "random.set_seed", "compat.v1.nn.fixed_unigram_candidate_sampler"),
        *("nn.fixed_unigram_candidate_sampler", "math.abs.__globals__", "member.__class__"),
    ],
)
def test_a_file_can_name_only_ops_that_compute_on_tensors(symbol, tmp_path):
    arguments = literals.encoded(((literals.Placeholder(0),), {}))
    layer = operations.TFOp("math.abs", arguments, [{"shape": [None, 1], "dtype": "float32"}])
    good, bad = tmp_path / "good.keras", tmp_path / "bad.keras"
    cp.save(keras.Sequential([keras.Input((1,)), layer]), good)
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(bad, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"math.abs"', f'"{symbol}"'.encode()))
    with pytest.raises(ValueError, match="not among the ops"):
        cp.load(bad)


def test_the_constants_of_an_op_survive_json():
    plain = ([1, 2.5, None], (slice(1, None), ...), {"a": b"\xff", 2: 1j}, -np.inf, tf.int32)
    arrays = [np.float32(0.1), np.arange(6, dtype="int8").reshape(2, 3), np.zeros((0, 2))]
    text = json.dumps(literals.encoded([plain, arrays, tf.constant(["é"])]))
    found, found_arrays, words = literals.decoded(json.loads(text))
    assert found == plain and words.numpy().tolist() == ["é".encode()]
    for ours, theirs in zip(found_arrays, arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_layer_that_no_longer_runs_is_named(k):
    class Own(k.layers.Layer):
        def call(self, x):
            return 2 * x

    class Broken(keras.layers.Layer):
        def call(self, x):
            return x.nothing

        def compute_output_shape(self, input_shape):
            return input_shape

    old = k.Sequential([k.Input((4,)), k.layers.Dense(4), Own(name="own")])
    with pytest.raises(ValueError, match=r"layer 'own'.* no longer runs \(AttributeError"):
        cp.from_tfmot(old, {"Own": Broken})
