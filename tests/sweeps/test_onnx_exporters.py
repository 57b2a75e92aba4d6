"""`cp.from_onnx` on files from PyTorch's two exporters and from tf2onnx, against ONNX Runtime."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
from tests.compressproj.export.program.models import SEQUENCES, shaken
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.sweep
TOLERANCE = 2e-4


@pytest.fixture(scope="module")
def modules():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("tests.sweeps.torch_modules")


def answer(path, rng, steps):
    """Inputs, with that many steps if the file leaves those free, and its outputs one by one."""
    session = onnxruntime.InferenceSession(path)
    port = session.get_inputs()[0]
    x = normal(rng, 3, *(size if isinstance(size, int) else steps for size in port.shape[1:]))
    return x, np.concatenate([session.run(None, {port.name: each[None]})[0] for each in x])


def assert_same(model, exported, x, expected):
    assert_close(model(x), expected, TOLERANCE)
    assert_close(exported(model)(x), expected, TOLERANCE)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_a_random_module_over_whole_sequences(seed, dynamo, modules, exported, rng, tmp_path):
    path, free = tmp_path / "model.onnx", (0, 1) if seed % 3 else ()
    given = [modules.torch.ones(2 if free else 1, 40, modules.WIDTH)]
    try:
        modules.export(
            modules.sequence_model(seed),
            given,
            path,
            dynamo,
            free,
            opset_version=18 if dynamo else 11 + seed % 10,
        )
        x, expected = answer(path, rng, 51)
    except Exception as error:
        pytest.skip(f"PyTorch writes no file that ONNX Runtime runs: {error!r:.100}")
    shapes = {}
    if any(node.name.startswith("node_unbind") for node in onnx.load(path).graph.node):
        # The exporter has written out the 40 steps of a cell, whatever length it declares.
        shapes, (x, expected) = {"input": (None, 40, modules.WIDTH)}, answer(path, rng, 40)
    assert_same(cp.from_onnx(path, shapes=shapes), exported, x, expected)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_a_random_module_that_is_one_step(seed, dynamo, modules, exported, rng, tmp_path):
    (module, shape, shapes), path = modules.step_model(seed), tmp_path / "model.onnx"
    pairs = {f"state_{i}": f"next_{i}" for i in range(len(shapes))}
    names = {"input_names": ["x", *pairs], "output_names": ["y", *pairs.values()]}
    modules.export(module, list(map(modules.torch.ones, [shape, *shapes])), path, dynamo, **names)
    model, x = cp.from_onnx(path, state=pairs), normal(rng, 1, 30, *shape[1:])
    session, state, expected = (
        onnxruntime.InferenceSession(path),
        [np.zeros(s, "float32") for s in shapes],
        [],
    )
    for frame in x[0]:
        y, *state = session.run(None, {"x": frame[None]} | dict(zip(pairs, state, strict=True)))
        expected.append(y)
    stream = exported(model).stream()
    for found in model(x), np.concatenate([stream(x[:, i : i + 1]) for i in range(30)], 1):
        assert_close(found, np.stack(expected, 1), TOLERANCE)


KERAS_MODELS = {
    "lstm": ((None, 6), lambda: [layers.LSTM(5, **SEQUENCES), layers.Dense(3)]),
    "gru": ((None, 6), lambda: [layers.Bidirectional(layers.GRU(5)), layers.Dense(3)]),
    "resetting first": ((None, 6), lambda: [layers.GRU(5, reset_after=False, **SEQUENCES)]),
    "fixed length": (
        (7, 6),
        lambda: [
            layers.LayerNormalization(),
            layers.SimpleRNN(5, **SEQUENCES),
            layers.GRU(4, "relu"),
            layers.Dense(3, "silu"),
        ],
    ),
    "convolutions": (
        (None, 6),
        lambda: [
            *(layers.Conv1D(5, 3, padding="causal", dilation_rate=2), layers.BatchNormalization()),
            *(layers.LayerNormalization(), layers.Conv1D(4, 3, 2, "same")),
            *(layers.Conv1DTranspose(4, 3, 2, "same"), layers.MaxPooling1D()),
            *(layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")),
        ],
    ),
    "picture": (
        (12, 12, 3),
        lambda: [
            *(layers.Conv2D(5, 3, activation="relu"), layers.DepthwiseConv2D(3, 2, "same")),
            *(layers.PReLU(shared_axes=[1, 2]), layers.AveragePooling2D(2, padding="same")),
            *(layers.UpSampling2D(), layers.Flatten(), layers.Dense(3, "softmax")),
        ],
    ),
    "attention": ((7, 6), lambda: [SelfAttention(), layers.Dense(3)]),
}


class SelfAttention(layers.MultiHeadAttention):
    def __init__(self):
        super().__init__(2, 4)

    def build(self, shape):
        super().build(shape, shape)

    def call(self, x):
        return super().call(x, x)

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape)


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("name", KERAS_MODELS)
def test_a_file_from_tf2onnx(name, opset, exported, rng, tmp_path):
    tf2onnx, path = pytest.importorskip("tf2onnx"), tmp_path / "model.onnx"
    shape, make = KERAS_MODELS[name]
    model = shaken(keras.Sequential([keras.Input(shape), *make()]))
    spec = [tf.TensorSpec([None, *shape], name="x")]
    tf2onnx.convert.from_function(
        tf.function(lambda x: model(x)), spec, opset, output_path=str(path)
    )
    assert_same(cp.from_onnx(path), exported, *answer(path, rng, 21))
