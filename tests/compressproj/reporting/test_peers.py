import math

import keras
import numpy as np
import pytest
from keras import layers

import compressproj as cp
from compressproj.export import stored_matrices
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.reporting import peers
from tests.helpers import assert_close, normal

pytestmark = [pytest.mark.filterwarnings("ignore:compress:"), pytest.mark.usefixtures("rt")]

ONNX, TFLITE = "ONNX Runtime", "TFLite"
ROUNDED = {"quantize": "int8", "tolerance": math.inf, "check": False}


def peers_of(model, sample, interpreter, **options):
    if interpreter == ONNX:
        pytest.importorskip("onnxruntime")
    return peers.of(RuntimeFile.of(model, check=False), sample, interpreter, **options)


def tagger(kind):
    """It ignores its first feature."""
    model = keras.Sequential([keras.Input((None, 32)), kind(48, return_sequences=True)])
    model.weights[0].assign(model.weights[0] * (np.arange(32) > 0)[:, None])
    return model


def rounds_its_inputs(opened, rng):
    """A product in int8 rounds the other features to zero beside a huge first one."""
    x = normal(rng, 2, 1, 32)
    x[..., 0] = 1e4
    return np.allclose(opened(x), opened(x * np.eye(32)[0]), atol=1e-4)


@pytest.mark.parametrize(
    ("structure", "kept"),
    [
        (cp.Dense(), [64 * 128]),
        (cp.BlockDiagonal(4), [64 * 32]),
        (cp.Pruned(0.75, (4, 16)), [64 * 32]),
        (cp.LowRank(16), [64 * 16, 16 * 128]),
        (cp.Clustered(16), [64 * 128]),
    ],
    ids=repr,
)
def test_a_compressed_matrix_counts_with_the_weights_that_it_keeps(structure, kept):
    """The thin matrix at the end stays in floats on purpose."""
    stages = [keras.Input((64,)), cp.ProjectionLayer(128, structure), layers.Dense(2)]
    file = RuntimeFile.of(keras.Sequential(stages), **ROUNDED)
    found = [(m.weights, m.in_int8) for m in stored_matrices.of_runtime(file.content)]
    assert found == [*((weights, True) for weights in kept), (256, False)]
    assert file.precision == "int8"


@pytest.mark.medium
def test_the_runtime_s_precision_is_what_the_file_holds_and_not_what_was_asked_for(rng):
    model, x = tagger(layers.GRU), normal(rng, 4, 5, 32)
    asked = {"quantize": "int8", "check": False}
    assert RuntimeFile.of(model, **asked, sample=x).precision == "int8"
    # Without a sample, nothing bounds the inputs of the first matrix.
    assert RuntimeFile.of(model, **asked).precision == "partly int8"
    assert RuntimeFile.of(model, **asked, sample=x, tolerance=0).precision == "float32"


@pytest.mark.medium
@pytest.mark.parametrize(("kind", "name"), [("GRU", "a GRU"), ("SimpleRNN", "a simple RNN")])
def test_onnx_runtime_says_which_cell_it_leaves_in_floats(rng, kind, name):
    model, remark = tagger(getattr(layers, kind)), f"ONNX Runtime leaves {name} in float32."
    (only,) = peers_of(model, normal(rng, 1, 3, 32), ONNX)
    assert (only.precision, only.remark) == ("float32", remark)
    assert not rounds_its_inputs(only.opened, rng)

    # The table has over 99% of the weights, and takes none of the time.
    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, model(layers.Embedding(40_000, 32)(ids)))
    found = [(p.precision, p.remark) for p in peers_of(model, np.ones((1, 3), int), ONNX)]
    assert found == [("float32", ""), ("partly int8", remark)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interpreter", "kind"), [(ONNX, "LSTM"), (TFLITE, "LSTM"), (TFLITE, "GRU")]
)
def test_a_peer_labelled_int8_multiplies_in_int8(rng, interpreter, kind):
    model, x = tagger(getattr(layers, kind)), normal(rng, 3, 4, 32)
    (peer,) = peers_of(model, x[:1], interpreter, precision="int8")
    assert (peer.precision, peer.remark) == ("int8", "")
    assert peer.size < 2 * model.count_params()
    assert rounds_its_inputs(peer.opened, rng)
    assert_close(peer.opened(x), model(x), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("interpreter", [ONNX, TFLITE])
def test_the_stock_files_compute_the_model_whole_and_in_chunks(rng, interpreter):
    """By their length, the names of the inputs would sort in another order."""
    words = keras.Input((None,), dtype="int64", name="words")
    inputs = {"words": words, "x": keras.Input((None, 8), name="x")}
    embedded = layers.Embedding(40, 32, mask_zero=True)(words)
    steps, last, _ = layers.LSTM(32, return_sequences=True, return_state=True)(embedded)
    model = keras.Model(inputs, {"steps": steps + layers.Dense(32)(inputs["x"]), "last": last})
    given = {"words": rng.integers(3, size=(3, 7)), "x": normal(rng, 3, 7, 8)}

    def part(index):
        return {name: x[index] for name, x in given.items()}

    found, expected = peers_of(model, part(np.s_[:1]), interpreter), model(given)
    assert [(peer.precision, peer.remark) for peer in found] == [("float32", ""), ("int8", "")]
    for peer, tolerance in zip(found, [1e-4, 0.05], strict=True):
        assert_close(peer.opened(given), expected, tolerance)
        stream = peer.opened.stream(3)
        first, second = stream(part(np.s_[:, :2])), stream(part(np.s_[:, 2:]))
        joined = second | {"steps": np.hstack([first["steps"], second["steps"]])}
        assert_close(joined, expected, tolerance)
        if interpreter == TFLITE:  # Scoring has left the timed call its one example.
            assert {port["shape"][0] for port in peer.timed.__self__.get_input_details()} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("interpreter", [ONNX, TFLITE])
def test_a_small_model_of_a_fixed_batch_that_does_not_stream_takes_any_batch(rng, interpreter):
    x = keras.Input((6,), batch_size=2)
    model, given = keras.Model(x, [layers.Dense(3)(x), 2 * x]), normal(rng, 5, 6)
    floats, *rounded = peers_of(model, given[:2], interpreter)
    assert_close(floats.opened(given), [model.layers[1](given), 2 * given])
    if interpreter == TFLITE:
        assert not rounded and floats.remark == "TFLite leaves small matrices in float32."
        with pytest.raises(ValueError, match="time a batch of 2"):
            peers_of(model, given[:1], interpreter, precision="float32")


@pytest.mark.slow
@pytest.mark.parametrize(("window", "streams"), [(3, True), (None, False)])
def test_a_transformer_s_peer_is_all_in_int8_and_streams_if_it_has_a_window(rng, window, streams):
    x = keras.Input((None, 32))
    attention = layers.MultiHeadAttention(2, 16, sliding_window=window)
    y = layers.LayerNormalization()(x + attention(x, x, use_causal_mask=True))
    y = layers.DepthwiseConv1D(3, activation="silu")(layers.ZeroPadding1D((2, 0))(y))
    y = keras.ops.gelu(layers.Dense(32, "gelu")(y), approximate=True)
    model, given = keras.Model(x, y), normal(rng, 3, 7, 32)
    assert RuntimeFile.of(model, check=False).streams == streams
    found = peers_of(model, given[:1], ONNX)
    assert [(peer.precision, peer.remark) for peer in found] == [("float32", ""), ("int8", "")]
    for peer, tolerance in zip(found, [1e-4, 0.05], strict=True):
        chunks = np.split(given, [1, 5] if streams else [], 1)
        assert_close(np.hstack([*map(peer.opened.stream(3), chunks)]), model(given), tolerance)
