"""`cp.from_onnx` gives stock layers that compute what the file does in ONNX Runtime."""

import re

import keras
import numpy as np
import pytest
from keras import layers

import compressproj as cp
from compressproj.importers.onnx import reading  # noqa: F401 (It loads the rules.)
from compressproj.importers.onnx.interpreter import RULES
from tests.compressproj.export.program import models, speech
from tests.compressproj.importers.onnx_files import answer, kinds, stepped, written
from tests.helpers import ROOT, assert_close, normal

TOLERANCE = 1e-4
ANGLES = 2 * np.pi * np.outer(np.arange(9), np.arange(16)) / 16
BASIS = np.concatenate([np.cos(ANGLES), np.sin(ANGLES)])[:, None] * np.hanning(16)

# Each has its text, its weights, and the layers with weights that it must become.
SEQUENCES = {
    "dense": (
        """(float[b, t, 4] x) => (float[b, t, 3] y) {
            m = MatMul(x, w)  a = Add(bias, m)  y = Relu(a) }""",
        {"w": (4, 3), "bias": (3,)},
        ["Dense"],
    ),
    "channels first": (
        """(float[b, 4, t] x) => (float[b, 2, u] y) {
            c = Conv<pads = [4, 0], dilations = [2]>(x, w, bias)
            d = Conv<group = 3, strides = [2], pads = [1, 1]>(c, depthwise)
            p = PRelu(d, slopes)
            y = ConvTranspose<strides = [2], pads = [1, 0]>(p, up) }""",
        {"w": (3, 4, 3), "bias": (3,), "depthwise": (3, 1, 3), "slopes": (3, 1), "up": (3, 2, 4)},
        ["Conv1D", "DepthwiseConv1D", "PReLU", "Conv1DTranspose"],
    ),
    "both directions from a learned state": (
        """(float[1, t, 4] x) => (float[1, t, 6] y) {
            s = Transpose<perm = [1, 0, 2]>(x)
            o, h, c = LSTM<hidden_size = 3, direction = "bidirectional">(s, w, r, bias, "", h0, c0)
            a = Add(o, c)
            e = Transpose<perm = [2, 0, 1, 3]>(a)
            y = Reshape(e, shape) }""",
        {"w": (2, 12, 4), "r": (2, 12, 3), "bias": (2, 24), "h0": (2, 1, 3), "c0": (2, 1, 3)}
        | {"shape": [1, -1, 6]},
        ["Constant", "Constant", "Constant", "Constant", "Bidirectional"],
    ),
    "gates of Keras 2": (
        """(float[b, t, 4] x) => (float[b, t, 1, 3] y) {
            s = Transpose<perm = [1, 0, 2]>(x)
            o = GRU<hidden_size = 3, direction = "reverse", activations = ["HardSigmoid", "Relu"],
                    activation_alpha = [0.2], activation_beta = [0.5]>(s, w, r, bias)
            y = Transpose<perm = [2, 0, 1, 3]>(o) }""",
        {"w": (1, 9, 4), "r": (1, 9, 3), "bias": (1, 18)},
        ["GRU"],
    ),
    "a spelled normalisation and GELU": (
        """(float[b, t, 4] x) => (float[b, t, 4] y) {
            mean = ReduceMean(x, last)  c = Sub(x, mean)  s = Pow(c, two)  v = ReduceMean(s, last)
            e = Add(v, tiny)  d = Sqrt(e)  n = Div(c, d)  g = Mul(n, gain)  a = Add(g, bias)
            r = Div(a, root)  f = Erf(r)  p = Add(f, one)  m = Mul(a, p)  y = Div(m, two) }""",
        {"last": [-1], "two": 2.0, "tiny": 1e-3, "gain": (4,), "bias": (4,), "one": 1.0}
        | {"root": 2**0.5},
        ["LayerNormalization"],
    ),
    "a Fourier basis": (
        """(float[b, t] x) => (float[b, 18, u] y) {
            s = Unsqueeze(x, one)  y = Conv<strides = [4], pads = [12, 0]>(s, basis) }""",
        {"one": [1], "basis": BASIS},
        ["Affine", "Affine"],
    ),
    "frames by a reshape": (
        """(float[b, t] x) => (float[b, u] y) {
            f = Reshape(x, frames)  m = MatMul(f, w)  y = Flatten(m) }""",
        {"frames": [0, -1, 4], "w": (4, 6)},
        ["Dense"],
    ),
    "a product for each group": (
        """(float[b, t, 2, 4] x) => (float[b, t, 2, 3] y) {
            e = Einsum<equation = "btgi,gio->btgo">(x, w)  y = Add(e, bias) }""",
        {"w": (2, 4, 3), "bias": (2, 3)},
        ["ProjectionLayer"],
    ),
}


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.medium
def test_a_file_over_whole_sequences(name, exported, rng, tmp_path):
    text, weights, expected_kinds = SEQUENCES[name]
    path = written(tmp_path, text, **weights)
    model = cp.from_onnx(path)
    assert kinds(model) == expected_kinds
    x = normal(rng, 3, *(size or 20 for size in model.input.shape[1:]))
    loaded = exported(model)
    for found in model(x), loaded(x):
        assert_close(found, answer(path, x), TOLERANCE)
    cp.export(model, tmp_path / "again.onnx")
    assert_close(answer(tmp_path / "again.onnx", x), answer(path, x), TOLERANCE)
    cp.save(model, tmp_path / "model.keras")
    assert_close(cp.load(tmp_path / "model.keras")(x), model(x))
    lowered = {operation.kind for operation in loaded.operations}
    assert ("rfft" in lowered) == ("Fourier" in name) and ("GELU" not in name or len(lowered) == 2)


LSTM_CELL = """(float[b, 4] x, float[2, b, 3] s, int64 rate) => (float[b, 3] y, float[2, b, 3] n) {
    is_usual = Equal(rate, usual)
    u = If(is_usual) <
        then_branch = then () => (float[b, 4] kept) { kept = Identity(x) },
        else_branch = other () => (float[b, 4] odd) { odd = Hardmax(x) }>
    h = Gather(s, zero)  c = Gather(s, one)
    both = Concat<axis = 1>(h, u)  sums = Gemm<transB = 1>(both, w, bias)
    a, e, d, k = Split<axis = 1, num_outputs = 4>(sums)
    o = Sigmoid(a)  g = Tanh(e)  f = Sigmoid(d)  i = Sigmoid(k)
    added = Mul(g, i)  left = Mul(c, f)  next = Add(added, left)  t = Tanh(next)  y = Mul(t, o)
    first = Unsqueeze(y, axis)  second = Unsqueeze(next, axis)  n = Concat<axis = 0>(first, second)
}"""
LSTM_WEIGHTS = {"usual": 16000, "zero": 0, "one": 1, "axis": [0], "w": (12, 7), "bias": (12,)}

STEPS = {
    "a GRU whose gate is turned round": (
        """(float[1, 4] x, float[1, 3] s) => (float[1, 3] y, float[1, 3] n) {
            a = Gemm(x, w, bias)  e = Gemm(s, r, inner)
            a1, a2, a3 = Split<axis = 1, num_outputs = 3>(a)
            e1, e2, e3 = Split<axis = 1, num_outputs = 3>(e)
            p = Add(a1, e1)  reset = Sigmoid(p)  q = Add(e2, a2)  z = Sigmoid(q)
            m = Mul(e3, reset)  u = Add(a3, m)  g = Tanh(u)
            d = Sub(g, s)  k = Mul(z, d)  n = Add(s, k)  y = Sub(n, s) }""",
        {"w": (4, 9), "r": (3, 9), "bias": (9,), "inner": (9,)},
        ["GRU"],
    ),
    "a GRU at each frequency": (
        """(float[1, 5, 4] x, float[1, 5, 3] s) => (float[1, 1, 5, 3] y, float[1, 5, 3] n) {
            y, n = GRU<hidden_size = 3, linear_before_reset = 1>(x, w, r, bias, "", s) }""",
        {"w": (1, 9, 4), "r": (1, 9, 3), "bias": (1, 18)},
        ["Framewise"],
    ),
    "several steps at a call": (
        """(float[1, 2, 4] x, float[1, 1, 3] s) => (float[1, 2, 1, 3] y, float[1, 1, 3] n) {
            t = Transpose<perm = [1, 0, 2]>(x)
            o, n = RNN<hidden_size = 3>(t, w, r, "", "", s)
            y = Transpose<perm = [2, 0, 1, 3]>(o) }""",
        {"w": (1, 3, 4), "r": (1, 3, 3)},
        ["SimpleRNN"],
    ),
    "a cache of a convolution": (
        """(float[1, 2, 1, 5] x, float[1, 2, 4, 5] s)
        => (float[1, 3, 1, 5] y, float[1, 2, 4, 5] n) {
            all = Concat<axis = 2>(s, x)  n = Slice(all, one, far, two)
            y = Conv<dilations = [2, 1], pads = [0, 1, 0, 1]>(all, w) }""",
        {"one": [1], "far": [99], "two": [2], "w": (3, 2, 3, 3)},
        ["Conv2D"],
    ),
    "a buffer of samples": (
        """(float[1, 2] x, float[1, 5] s) => (float[1, 3] y, float[1, 5] n) {
            all = Concat<axis = 1>(s, x)  n = Slice(all, two, far, one)  y = MatMul(all, w) }""",
        {"one": [1], "far": [99], "two": [2], "w": (7, 3)},
        ["Dense"],
    ),
}


def assert_steps_alike(model, path, exported, x, **constants):
    expected, stream = stepped(path, x, **constants), exported(model).stream(len(x))
    assert_close(model(x), expected, TOLERANCE)
    assert_close(np.hstack([stream(x[:, :1]), stream(x[:, 1:])]), expected, TOLERANCE)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.medium
def test_a_file_that_is_one_step(name, exported, rng, tmp_path):
    text, weights, expected_kinds = STEPS[name]
    path = written(tmp_path, text, **weights)
    model = cp.from_onnx(path, state={"s": "n"})
    assert kinds(model) == expected_kinds
    assert_steps_alike(model, path, exported, normal(rng, 2, 9, *model.input.shape[2:]))


def test_the_error_shows_the_call_that_finds_a_spelled_lstm(exported, rng, tmp_path):
    path = written(tmp_path, LSTM_CELL, **LSTM_WEIGHTS)
    with pytest.raises(ValueError, match="needs more arguments") as refusal:
        cp.from_onnx(path)
    call = str(refusal.value).partition("Use ")[2].removesuffix(".")
    assert call == f"cp.from_onnx({str(path)!r}, constants={{'rate': 16000}}, state={{'s': 'n'}})"
    model = eval(call)
    assert kinds(model) == ["LSTM"]
    assert_steps_alike(model, path, exported, normal(rng, 2, 9, 4), rate=np.array(16000))


def test_a_file_for_a_fixed_batch_needs_its_shape(rng, tmp_path):
    path = written(tmp_path, "(float[8, 4] x) => (float[8, 3] y) { y = MatMul(x, w) }", w=(4, 3))
    with pytest.raises(ValueError, match=r"has 8 on its first axis.*shapes={'x': \(None, 4\)}"):
        cp.from_onnx(path)
    assert cp.from_onnx(path, shapes={"x": (None, 4)})(normal(rng, 5, 4)).shape == (5, 3)


def test_a_reduction_over_the_first_axis_stays_within_the_example(rng, tmp_path):
    text = "(float[b, 4] x) => (float[b, 4] y) { top = ReduceMax(x)  y = Sub(x, top) }"
    x = normal(rng, 3, 4)
    assert_close(cp.from_onnx(written(tmp_path, text))(x), x - x.max(1, keepdims=True))


def test_ports_keep_their_order_and_tied_weights_stay_tied(rng, tmp_path):
    text = """(float[b, 4] second, int64[b] ids) => (float[b, 4] z, int64[b] a) {
        e = Gather(table, ids)  s = Add(e, second)  m = MatMul(s, w)  z = MatMul(m, w)
        a = ArgMax<axis = 1, keepdims = 0>(z) }"""
    model = cp.from_onnx(written(tmp_path, text, table=(7, 4), w=(4, 4)))
    assert [(x.name, x.dtype) for x in model.inputs] == [("second", "float32"), ("ids", "int64")]
    assert kinds(model) == ["Embedding", "Dense"]
    z, a = model([normal(rng, 3, 4), np.int64([6, 0, 2])])
    np.testing.assert_array_equal(a, np.argmax(z, 1))


OWN = {
    **dict.fromkeys(("activations", "arithmetic", "spectra", "stock cells"), models),
    **dict.fromkeys(("masked cells", "causal convolutions", "pooling", "bidirectional"), models),
    **dict.fromkeys(("encoder and decoder", "convolutions", "windows", "steps"), models),
    **dict.fromkeys(["in each frame", "over time", "enhancer", "looking ahead"], speech),
}


@pytest.mark.parametrize("name", OWN)
@pytest.mark.slow
def test_our_own_export(name, rng, tmp_path):
    model = OWN[name].build(name)
    cp.export(model, tmp_path / "model.onnx", check=False)
    x = normal(rng, 3, 24, *model.input.shape[2:])
    x[1, 2] = 0
    assert_close(cp.from_onnx(tmp_path / "model.onnx")(x), keras.tree.flatten(model(x)), 2e-4)


@pytest.mark.medium
def test_our_own_stream(rng, tmp_path):
    steps = [layers.Conv1D(4, 3, padding="causal"), layers.LSTM(5, return_sequences=True)]
    model = models.shaken(keras.Sequential([keras.Input((None, 3)), *steps]))
    cp.export(model, tmp_path / "model.onnx", streaming=True)
    arguments = {"state": {"state": "next_state"}, "shapes": {"chunk": (None, 1, 3)}}
    x = normal(rng, 2, 9, 3)
    found = cp.from_onnx(tmp_path / "model.onnx", **arguments)(x[:, :, None])
    assert_close(found[:, :, 0], model(x), TOLERANCE)


BLOCK = """(float[1, 16, 1, 5] x, float[1, 16, 1, 5] s)
=> (float[1, 5, 3] y, float[1, 16, 1, 5] n) {
    n = Identity(x)  all = Concat<axis = 2>(s, x)
    c = Conv<pads = [0, 1, 0, 1]>(all, w)  p = PRelu(c, slopes)
    d = Conv<pads = [0, 1, 0, 1], group = 32>(p, depthwise)
    e = Squeeze(d, two)  t = Transpose<perm = [2, 0, 1]>(e)
    o = GRU<hidden_size = 32, direction = "bidirectional", linear_before_reset = 1>(t, k, r)
    u = Transpose<perm = [2, 0, 1, 3]>(o)  v = Reshape(u, shape)  y = MatMul(v, last) }"""
BLOCK_WEIGHTS = {"w": (32, 16, 2, 3), "slopes": (32, 1, 1), "depthwise": (32, 1, 1, 3), "two": [2]}
BLOCK_WEIGHTS |= {"k": (2, 96, 32), "r": (2, 96, 32), "shape": [1, 5, 64], "last": (64, 3)}


@pytest.mark.filterwarnings("ignore:compress:", "ignore:narrow:")
@pytest.mark.slow
def test_the_model_trains_narrows_and_compresses(exported, rng, tmp_path):
    model = cp.from_onnx(written(tmp_path, BLOCK, **BLOCK_WEIGHTS), state={"s": "n"})
    x = 0.1 * normal(rng, 8, 6, 16, 1, 5)
    narrow = cp.narrow(model, 0.5, sample=x)
    assert narrow.count_params() < 0.35 * model.count_params()
    small = cp.compress(narrow, cp.Pruned(0.5), sample=x)
    before = small.get_weights()
    small.compile("adam", "mse")
    losses = small.fit(x, model(x), epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    pairs = zip(small.weights, before, strict=True)
    assert all((new.numpy() != old).any() for new, old in pairs if new.trainable)
    assert_close(exported(small, streaming=True)(x), small(x), TOLERANCE)


@pytest.mark.medium
def test_the_peer_of_a_report_is_the_file_itself(rt, rng, tmp_path):
    path, x = written(tmp_path, LSTM_CELL, **LSTM_WEIGHTS), normal(rng, 2, 9, 4)
    model = cp.from_onnx(path, constants={"rate": 16000}, state={"s": "n"})
    expected = stepped(path, x, rate=np.array(16000))

    def error(other):
        return float(np.abs(other(x) - expected).max())

    report = cp.report(cp.freeze(model), sample=x, evaluate=error, training=False)
    peer = next(file for file in report.to_dict()["shipped"]["files"] if file["role"] == "stock")
    assert peer["name"] == "model.onnx in ONNX Runtime, float32"
    assert peer["shipped_bytes"] == path.stat().st_size and peer["metric"]["valid"] < 1e-6
    assert "as “model.onnx in ONNX Runtime" in str(report)


def test_the_manual_lists_every_operator():
    rows = (ROOT / "docs/onnx.md").read_text("utf-8").partition("## Operators")[2]
    cells = re.findall(r"^\|[^|]+\|([^|]+)\|", rows, re.M)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(RULES)


def test_a_pooling_longer_than_the_shortest_check_with_its_batch_squeezed(tmp_path, rng):
    text = """(float[b, 2, t] x) => (float[2] y) {
        p = MaxPool<kernel_shape = [8], strides = [8]>(x)
        m = GlobalAveragePool(p)  y = Squeeze(m) }"""
    x = normal(rng, 3, 2, 20)
    expected = x[..., :16].reshape(3, 2, 2, 8).max(-1).mean(-1)
    assert_close(cp.from_onnx(written(tmp_path, text))(x), expected)
