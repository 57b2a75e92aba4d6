"""The runtime in int8, against NumPy that rounds the same way."""

import os

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit

import compressproj as cp
import recurrent as rc
from compressproj.program import quantization
from tests.compressproj.export.program import models
from tests.compressproj.export.program.test_like_keras import CUTS, in_chunks, with_every_use
from tests.helpers import assert_close, every_structure, normal

ALL_ROUNDED = {"quantize": "int8", "tolerance": np.inf}
PATTERNS = [
    cp.Dense(),
    cp.Pruned(0.9, (4, 16)),
    cp.Pruned(0.9, (1, 16)),
    cp.Pruned(0.875, score=cp.NofM(4, 32)),
    cp.Pruned(0.9),
    cp.BlockDiagonal(2),
]
INSTRUCTION_SETS = [
    "portable",
    "avx2",
    "avx_vnni",
    "avx512",
    "avx512_vnni",
    "avx512_vbmi",
    "neon",
    "neon_dot",
]


def rounded(values, axis):
    values = np.float64(values)
    scales = np.maximum(np.abs(values).max(axis, keepdims=True), 1e-30) / 127
    return np.rint(values / scales) * scales


def product(x, matrix):
    return rounded(x, -1) @ rounded(matrix, 0)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def projection(structure, inputs=150, outputs=70):
    layer = cp.ProjectionLayer(outputs, structure, use_bias=False)
    return keras.Sequential([keras.Input((inputs,)), layer]), np.asarray(layer.to_dense())


@pytest.mark.parametrize("structure", PATTERNS, ids=repr)
def test_a_product_is_numpys_in_the_same_bits_on_every_instruction_set(
    structure, exported, rt, rng, tmp_path, monkeypatch
):
    (model, matrix), x = projection(structure), normal(rng, 13, 150)
    best = exported(model, **ALL_ROUNDED, check=True)
    assert_close(best(x), product(x, matrix), 1e-5)
    assert np.array_equal(best(x[:1]), best(x)[:1])
    tried = []
    for name in INSTRUCTION_SETS:
        monkeypatch.setenv("COMPRESSPROJ_INT8_ISA", name)
        try:
            loaded = rt.load(tmp_path / "model.cprt")
        except ValueError as error:
            assert f"COMPRESSPROJ_INT8_ISA={name} cannot run on this processor" in str(error)
            continue
        tried.append(loaded.int8_instruction_set)
        assert np.array_equal(loaded(x), best(x))
    assert tried[0] == "portable" and best.int8_instruction_set in tried


def test_an_lstm_keeps_its_gates_and_state_in_floats(exported, rng):
    lstm = rc.LSTM(40, cp.Pruned(0.5, (4, 16)), return_sequences=True)
    model, x = keras.Sequential([keras.Input((None, 30)), lstm]), normal(rng, 2, 6, 30)
    kernel, recurrent, bias = map(np.asarray, lstm.to_dense())
    stream = exported(model, **ALL_ROUNDED).stream(2)
    for step in range(6):  # Each step starts from the runtime's own state, which rounds the same.
        h, c = np.split(stream.state, 2, 1)
        i, f, g, o = np.split(product(x[:, step], kernel) + product(h, recurrent) + bias, 4, 1)
        c = expit(f) * c + expit(i) * np.tanh(g)
        assert_close(stream(x[:, step, None])[:, 0], expit(o) * np.tanh(c), 3e-4)  # quick gates


@every_structure
@pytest.mark.filterwarnings("ignore:compress:", "ignore:.*before its schedules")
@pytest.mark.slow
def test_every_structure_in_every_use(structure, exported, rng, monkeypatch):
    monkeypatch.setattr(quantization.Candidate, "saves", True)  # The matrices are tiny.
    model, ids = with_every_use(structure), rng.integers(24, size=(3, CUTS[-1]), dtype="int32")
    loaded = exported(model, **ALL_ROUNDED)
    whole = loaded(ids)
    assert 1e-4 < relative_error(whole, model(ids)) < 0.1
    assert np.array_equal(in_chunks(loaded.stream(3), ids, whole)[0], whole)


@pytest.mark.parametrize(
    "structure, bytes_a_weight",
    [
        (cp.Dense(), 1),
        (cp.Pruned(0.9, (4, 16)), 0.102),
        (cp.Pruned(0.875, score=cp.NofM(4, 32)), 0.125 * (1 + 6 / 8)),
        (cp.Pruned(0.9), 0.1 * 2),
        (cp.Clustered(16), 0.5),
    ],
    ids=repr,
)
def test_a_kept_weight_takes_a_byte_and_its_index(structure, bytes_a_weight, exported, tmp_path):
    exported(projection(structure, 512, 128)[0], **ALL_ROUNDED)
    assert (tmp_path / "model.cprt").stat().st_size < 512 * 128 * bytes_a_weight + 4 * 128 + 500


def test_a_tied_table_is_stored_once_with_a_scale_for_each_id(exported, tmp_path):
    ids, table = keras.Input((None,), dtype="int32"), layers.ReversibleEmbedding(500, 64)
    model = keras.Model(ids, table(keras.ops.tanh(table(ids)), reverse=True))
    loaded, rows = exported(model, **ALL_ROUNDED, check=True), rounded(table.embeddings, 1)
    assert (tmp_path / "model.cprt").stat().st_size < 500 * (64 + 4) + 1000
    assert_close(loaded([[3, 499]])[0], product(np.tanh(rows[[3, 499]]), rows.T), 1e-4)


def test_what_int8_cannot_hold_stays_in_floats(exported, rng):
    model, _ = projection(cp.Dense(), 2**17 + 1, 1)
    with pytest.warns(UserWarning, match="more than 131,072 inputs"):
        loaded = exported(model, quantize="int8")
    x = normal(rng, 1, 2**17 + 1)
    assert_close(loaded(x), model(x), 1e-3)


def test_odd_rows_behave_as_the_manual_says(exported, rng):
    (model, matrix), x = projection(cp.Pruned(0.9)), normal(rng, 7, 150)
    x[0, 3], x[1, 149], x[2, 0] = np.nan, np.inf, -np.inf
    x[3:6] *= np.float32([[0], [1e36], [1e-25]])
    y = exported(model, **ALL_ROUNDED)(x)
    assert np.isnan(y[:3]).all() and not y[3].any()
    for row in (4, 5, 6):
        assert relative_error(np.float64(y[row]), product(x[row], matrix)) < 1e-3


def test_no_error_builds_up_in_a_long_stream(exported, rng):
    cells = [layers.LSTM(32, return_sequences=True), layers.GRU(32, return_sequences=True)]
    model = models.shaken(keras.Sequential([keras.Input((None, 8)), *cells]))
    x = np.tile(normal(rng, 1, 500, 8), (1, 100, 1))
    errors = (exported(model, **ALL_ROUNDED).stream()(x) - exported(model)(x)).reshape(100, -1)
    assert 0 < errors[-1].std() < 1.2 * errors[0].std()


def test_the_check_notices_a_wrong_int8_product(exported, monkeypatch, tmp_path):
    right = quantization.twin_product
    monkeypatch.setattr(quantization, "twin_product", lambda *given: 1.01 * right(*given))
    with pytest.raises(ValueError, match="its int8 product differs from the same in NumPy"):
        exported(projection(cp.Dense())[0], **ALL_ROUNDED, check=True)
    assert not os.listdir(tmp_path)


def gates_alone(exported, biases):
    """An LSTM in int8 whose pre-activations are `biases`, since its matrices hold zeros."""
    layer = layers.LSTM(biases.shape[1], return_sequences=True, return_state=True)
    x = keras.Input((None, 1))
    model = keras.Model(x, layer(x))
    layer.set_weights([*map(np.zeros_like, layer.get_weights()[:2]), biases.ravel()])
    return exported(model, **ALL_ROUNDED)


@pytest.mark.parametrize("instruction_set", ["portable", "avx2", "avx512"])
def test_quick_gates_are_right_to_one_in_ten_thousand_and_stay_so(
    instruction_set, exported, library, rng, monkeypatch
):
    """The forget gates reach from shut to a memory of 20,000 steps, and the rest far wider."""
    if instruction_set not in library.instruction_sets:
        pytest.skip(f"This processor lacks {instruction_set}.")
    monkeypatch.setenv("COMPRESSPROJ_ISA", instruction_set)
    z = np.float32(rng.uniform(-1, 1, (4, 256)) * [[14], [10], [1], [6]])
    z[2] *= np.geomspace(1e-5, 30, 256)
    (i, f, _, o), g = expit(np.float64(z)), np.tanh(np.float64(z[2]))
    stream = gates_alone(exported, z).stream()
    first = stream(np.zeros((1, 1, 1), "float32"))[1][0]
    off = np.abs(first - o * np.tanh(i * g))
    assert 1e-6 < off.max() < 1.5e-4  # The exact gates would be below the first bound.
    cells = stream(np.zeros((1, 99_999, 1), "float32"))[2][0]
    # float32 itself holds 1 - f, and adds to c, only to within 2⁻²³.
    allowed = 3e-4 + 2**-23 / (1 - f)
    assert (np.abs(cells / (i * g * (1 - f**100_000) / (1 - f)) - 1) < allowed).all()


def test_quick_gates_saturate_exactly_and_hand_on_nan(exported):
    z = np.zeros((4, 64), "float32")
    z[:, :5] = [[np.inf, -np.inf, 1e30, 200, np.nan], [0] * 5, [np.inf, 1, -1e30, 0, 1], [0] * 5]
    cells = gates_alone(exported, z)(np.zeros((1, 1, 1), "float32"))[2][0]
    np.testing.assert_allclose(cells[:5], [1, 0, -1, 0, np.nan], 1e-4, 1e-20)


@pytest.mark.parametrize("options", [{}, ALL_ROUNDED], ids=["float32", "int8"])
def test_a_scaled_codebook_stays_small_and_keeps_outputs_of_unlike_sizes(options, exported, rng):
    x, w = normal(rng, 200, 256), normal(rng, 256, 128) * np.geomspace(0.01, 10, 128)
    errors = []
    for scaled in (False, True):
        model, _ = projection(cp.Clustered(16, scaled=scaled), 256, 128)
        model.layers[0].load_dense(w)
        loaded = exported(model, **options)
        assert loaded.operations[0].bytes < 0.55 * w.size
        errors.append(
            np.max(np.linalg.norm(loaded(x) - x @ w, axis=0) / np.linalg.norm(x @ w, axis=0))
        )
    assert errors[1] < 0.2 and errors[0] > 1
