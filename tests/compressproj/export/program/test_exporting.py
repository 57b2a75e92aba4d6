"""What an export for the runtime takes, simplifies, checks and refuses."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
import recurrent as rc
from compressproj.export.lowering import rules
from tests.compressproj.export.program import models
from tests.helpers import assert_close, normal


def kinds(loaded):
    return [operation.kind for operation in loaded.operations]


def test_dropout_normalisation_bias_and_activation_leave_one_product(exported, rng):
    steps = [cp.ProjectionLayer(32, cp.Pruned(0.8, (1, 4))), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((9,)), *steps, layers.Dropout(0.5), layers.ReLU()])
    loaded, x = exported(models.shaken(model)), normal(rng, 4, 9)
    assert kinds(loaded) == ["product"]
    assert_close(loaded(x), model(x))


@pytest.mark.parametrize("ids, expected", [(20, []), (5000, ["product"])])
def test_only_a_small_embedding_is_multiplied_into_the_kernel(ids, expected, exported, rng):
    model = keras.Sequential([keras.Input((None,)), layers.Embedding(ids, 32), layers.GRU(32)])
    loaded, x = exported(model), rng.integers(ids, size=(2, 5))
    assert kinds(loaded) == ["lookup", *expected, "recurrent"]
    assert_close(loaded(x), model(x))


@pytest.mark.parametrize(
    "structure, bytes_a_weight",
    [
        (cp.Dense(), 4),
        (cp.Clustered(16), 0.5),
        (cp.Pruned(0.9, (1, 16)), 0.41),
        (cp.LowRank(8), 0.25),
    ],
    ids=repr,
)
def test_the_file_holds_the_compact_form(structure, bytes_a_weight, exported, tmp_path):
    layer = cp.ProjectionLayer(256, structure, use_bias=False)
    loaded = exported(keras.Sequential([keras.Input((256,)), layer]))
    assert 0 < loaded.operations[0].bytes < (tmp_path / "model.cprt").stat().st_size
    assert (tmp_path / "model.cprt").stat().st_size < 256 * 256 * bytes_a_weight + 500


def test_a_tied_matrix_is_stored_once(exported, tmp_path):
    ids, table = keras.Input((None,), dtype="int32"), layers.ReversibleEmbedding(500, 16)
    exported(keras.Model(ids, table(ops.tanh(table(ids)), reverse=True)))
    assert (tmp_path / "model.cprt").stat().st_size < 1.05 * 4 * 500 * 16


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.gru = layers.Embedding(9, 4, mask_zero=True), layers.GRU(4)

    def call(self, inputs):
        return {
            "y": self.gru(self.table(inputs["ids"])) * inputs["gain"],
            "twice": (inputs["gain"] * 2,),
        }


@pytest.mark.medium
def test_a_sample_does_not_fix_the_length_and_nests_are_kept(exported, rng):
    model = Subclassed()
    model(sample := {"ids": np.ones((2, 3), "int64"), "gain": normal(rng, 2, 4)})
    loaded = exported(model, sample=sample, check=True)
    given = {"ids": rng.integers(3, size=(5, 8)), "gain": normal(rng, 5, 4)}
    tf.nest.assert_same_structure(loaded(given), model(given))
    assert_close(loaded(given), model(given))


@pytest.mark.medium
def test_a_declared_length_is_kept_only_where_the_model_needs_it(exported, rng):
    def make(*last):
        return keras.Sequential(
            [keras.Input((5,)), layers.Embedding(9, 4), layers.GRU(3, return_sequences=True), *last]
        )

    free, fixed, ids = make(), make(layers.Flatten(), layers.Dense(2)), rng.integers(9, size=(2, 7))
    assert_close(exported(free, check=True)(ids)[:, :5], free(ids[:, :5]))
    loaded = exported(fixed, check=True)
    assert_close(loaded(ids[:, :5]), fixed(ids[:, :5]))
    with pytest.raises(
        ValueError, match=r"takes input: float32\[batch, 5\], got the shape \(2, 7\)"
    ):
        loaded(ids)


@pytest.mark.medium
def test_an_id_beside_a_sequence_leaves_the_sequence_free(exported, rng):
    x, speaker = keras.Input((5, 3), name="x"), keras.Input((1,), dtype="int32", name="speaker")
    start = layers.Flatten()(layers.Embedding(4, 6)(speaker))
    gru = layers.GRU(6, return_sequences=True)
    model = keras.Model([x, speaker], gru(layers.Masking()(x), initial_state=start))
    loaded, x, speakers = (
        exported(model, check=True),
        models.padded(rng, 5, 3),
        np.int32([[1], [3], [0]]),
    )
    assert_close(loaded({"speaker": speakers, "x": x}), model([x, speakers]))
    stream = loaded.stream(3)  # It starts from the given state, and then goes on from its own.
    parts = [stream([x[:, t : t + 1], speakers]) for t in range(5)]
    assert_close(np.concatenate(parts, 1), model([x, speakers]))


def test_a_stateful_model_streams_from_zeros(exported, rng):
    lstm = layers.LSTM(4, stateful=True, return_sequences=True)
    model, x = keras.Sequential([keras.Input(batch_shape=(2, 1, 3)), lstm]), normal(rng, 2, 4, 3)
    expected = np.concatenate([model(x[:, t : t + 1]) for t in range(4)], 1)
    stream = exported(model, check=True).stream(2)
    assert_close(stream(x), expected)
    assert_close(stream.state, np.hstack(lstm.states))


class Untraceable(layers.Layer):
    def call(self, x):
        return tf.math.cumsum(x, 1)


REFUSED = {
    "this format has no Attention": lambda x: layers.Attention(name="odd")([x, x]),
    r"its call cannot be traced at .*test_exporting.py:\d+": lambda x: Untraceable(name="odd")(x),
    "this format has no Cumprod": lambda x: layers.Lambda(lambda y: ops.cumprod(y, 1), name="odd")(
        x
    ),
    "it works across the batch": lambda x: layers.Lambda(
        lambda y: y - ops.mean(y, 0, True), name="odd"
    )(x),
    "no MultiplicativeLSTMCell": lambda x: rc.MultiplicativeLSTM(4, name="odd")(x),
    "no softmax inside a cell": lambda x: layers.LSTM(4, "softmax", name="odd")(x),
    "it needs a fixed number of steps": lambda x: layers.Lambda(
        lambda y: ops.roll(y, 1, 1), name="odd"
    )(x),
    "it is called with training=True": lambda x: layers.Dropout(0.5, name="odd")(x, training=True),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_anything_else_is_refused_by_name(reason, tmp_path):
    x = keras.Input((None, 4))
    with pytest.raises(ValueError, match=f"^Cannot export odd as runtime: .*{reason}"):
        cp.export(keras.Model(x, REFUSED[reason](x)), tmp_path / "model.cprt", "runtime")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["runtime", "onnx"])
def test_streaming_is_refused_by_name(format, tmp_path):
    model = keras.Sequential([keras.Input((None, 4)), layers.Conv1D(2, 3, name="ahead")])
    with pytest.raises(ValueError, match="^ahead cannot stream: it is not causal"):
        cp.export(model, tmp_path / "model", format, streaming=True)


@pytest.mark.parametrize("format, streaming", [("runtime", False), ("onnx", False), ("onnx", True)])
def test_the_check_names_a_layer_that_is_lowered_wrongly(
    format, streaming, rt, monkeypatch, tmp_path
):
    steps = [
        layers.GRU(3, return_sequences=True),
        layers.Rescaling(2.0, name="wrong"),
        layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input((None, 4)), *steps])
    cp.export(model, tmp_path / "right", format, streaming=streaming)
    monkeypatch.setitem(rules._RULES, layers.Rescaling, lambda _, x: 3 * x)
    with pytest.raises(ValueError, match=f"^Cannot export wrong as {format}: its outputs are off"):
        cp.export(model, tmp_path / "model", format, streaming=streaming)
    assert not (tmp_path / "model").exists()


def test_an_export_needs_no_compiled_runtime(rt, monkeypatch, rng, tmp_path):
    model, x = keras.Sequential([keras.Input((4,)), layers.Dense(2)]), normal(rng, 2, 4)
    monkeypatch.setitem(sys.modules, "compressproj_runtime", None)
    cp.export(model, tmp_path / "model.cprt", "runtime")
    assert_close(rt.load(tmp_path / "model.cprt")(x), model(x))


@pytest.mark.parametrize("steps", [1, 3])
def test_tflite_has_no_loop_in_chunks_of_a_fixed_length(steps, rng, tmp_path):
    sequence = [layers.Conv1D(4, 3, padding="causal"), layers.LSTM(4, return_sequences=True)]
    model, x = keras.Sequential([keras.Input((None, 4)), *sequence]), normal(rng, 1, 6, 4)
    cp.export(model, tmp_path / "model.tflite", "tflite", streaming=True, steps=steps)
    with pytest.warns(UserWarning, match="deprecated"):
        interpreter = tf.lite.Interpreter(str(tmp_path / "model.tflite"))
    assert "WHILE" not in {detail["op_name"] for detail in interpreter._get_ops_details()}
    run, state, outputs = interpreter.get_signature_runner(), np.zeros((1, 16), "float32"), []
    for first in range(0, 6, steps):
        result = run(chunk=x[:, first : first + steps], state=state)
        state, outputs = result["state"], [*outputs, result["output"]]
    assert_close(np.concatenate(outputs, 1), model(x), 1e-4)
    with pytest.raises(ValueError, match=f"steps={steps} needs streaming=True"):
        cp.export(model, tmp_path / "model.tflite", "tflite", steps=steps)
