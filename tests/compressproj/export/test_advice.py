"""Does what a refused export advises, and expects the model's outputs."""

import re

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, normal

OTHER_FORMAT = re.compile(r"(?i)tflite|litert|saved_?model|onnx|runtime|cprt")


def of(function):
    return layers.Lambda(function, output_shape=lambda shape: shape)


def with_scores(x):
    return layers.MultiHeadAttention(2, 4)(x, x, return_attention_scores=True)[1]


def with_a_mask_of_values(x):
    return layers.MultiHeadAttention(2, 4)(x, x, attention_mask=x[:, :, :1] > x[:, None, :, 0])


# TFLite refuses some of these, as the runtime does all of them.
REFUSED = {
    "a rare function": lambda x: of(tf.math.erfinv)(ops.tanh(x)),
    "a running product": lambda x: of(lambda y: ops.cumprod(y, 1))(x),
    "float64": lambda x: layers.Dense(2, dtype="float64")(x),
    "a multiplicative cell": lambda x: rc.MultiplicativeLSTM(4)(x),
    "another attention": lambda x: layers.Attention()([x, x]),
    "scores": with_scores,
    "a mask of values": with_a_mask_of_values,
}
CALLS = {
    "runtime": ("model.cprt", {}),
    "runtime in int8": ("model.cprt", {"quantize": "int8"}),
    "onnx": ("model.onnx", {}),
}


@pytest.mark.medium
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("layer", REFUSED)
def test_the_only_other_format_that_is_offered_takes_the_model(layer, call, rng, tmp_path):
    inputs, (file, options) = keras.Input((None, 4)), CALLS[call]
    model, x = keras.Model(inputs, REFUSED[layer](inputs)), normal(rng, 2, 5, 4)
    with pytest.raises(ValueError, match="^Cannot export") as refusal:
        cp.export(model, tmp_path / file, **options)
    advice = str(refusal.value).rpartition(". ")[2]
    assert advice.endswith("cp.export(model, 'folder').")
    assert OTHER_FORMAT.findall(advice) == ["SavedModel"]

    cp.export(model, tmp_path / "folder")
    saved = tf.saved_model.load(tmp_path / "folder")
    assert_close(saved.serve(x), model(x))


@pytest.mark.parametrize("file", ["model.cprt", "model.onnx", "model.tflite", "folder"])
def test_no_other_format_is_offered_for_a_layer_that_tensorflow_cannot_trace(file, tmp_path):
    model = keras.Sequential([keras.Input((4,)), of(lambda x: x.numpy())])
    with pytest.raises(ValueError, match=r"cannot be traced .*\. Replace that layer\.$"):
        cp.export(model, tmp_path / file)
