"""Learned initial states and long sums, in the runtime and in ONNX, whole and in chunks."""

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers, ops

import compressproj as cp
from tests.compressproj.export.program import models
from tests.compressproj.export.program.test_like_keras import (
    CUTS,
    in_chunks,
    onnx_stream,
    session_of,
)
from tests.helpers import assert_close, normal

UNITS = 3
SEQUENCES = {"return_sequences": True}
SPREADS = {
    "tile": lambda w, batch: ops.tile(w, (batch, 1)),
    "repeat": lambda w, batch: ops.repeat(ops.tanh(w), batch, axis=0),
    "broadcast_to": lambda w, batch: ops.broadcast_to(w[0], (batch, UNITS)),
    "zeros": lambda w, batch: ops.zeros((batch, UNITS)) + w,
}


class Start(layers.Layer):
    """Gives `spread(a weight, the batch size)`."""

    def __init__(self, spread, **options):
        super().__init__(**options)
        self.spread, self.start = spread, self.add_weight((1, UNITS), "random_normal")

    def call(self, x):
        return self.spread(self.start, ops.shape(x)[0])


class Started(Start):
    """The same inside the layer that holds the cell."""

    def __init__(self, spread, **options):
        super().__init__(spread, **options)
        self.gru = layers.GRU(UNITS, **SEQUENCES)

    def build(self, shape):
        self.gru.build(shape)

    def call(self, x):
        return self.gru(x, initial_state=[super().call(x)])


def learned(batch=None, both_ways=False):
    x = keras.Input((None, models.WIDTH), batch)
    starts = [Start(spread)(x) for spread in SPREADS.values()]
    outputs = [
        Started(SPREADS["tile"])(x),
        layers.GRU(UNITS)(x, initial_state=ops.zeros_like(x[:, 0, :1]) + np.float32([[1, 2, 3]])),
        layers.LSTM(UNITS, **SEQUENCES)(x, initial_state=starts[:2]),
        layers.GRU(UNITS, **SEQUENCES)(layers.Masking()(x), initial_state=starts[2]),
        layers.SimpleRNN(UNITS, "softsign")(x, initial_state=starts[3]),
    ]
    if both_ways:
        outputs = [layers.Bidirectional(layers.LSTM(UNITS, **SEQUENCES))(x, initial_state=starts)]
    return models.shaken(keras.Model(x, outputs))


@pytest.mark.medium
@pytest.mark.parametrize("batch", [None, 3])
def test_a_learned_initial_state_in_the_runtime(batch, exported, rng):
    model, x = learned(batch), models.padded(rng, CUTS[-1])
    loaded, expected = exported(model, streaming=True), model(x)
    stream = loaded.stream(3)
    assert_close([loaded(x), in_chunks(stream, x, expected)], [expected] * 2)
    stream.reset(1)
    assert_close([y[1] for y in stream(x)], [y[1] for y in expected])


@pytest.mark.medium
def test_a_learned_initial_state_in_onnx_has_the_runtimes_state(exported, rng, tmp_path):
    model, x = learned(), models.padded(rng, CUTS[-1])
    session, expected = session_of(model, tmp_path / "m.onnx", streaming=True), model(x)
    assert_close(in_chunks(onnx_stream(session), x, expected), expected, 1e-4)
    stream = exported(model).stream(3)
    stream(x[:, :4])
    stream.state[1] = 0
    *outputs, state = session.run(None, {"chunk": x, "state": stream.state})
    assert_close([outputs, state], [stream(x), stream.state], 1e-4)
    assert session.run(["next_state"], {"chunk": x[:0], "state": state[:0]})[0].size == 0


def test_an_initial_state_from_an_input_streams_in_onnx(rng, tmp_path):
    h, x = keras.Input((UNITS,)), keras.Input((None, 2))
    model = keras.Model([h, x], layers.GRU(UNITS, **SEQUENCES)(x, initial_state=h))
    cp.export(model, tmp_path / "m.onnx", "onnx", streaming=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    h, x, state, outputs = normal(rng, 2, UNITS), normal(rng, 2, 6, 2), np.zeros((2, 4), "f"), []
    for chunk in np.split(x, [0, 1, 1, 4], 1):  # Two of these are empty.
        y, state = session.run(None, {"chunk_0": h, "chunk_1": chunk, "state": state})
        outputs.append(y)
    assert_close(np.concatenate(outputs, 1), model([h, x]), 1e-4)


def test_an_empty_chunk_repeats_the_last_output_of_a_masked_layer(rng, tmp_path):
    model = keras.Sequential([keras.Input((None, models.WIDTH)), layers.Masking(), layers.GRU(2)])
    run = onnx_stream(session_of(model, tmp_path / "m.onnx", streaming=True))
    x = models.padded(rng, 8)
    assert_close([run(x), run(x[:, :0])], [[model(x)]] * 2, 1e-4)


@pytest.mark.medium
def test_a_learned_initial_state_in_both_directions(exported, rng, tmp_path):
    model, x = learned(both_ways=True), models.padded(rng, 8)
    in_onnx = session_of(model, tmp_path / "m.onnx").run(None, {"input": x})
    assert_close([exported(model)(x), in_onnx], [model(x)] * 2, 1e-4)


@pytest.mark.parametrize("batch", [None, 3])
def test_an_initial_state_that_depends_on_the_row_is_refused(batch, tmp_path):
    numbered = Started(lambda w, n: w * ops.arange(n, dtype="float32")[:, None], name="odd")
    model = keras.Sequential([keras.Input((None, 2), batch), numbered])
    with pytest.raises(ValueError, match="^Cannot export odd.*(size of the|a fixed) batch"):
        cp.export(model, tmp_path / "model.cprt", "runtime", check=False)


@pytest.mark.medium
def test_sums_do_not_drift_in_onnx(exported, rng, tmp_path):
    x = keras.Input((None, 2))
    model = keras.Model(x, [ops.sum(x, 1), layers.GlobalAveragePooling1D()(layers.Masking()(x))])
    x = 20 + normal(rng, 1, 10**6, 2) / 20
    total = x.sum(1, np.float64)
    whole = session_of(model, tmp_path / "m.onnx").run(None, {"input": x})
    assert_close(whole, [total, total / 10**6], 3e-7)

    stream, session = (
        exported(model).stream(),
        session_of(model, tmp_path / "m.onnx", streaming=True),
    )
    state = np.zeros_like(stream.state)
    for chunk in [x] * 17 + np.split(x[:, :1000], 1000, 1):
        *found, state = session.run(None, {"chunk": chunk, "state": state})
    total = 17 * total + x[:, :1000].sum(1, np.float64)
    assert_close(found, [total, total / 17_001_000], 3e-7)
    stream.state = state
    assert_close(stream(x[:, :1]), [total + x[:, 0], (total + x[:, 0]) / 17_001_001], 3e-7)
