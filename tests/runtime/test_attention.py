"""Attention, positions and running sums in the runtime, against NumPy in float64."""

import numpy as np
import pytest

from compressproj.program import file
from compressproj.program import operations as op
from compressproj.program.matrices import StoredMatrix
from compressproj.program.program import Port, Program
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("rt")


def loaded(inputs, operations):
    """The model with those `(value, dtype)` as inputs, whose output is the last result."""
    ports = [Port(f"x{i}", dtype, 0, (x.width,), x) for i, (x, dtype) in enumerate(inputs)]
    y = operations[-1].results[0]
    program = Program(ports, operations, [Port("y", "float32", 0, (y.width,), y)])
    from compressproj_runtime import load

    return load(file.content(program, list(range(len(ports))), 0))


def attention(inputs, heads=2, key_heads=2, key_size=4, value_size=4, **fields):
    plain = {"scale": 0.5, "before": -1, "after": 0, "cap": 0.0, "first_distance": 0}
    plain |= {"relative_keys": op.NO_FLOATS, "relative_bias": op.NO_FLOATS}
    ends = {"inputs": inputs, "results": [op.Value(heads * value_size, True)], "name": "a"}
    return op.Attention(heads, key_heads, key_size, value_size, **plain | fields, **ends)


def twin(a, queries, keys, mask):
    """`keys` holds the values too."""

    def part(x, start, heads, size):
        x = x[..., start : start + heads * size].reshape(*x.shape[:2], heads, size)
        return np.repeat(x.astype(np.float64), a.heads // heads, 2)

    q = part(queries, a.query_start, a.heads, a.key_size)
    k = part(keys, a.key_start, a.key_heads, a.key_size)
    v = part(keys, a.value_start, a.key_heads, a.value_size)
    distance = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
    scores = a.scale * np.einsum("bihd,bjhd->bhij", q, k)
    if a.relative_keys.size:
        table = a.relative_keys.take(distance - a.first_distance, 0, mode="clip")
        scores += a.scale * np.einsum("bihd,ijhd->bhij", q, table)
    if a.relative_bias.size:
        scores += a.relative_bias.T.take(distance - a.first_distance, 1, mode="clip")
    scores = a.cap * np.tanh(scores / a.cap) if a.cap else scores
    seen = ((distance <= a.before) | (a.before < 0)) & ((-distance <= a.after) | (a.after < 0))
    weights = np.exp(scores) * seen * mask[:, None, None, :, 0]
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhij,bjhd->bihd", weights, v).reshape(*q.shape[:2], a.heads * a.value_size)


def drawn(rng, **fields):
    """A random attention over three inputs, and its model."""
    key_heads, group, distances = rng.integers(1, 4), rng.integers(1, 3), rng.integers(1, 40)
    heads, (key_size, value_size) = key_heads * group, rng.choice([1, 5, 16, 24, 64, 113], 2)
    starts = {"query_start": 3, "key_start": 1, "value_start": 1 + key_heads * key_size}
    widths = [3 + heads * key_size, 2 + key_heads * (key_size + value_size), 1]
    q, k, mask = (op.Value(int(width), True) for width in widths)
    options = {
        "cap": 2.0,
        "first_distance": rng.integers(-20, 5),
        "relative_keys": normal(rng, distances, heads, key_size),
        "relative_bias": normal(rng, distances, heads),
    }
    fields |= {name: value for name, value in options.items() if rng.random() < 0.5}
    inputs = [q, k, k, mask][: rng.integers(3, 5)]
    a = attention(
        inputs, heads, key_heads, key_size, value_size, scale=key_size**-0.5, **starts | fields
    )
    return a, loaded([(q, "float32"), (k, "float32"), (mask, "bool")], [a])


def inputs_for(rng, a, queries, keys):
    mask = rng.random((2, keys, 1)) < (0.7 if len(a.inputs) == 4 else 1)
    return [
        normal(rng, 2, queries, a.inputs[0].width),
        normal(rng, 2, keys, a.inputs[1].width),
        mask,
    ]


def test_whole_sequences_of_any_two_lengths_match_numpy(isa, rng):
    for _ in range(40):
        before, after = rng.choice([-1, -1, 0, 1, 17, 60], 2)
        a, model = drawn(rng, before=before, after=after)
        x = inputs_for(rng, a, *rng.choice([0, 1, 7, 16, 50, 110], 2))
        assert_close(model(x), twin(a, *x))


def test_any_chunks_give_the_outputs_of_the_whole_sequence(isa, rng):
    for _ in range(20):
        a, model = drawn(rng, before=rng.choice([-1, 0, 3, 10, 11, 63]), max_steps=120)
        x, stream = inputs_for(rng, a, 120, 120), model.stream(2, threads=2)
        cuts = np.sort(rng.integers(0, 121, rng.choice([1, 10, 150])))
        chunks = [stream(list(c)) for c in zip(*(np.split(y, cuts, 1) for y in x), strict=True)]
        expected = twin(a, *x)
        assert_close(np.concatenate(chunks, 1), expected)
        assert_close(model(x), expected)


def test_a_state_goes_on_in_another_stream_and_a_row_starts_anew(rng):
    a, model = drawn(rng, before=5)
    x, first, second = inputs_for(rng, a, 40, 40), model.stream(2), model.stream(2)
    first([y[:, :21] for y in x])
    second.state = first.state
    second.reset(1)
    rest = [y[:, 21:] for y in x]
    assert_close(second(rest), np.stack([twin(a, *x)[0, 21:], twin(a, *rest)[1]]))


def test_nan_is_forgotten_once_it_leaves_the_window(rng):
    x = op.Value(8, True)
    stream = loaded([(x, "float32")], [attention([x] * 3, before=2)]).stream()
    steps = normal(rng, 30, 1, 1, 8)
    steps[4] = np.nan
    assert [i for i, step in enumerate(steps) if np.isnan(stream([step])).any()] == [4, 5, 6]


@pytest.mark.parametrize("junk", [np.nan, -3, np.inf, 2**24 - 1])
def test_any_assigned_state_stays_within_its_memory(rng, junk):
    a, model = drawn(rng, before=5)
    x, stream = inputs_for(rng, a, 20, 20), model.stream(2)
    stream.state = np.full_like(stream.state, junk)
    stream([y[:, :10] for y in x])
    assert_close(stream([y[:, 10:] for y in x]), twin(a, *x)[:, 10:])


@pytest.mark.parametrize("attends_first", [False, True])
@pytest.mark.parametrize(
    ("steps", "bad", "message"),
    [(3, 9, "ids from 0 to 4"), (250, 9, "ids from"), (250, 2**30, "up to"), (291, 0, "max_steps")],
)
def test_a_call_that_fails_changes_no_state(rng, attends_first, steps, bad, message):
    ids, x, rows, total = (op.Value(width, True) for width in (1, 8, 8, 8))
    lookup = op.Lookup(StoredMatrix.dense(normal(rng, 5, 8)), inputs=[ids], results=[rows])
    a = attention([x] * 3, max_steps=300)
    add = op.Binary("add", inputs=[rows, *a.results], results=[total])
    order = [a, lookup] if attends_first else [lookup, a]
    model = loaded([(ids, "int32"), (x, "float32")], [*order, add])
    given, stream = [rng.integers(5, size=(1, 301, 1)), normal(rng, 1, 301, 8)], model.stream()
    stream([y[:, :10] for y in given])
    state, wrong = stream.state, [y[:, :steps].copy() for y in given]
    wrong[0][0, -1] = bad
    with pytest.raises(ValueError, match=message):
        stream(wrong)
    np.testing.assert_array_equal(stream.state, state)
    assert_close(stream([y[:, 10:300] for y in given]), model(given)[:, 10:300])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({}, "no max_steps"), ({"before": 3, "after": 1}, "later steps")],
)
def test_a_stream_needs_a_causal_window_or_a_limit(fields, reason):
    x = op.Value(8, True)
    a = attention([x] * 3, **fields)
    assert reason in a.obstacle
    with pytest.raises(ValueError, match=f"'a' {a.obstacle}"):
        loaded([(x, "float32")], [a]).stream()


@pytest.mark.parametrize(
    "fields",
    [{"heads": 3}, {"key_start": 1}, {"relative_bias": np.ones(3)}, {"before": -2}],
    ids=str,
)
def test_the_loader_refuses_an_attention_that_does_not_fit(fields):
    x = op.Value(8, True)
    with pytest.raises(ValueError, match="attention|query"):
        loaded([(x, "float32")], [attention([x] * 3, **fields)])


@pytest.mark.parametrize("start", [0, 2**24 - 2, 2**31])
def test_angles_stay_exact_far_into_a_stream(start):
    x, y, rates = op.Value(1, True), op.Value(2, True), np.float32([1, 0.0123])
    stream = loaded([(x, "float32")], [op.Positions(rates, inputs=[x], results=[y])]).stream()
    stream.state = [[start % 2**24, start // 2**24]]
    angles = np.concatenate([stream([np.zeros((1, 3, 1))]) for _ in range(2)], 1)
    expected = np.outer(start + np.arange(6), rates.astype(np.float64))
    assert_close(np.sin(angles[0]), np.sin(expected))


def test_a_running_sum_does_not_drift():
    x, y = op.Value(1, True), op.Value(1, True)
    model = loaded([(x, "float32")], [op.Cumsum(inputs=[x], results=[y])])
    steps = np.full((1, 200_000, 1), 0.1, np.float32)
    assert_close(model([steps]), np.cumsum(steps, 1, np.float64), 1e-6)


@pytest.mark.parametrize("width", [3, 70])
@pytest.mark.parametrize(
    ("dilation", "stride", "before", "after"), [(1, 1, 4, 0), (3, 1, 12, 0), (2, 3, 1, 9)]
)
def test_a_depthwise_convolution_adds_up_its_taps(isa, rng, width, dilation, stride, before, after):
    x, y, kernel = op.Value(width, True), op.Value(width, True), normal(rng, 5, width)
    fields = {"before": before, "after": after, "kernel": kernel, "inputs": [x], "results": [y]}
    model = loaded([(x, "float32")], [op.Depthwise(5, dilation, stride, **fields)])
    steps = normal(rng, 2, 30, width)
    padded = np.pad(steps.astype(np.float64), [(0, 0), (before, after), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 4 * dilation + 1, 1)
    expected = np.einsum("btfk,kf->btf", windows[:, ::stride, :, ::dilation], kernel)
    assert_close(model([steps]), expected)
    if stride == 1:
        stream = model.stream(2)
        chunks = [stream([chunk]) for chunk in np.split(steps, [1, 2, 5, 22], 1)]
        assert_close(np.concatenate(chunks, 1), expected)
