"""A conversion is compared with its original, and the copy follows whatever reaches a layer."""

import collections
import functools
import random
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
from compressproj.export.traced import tflite
from compressproj.models import equivalence
from tests import zoo
from tests.helpers import assert_close, normal, sparsity

pytestmark = pytest.mark.filterwarnings("ignore:compress:")


class Net(keras.Model):
    """`attach` gives the model another way to its layer, and `reach` takes that way."""

    def __init__(self, attach, reach):
        super().__init__()
        self.dense, self.reach = layers.Dense(4, name="dense"), reach
        attach(self)

    def forward(self, x):
        return self.dense(x)

    def call(self, x):
        return self.reach(self)(x)


class Settings(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


def attribute(name, make):
    return lambda net: setattr(net, name, make(net))


WAYS = {
    "a name like TensorFlow's": (attribute("_self_x", lambda n: n.dense), lambda n: n._self_x),
    "tf.function": (attribute("f", lambda n: tf.function(n.forward)), lambda n: n.f),
    "a traced closure": (
        attribute("f", lambda n: tf.function(lambda x: n.dense(x))),
        lambda n: n.f,
    ),
    "a default": (attribute("f", lambda n: lambda x, d=n.dense: d(x)), lambda n: n.f),
    "a closed list": (
        attribute("f", lambda n: (lambda held: lambda x: held[0](x))([n.dense])),
        lambda n: n.f,
    ),
    "a partial": (attribute("f", lambda n: functools.partial(Net.forward, n)), lambda n: n.f),
    "a helper": (attribute("h", lambda n: types.SimpleNamespace(d=n.dense)), lambda n: n.h.d),
    "a deque": (attribute("h", lambda n: collections.deque([n.dense], 1)), lambda n: n.h[0]),
    "a dict of a class": (
        attribute("h", lambda n: types.SimpleNamespace(all=Settings(d=n.dense))),
        lambda n: n.h.all.d,
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_copy_reaches_its_own_layer(way, rng):
    model, x = Net(*WAYS[way]), normal(rng, 2, 4)
    before = model(x)
    small = cp.compress(model, cp.Pruned(0.5))
    assert sparsity(small.dense.to_dense()) == 0.5
    assert_close([small(x), model(x)], [x @ small.dense.to_dense(), before])


def test_a_copy_that_would_run_the_original_is_refused(rng):
    traced = attribute(
        "f", lambda n: tf.function(n.forward).get_concrete_function(tf.TensorSpec([None, 4]))
    )
    model = Net(traced, lambda n: n.f)
    model(normal(rng, 2, 4))
    with pytest.raises(
        ValueError, match="^Cannot compress dense: the copy still runs the original"
    ):
        cp.compress(model, cp.Pruned(0.5))


class Picky(layers.Layer):
    def __init__(self, otherwise, **options):
        super().__init__(**options)
        self.dense, self.otherwise = layers.Dense(4), otherwise

    def call(self, x):
        return self.dense(x) if isinstance(self.dense, layers.Dense) else self.otherwise(x)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize(
    "otherwise, cause",
    [(lambda x: x, "outputs are off by"), (lambda x: x.nothing, "no longer runs")],
)
@pytest.mark.parametrize("structure", [cp.Dense(), cp.LowRank(2)])
def test_the_first_layer_that_differs_is_named(structure, otherwise, cause):
    inner = keras.Sequential([layers.Dense(4), Picky(otherwise, name="picky")], name="inner")
    model = keras.Sequential([keras.Input((4,)), inner, layers.Dense(2)])
    with pytest.raises(ValueError, match=f"^Cannot compress inner/picky: .*{cause}") as refusal:
        cp.compress(model, structure)
    assert "\n" not in str(refusal.value)
    assert cp.compress(model, structure, check=False).layers[1].structure == structure


def test_padding_is_tried(monkeypatch):
    monkeypatch.setattr("recurrent.layers.base.masked_sequence", lambda y, *_: y + 0)
    lstm = layers.LSTM(4, return_sequences=True, zero_output_for_mask=True, name="lstm")
    model = keras.Sequential([keras.Input((9000, 4)), layers.Masking(-1.0), lstm])
    with pytest.raises(ValueError, match="^Cannot compress lstm"):
        cp.compress(model, cp.Dense())


def test_a_wrong_frozen_layer_is_named(monkeypatch):
    small = cp.compress(zoo.build("tied")[0], {"dense": cp.Pruned(0.5)})
    monkeypatch.setattr(cp.Pruned, "freeze", lambda _, theta, shape: (cp.Dense(), {"w": np.eye(8)}))
    with pytest.raises(ValueError, match="^Cannot freeze dense"):
        cp.freeze(small)


def test_a_sample_reaches_what_seeded_inputs_cannot():
    class Strict(keras.Model):
        def __init__(self):
            super().__init__()
            self.picky = Picky(lambda x: x, name="picky")

        def call(self, x):
            tf.debugging.assert_greater(x, 50.0)
            return self.picky(x)

    model, x = Strict(), np.full((9, 4), 60.0)
    model(x)
    cp.compress(model, cp.Dense())  # No input can be made, so nothing is checked.
    with pytest.raises(ValueError, match="^Cannot compress picky"):
        cp.compress(model, cp.Dense(), sample=x)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: x + tf.random.normal(tf.shape(x)),
        lambda x: x + np.random.normal(),
        lambda x: x + random.random(),
        lambda x: tf.sin(1e7 * x),  # It makes rounding as large as the outputs.
    ],
)
def test_a_model_that_disagrees_with_itself_is_taken_and_no_seed_moves(noise, rng):
    def draws(check):
        keras.utils.set_random_seed(3)
        inputs = keras.Input(batch_shape=(2, 3, 4))
        hidden = layers.GRU(4, stateful=True, dropout=0.5)(inputs, training=True)
        model = keras.Model(inputs, layers.Lambda(noise, output_shape=(4,))(hidden))
        model(x)
        small = cp.compress(model, cp.Dense(), check=check)
        return [model(x), small(x), random.random(), np.random.rand(), tf.random.normal([])]

    x = normal(rng, 2, 3, 4)
    assert_close(draws(True), draws(False), 0)


@pytest.mark.medium
def test_a_quantized_layer_stays_and_the_advice_works(tmp_path):
    model = keras.Sequential([keras.Input((64,)), layers.Dense(64, name="dense")])
    small = cp.compress(model, cp.LowRank(32))
    model.quantize("int8")
    with pytest.warns(
        UserWarning, match="dense stays as it is: it is quantized; compress the float"
    ):
        cp.compress(model, cp.LowRank(32))
    cp.export(small, tmp_path / "model.tflite", "tflite", quantize="int8")


def test_an_export_that_is_wrong_is_not_written(monkeypatch, tmp_path):
    call = tflite.Runner.__call__

    def wrong_for_three_outputs(runner, **inputs):
        return {name: y + (y.shape[-1] == 3) for name, y in call(runner, **inputs).items()}

    monkeypatch.setattr(tflite.Runner, "__call__", wrong_for_three_outputs)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(3, name="last")])
    with pytest.raises(ValueError, match="^Cannot export last as tflite: its outputs are off"):
        cp.export(model, tmp_path / "model.tflite", "tflite")
    assert not list(tmp_path.iterdir())


def test_an_op_that_tflite_lacks_is_refused_in_one_line(capfd, tmp_path):
    odd = layers.Lambda(tf.math.erfinv, output_shape=(4,), name="odd")
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, "tanh"), odd])
    advice = r"SavedModel with cp\.export\(model, 'folder'\)\.$"
    with pytest.raises(ValueError, match=f"^Cannot export odd as tflite: .*tf.Erfinv.*{advice}"):
        cp.export(model, tmp_path / "model.tflite", "tflite")
    assert "Erfinv" not in capfd.readouterr().err


def test_sparse_kernels_that_go_wrong_are_not_used(monkeypatch, rng, tmp_path):
    """They do on 7 inputs, if those are not padded to 8."""
    monkeypatch.setattr(
        tflite._SparseConstant,
        "product",
        lambda self, *_, **__: lambda x: x @ tf.constant(self.matrix),
    )
    model = keras.Sequential([keras.Input((7,)), layers.Dense(64)])
    small, x = cp.compress(model, cp.Pruned(0.5)), normal(rng, 2, 7)
    with pytest.warns(UserWarning, match="so the export stores its zeros"):
        cp.export(small, tmp_path / "model.tflite", "tflite")
    for runner in tflite.runners((tmp_path / "model.tflite").read_bytes()):
        assert_close(runner(input=x)["output"], small(x))


def test_a_weight_that_its_layer_writes_to_is_refused_or_stays(rng):
    class Decaying(layers.Layer):
        def build(self, shape):
            self.table = self.add_weight((4, 4), name="table")

        def call(self, x, training=False):
            if training:
                self.table.assign(0.9 * self.table)
            return x @ self.table

    with pytest.raises(ValueError, match="^Cannot compress own: .*no attribute 'assign'"):
        cp.compress(
            keras.Sequential([keras.Input((4,)), Decaying(name="own")]), {"*": "LowRank(2)"}
        )
    model = keras.Sequential([keras.Input((4,)), layers.SpectralNormalization(layers.Dense(4))])
    with pytest.warns(UserWarning, match="stays as it is: SpectralNormalization writes"):
        small = cp.compress(model, cp.Pruned(0.5))
    x = normal(rng, 2, 4)
    assert_close(small(x, training=True), model(x, training=True))


@pytest.mark.parametrize(
    "make, features",
    [
        (lambda: layers.Conv1D(3, 7), (2,)),
        (lambda: layers.Conv1D(3, 4, dilation_rate=2), (2,)),
        (lambda: layers.SeparableConv1D(3, 7), (2,)),
        (lambda: layers.DepthwiseConv1D(7), (2,)),
        (lambda: layers.Conv2D(3, (7, 1), strides=2), (4, 2)),
    ],
)
def test_no_answer_is_to_an_input_shorter_than_a_kernel(make, features):
    """On 6 steps, oneDNN's convolutions give stray memory in place of an empty tensor."""
    model = keras.Sequential([keras.Input((None, *features)), make()])
    assert equivalence.Answer.of(model).inputs.shape[1] >= 7
