"""The operations of Transformers and Conformers in ONNX. Most programs here are built by hand."""

import contextlib
import itertools

import keras
import numpy as np
import onnx
import pytest
from keras import layers

import compressproj as cp
from compressproj.export import stored_matrices
from compressproj.export.onnx import unguarded, writer
from compressproj.program import operations as op
from compressproj.program.program import Port, Program
from compressproj.reporting import interpreters
from tests.helpers import assert_close, normal

HEADS, KEY_SIZE, VALUE_SIZE, WIDTH = 4, 3, 2, 40
RNG = np.random.default_rng(0)
PLAIN = {
    **{"heads": HEADS, "key_heads": HEADS, "key_size": KEY_SIZE, "value_size": VALUE_SIZE},
    **{"scale": 0.7, "before": -1, "after": -1, "cap": 0.0, "first_distance": 0},
    **{"relative_keys": op.NO_FLOATS, "relative_bias": op.NO_FLOATS},
}
VARIANTS = {
    "plain": {},
    "grouped and offset": {"key_heads": 2, "query_start": 1, "key_start": 13, "value_start": 30},
    "relative and capped": {
        **{"key_heads": 2, "cap": 1.5, "first_distance": -2},
        "relative_keys": normal(RNG, 7, HEADS, KEY_SIZE),
        "relative_bias": normal(RNG, 7, HEADS),
    },
}
variants = pytest.mark.parametrize("variant", VARIANTS)
masks = pytest.mark.parametrize("masked", [False, True])


def program_of(operation, widths, width):
    """The operation alone. An input has each of `widths`, and the result has `width`."""
    operation.inputs = [op.Value(each, True) for each in widths]
    operation.results = [op.Value(width, True)]
    names = "qkvm"[: len(widths)] + "y"
    values = [*operation.inputs, *operation.results]
    *inputs, output = (
        Port(name, "float32", 0, (value.width,), value)
        for name, value in zip(names, values, strict=True)
    )
    return Program(inputs, [operation], [output])


def attention_of(variant, masked, **options):
    attention = op.Attention(**PLAIN | VARIANTS[variant] | options, name="block")
    return attention, program_of(attention, [WIDTH] * 3 + [1] * masked, HEADS * VALUE_SIZE)


def inputs_of(rng, masked, rows, queries, keys):
    """The first example is all padding."""
    mask = (
        np.float32(rng.random((rows, keys, 1)) < 0.6) * np.float32(np.arange(rows))[:, None, None]
    )
    return [normal(rng, rows, steps, WIDTH) for steps in (queries, keys, keys)] + [mask] * masked


def attended(a, q, k, v, mask=None):
    """By the definition, a query and a head at a time."""
    y = np.zeros((*q.shape[:2], HEADS, a.value_size))
    for row, i, head in np.ndindex(y.shape[:3]):
        j = np.arange(k.shape[1])
        j = j[((j >= i - a.before) | (a.before < 0)) & ((j <= i + a.after) | (a.after < 0))]
        j = j if mask is None else j[mask[row, j, 0] != 0]
        shared = head // (HEADS // a.key_heads)
        query = np.float64(q[row, i, a.query_start + head * KEY_SIZE :][:KEY_SIZE])
        keys = k[row, j, a.key_start + shared * KEY_SIZE :][:, :KEY_SIZE]
        values = v[row, j, a.value_start + shared * a.value_size :][:, : a.value_size]
        scores = a.scale * keys @ query
        if a.relative_keys.size:
            d = np.clip(i - j - a.first_distance, 0, len(a.relative_keys) - 1)
            scores += a.scale * a.relative_keys[d, head] @ query + a.relative_bias[d, head]
        weights = np.exp(a.cap * np.tanh(scores / a.cap) if a.cap else scores)
        y[row, i, head] = weights @ values / (weights.sum() or 1)
    return y.reshape(*q.shape[:2], HEADS * a.value_size)


class File:
    def __init__(self, content):
        self.content = content
        self.session = interpreters.onnx_session(self.content)
        self.names = [port.name for port in self.session.get_inputs()]

    def __call__(self, *inputs):
        return self.session.run(None, dict(zip(self.names, inputs, strict=True)))

    def in_chunks(self, inputs, cuts):
        state, outputs = interpreters.onnx_state(self.session, len(inputs[0])), []
        for begin, end in itertools.pairwise(cuts):
            y, *state = self(*(x[:, begin:end] for x in inputs), *state)
            outputs.append(y)
        return np.concatenate(outputs, 1), state


def written(program, streaming):
    return File(writer.content(program, streaming))


@variants
@masks
@pytest.mark.parametrize("before, after", [(-1, -1), (-1, 0), (3, 0), (2, 5), (0, -1)])
def test_whole_sequences_of_any_lengths(variant, masked, before, after, rng):
    attention, program = attention_of(variant, masked, before=before, after=after)
    file = written(program, False)
    onnx.checker.check_model(file.content, full_check=True)
    for sizes in [
        (2, 131, 131),
        (2, 131, 4),
        (3, 1, 9),
        (2, 3, 0),
        (2, 0, 3),
        (0, 3, 3),
        (2, 0, 0),
    ]:
        inputs = inputs_of(rng, masked, *sizes)
        assert_close(file(*inputs), [attended(attention, *inputs)])


@variants
@masks
@pytest.mark.parametrize("before", [-1, 0, 3])
@pytest.mark.parametrize("as_peer", [False, True])
def test_any_chunks_give_the_whole_sequence(variant, masked, before, as_peer, rng):
    attention, program = attention_of(variant, masked, before=before, after=0, max_steps=14)
    with unguarded() if as_peer else contextlib.nullcontext():
        file = written(program, True)
    inputs = inputs_of(rng, masked, 3, 14, 14)
    cuts = [0, 0, 1, 3, 3, 4, 12, 13, 14, 14]
    found, state = file.in_chunks(inputs, sorted({*cuts}) if as_peer else cuts)
    assert_close(found, attended(attention, *inputs))
    if not as_peer:
        onnx.checker.check_model(file.content, full_check=True)
        y, after = file(*(x[:0] for x in (*inputs, *state)))
        assert (y.shape, after.shape) == ((0, 14, HEADS * VALUE_SIZE), state[0][:0].shape)


@pytest.mark.parametrize("before", [-1, 3])
def test_a_row_of_zeros_starts_anew_while_the_others_go_on(before, rng):
    attention, program = attention_of(
        "relative and capped", False, before=before, after=0, max_steps=9
    )
    file, inputs = written(program, True), inputs_of(rng, False, 2, 9, 9)
    _, (state,) = file.in_chunks(inputs, [0, 5])
    state[0] = 0
    rest = [x[:, 5:] for x in inputs]
    expected = [attended(attention, *rest)[0], attended(attention, *inputs)[1, 5:]]
    assert_close(list(file(*rest, state)[0]), expected)


@pytest.mark.parametrize("limit, cuts", [(5, [0, 6]), (5, [0, 5, 6]), (1, [0, 1, 2])])
def test_a_stream_without_a_window_fails_past_max_steps(limit, cuts, rng):
    file = written(attention_of("plain", False, after=0, max_steps=limit)[1], True)
    with pytest.raises(Exception, match=f"block streams for max_steps={limit} steps at most"):
        file.in_chunks(inputs_of(rng, False, 2, 6, 6), cuts)


@pytest.mark.parametrize("starts", [(0, 12, 24), (12, 0, 24)])
@pytest.mark.parametrize("streaming", [False, True])
def test_one_input_may_hold_the_queries_the_keys_and_the_values(starts, streaming, rng):
    options = dict(zip(("query_start", "key_start", "value_start"), starts, strict=True))
    attention = op.Attention(**PLAIN | options | {"value_size": KEY_SIZE, "before": 2, "after": 0})
    program, x = program_of(attention, [36], 12), normal(rng, 2, 5, 36)
    attention.inputs *= 3
    file = written(program, streaming)
    for given in (x, x[:0], x[:, :0]):
        assert_close(file.in_chunks([given], [0, 5])[0], attended(attention, *[given] * 3))


def test_huge_values_in_the_padding_have_no_weight(rng):
    attention, program = attention_of("plain", True)
    q, k, v, mask = inputs_of(rng, True, 3, 5, 5)
    k, v = (np.where(mask, x, np.float32(1e30)) for x in (k, v))
    assert_close(written(program, False)(q, k, v, mask), [attended(attention, q, k, v, mask)])


def test_a_quantizer_finds_no_matrix_in_attention():
    content = writer.content(attention_of("relative and capped", True)[1], False)
    assert not stored_matrices.of_onnx(interpreters.quantized_onnx(content))


@pytest.mark.parametrize("streaming", [False, True])
def test_positions_count_the_steps(streaming):
    file = written(program_of(op.Positions(op.NO_FLOATS), [2], 1), streaming)
    x = np.full((2, 7, 2), np.nan, np.float32)
    found = file.in_chunks([x], [0, 1, 1, 4, 7])[0] if streaming else file(x)[0]
    np.testing.assert_array_equal(found, [np.arange(7)[:, None]] * 2)


def test_a_position_that_float32_would_round_fails():
    file = written(program_of(op.Positions(op.NO_FLOATS, name="clock"), [1], 1), True)
    x = np.zeros((1, 2, 1), np.float32)
    found, state = file(x, np.float32([[2**24 - 1, 0]]))
    assert found.ravel().tolist() == [2**24 - 1, 2**24]
    with pytest.raises(Exception, match="clock counts to"):
        file(x[:, :1], state)


def test_angles_stay_exact_in_a_long_stream():
    rates = np.float32([1, 0.37, -1e-4])
    file = written(program_of(op.Positions(rates), [1], 3), True)
    x, state = np.zeros((1, 2, 1), np.float32), np.float32([[2**24 - 1, 40]])
    first, state = file(x, state)
    angles = np.hstack([first, file(x, state)[0]])[0]
    expected = (41 * 2**24 - 1 + np.arange(4))[:, None] * np.float64(rates)
    assert_close([np.sin(angles), np.cos(angles)], [np.sin(expected), np.cos(expected)])


@pytest.mark.parametrize("streaming", [False, True])
def test_running_sums_do_not_drift(streaming, rng):
    file = written(program_of(op.Cumsum(), [2], 2), streaming)
    x = 20 + normal(rng, 2, 100_000, 2) / 20
    cuts = [0, 0, *range(99_000, 100_001)]
    found = file.in_chunks([x], cuts)[0] if streaming else file(x)[0]
    assert_close(found, x.cumsum(1, np.float64), 1e-7)
    for empty in (x[:0], x[:, :0]):
        assert (
            file(empty, *interpreters.onnx_state(file.session, len(empty)))[0].shape == empty.shape
        )


@pytest.mark.parametrize("as_peer", [False, True])
@pytest.mark.parametrize("dilation, stride, before", [(1, 1, 2), (2, 1, 4), (1, 3, 0), (2, 2, 1)])
def test_a_depthwise_convolution_adds_up_its_taps(as_peer, dilation, stride, before, rng):
    kernel, x = normal(rng, 3, 16), normal(rng, 2, 9, 16)
    window = op.Depthwise(3, dilation, stride, before=before, kernel=kernel)
    with unguarded() if as_peer else contextlib.nullcontext():
        file = written(program_of(window, [16], 16), streaming=not window.obstacle)
    padded = np.pad(np.float64(x), [(0, 0), (before, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * dilation + 1, 1)
    expected = np.einsum("bsft,tf->bsf", windows[:, ::stride, :, ::dilation], kernel)
    assert_close(file.in_chunks([x], [0, 9] if window.obstacle else [0, stride, 6, 9])[0], expected)
    if not as_peer:
        assert file.in_chunks([x], [0, 0])[0].shape == (2, 0, 16)
        assert file.in_chunks([x[:0]], [0, 9])[0].shape == expected[:0].shape


@pytest.mark.slow
def test_layers_share_a_state_that_may_end_before_the_declared_length(rng, tmp_path):
    ids = keras.Input((12,), dtype="int32")
    x = layers.Embedding(20, 8)(ids) + layers.Embedding(12, 8)(cp.Positions()(ids))
    x = x + layers.GroupQueryAttention(4, 4, 2)(x, x, use_causal_mask=True)
    x = layers.GRU(8, return_sequences=True)(10 * x)
    x = x + layers.MultiHeadAttention(2, 4, sliding_window=3)(x, x, use_causal_mask=True)
    model, given = keras.Model(ids, x), rng.integers(20, size=(2, 12), dtype="int32")
    cp.export(model, tmp_path / "m.onnx", streaming=True, max_steps=8)
    found, (state,) = File((tmp_path / "m.onnx").read_bytes()).in_chunks([given], [0, 1, 5, 8])
    assert_close(found, model(given)[:, :8], 1e-4)
    assert state.shape == (2, 2 + 2 * 7 * 8 + 8 + 2 * 2 * 8)  # One position, two caches, a GRU.
