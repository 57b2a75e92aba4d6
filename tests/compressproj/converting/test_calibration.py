import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
from compressproj.converting.calibration.moments import Moments
from compressproj.converting.calibration.twin import Twin
from compressproj.models import batches
from tests import zoo
from tests.helpers import assert_close, normal, sparsity

pytestmark = pytest.mark.filterwarnings("ignore:compress:")


def correlated(rng, *shape):
    """Features of very different sizes, most of whose variance lies in a few directions."""
    width = shape[-1]
    mixing = normal(rng, width, width) * np.geomspace(1, 0.02, width, dtype="float32")[:, None]
    return normal(rng, *shape) @ mixing * np.geomspace(3, 0.3, width, dtype="float32")


def linear(inputs=32, outputs=32):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(outputs, use_bias=False)])


def error(model, other, x):
    return np.mean((np.asarray(other(x)) - model(x)) ** 2)


@pytest.mark.parametrize(
    "structure",
    [
        cp.Pruned(0.6),
        cp.Pruned(0.5, (4, 16)),
        cp.Pruned(0.5, score=cp.NofM(2, 4)),
        cp.BlockSparse(0.6, (1, 4)),
        cp.LowRank(8),
        cp.BlockDiagonal(4),
        cp.Clustered(4),
        pytest.param(cp.Clustered(8, 0.5), marks=pytest.mark.slow),
        pytest.param(cp.Monarch(4), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_a_sample_halves_the_error_on_other_inputs(structure, rng):
    model, x = linear(), correlated(rng, 1200, 32)
    plain, fitted = cp.compress(model, structure), cp.compress(model, structure, sample=x[:1000])
    assert error(model, fitted, x[1000:]) < error(model, plain, x[1000:]) / 2
    sizes = [cp.report(each).to_dict()["arms"][0]["parameters"] for each in (plain, fitted)]
    assert sizes[0] == sizes[1]


def test_the_weights_kept_are_the_least_squares_ones(rng):
    model, x = linear(16, 8), np.float64(correlated(rng, 20_000, 16))
    w = cp.compress(model, cp.Pruned(0.6), sample=x).layers[0].to_dense().numpy()
    y = x @ model.layers[0].kernel.numpy()
    for column, wanted in zip(w.T, y.T, strict=True):
        kept = x[:, column != 0]
        least = np.sum((kept @ np.linalg.lstsq(kept, wanted)[0] - wanted) ** 2)
        assert np.sum((x @ column - wanted) ** 2) <= 1.05 * least + 1e-4 * np.sum(wanted**2)


def test_low_rank_reaches_the_bound_of_eckart_and_young(rng):
    model, x = linear(), correlated(rng, 20_000, 32)
    y = np.float64(model(x))
    least = np.sum(np.linalg.svd(y, compute_uv=False)[8:] ** 2) / y.size
    assert least <= error(model, cp.compress(model, cp.LowRank(8), sample=x), x) < 1.1 * least


def test_a_recurrent_matrix_sees_the_earlier_states_and_no_padding(rng):
    gru = layers.GRU(6, return_sequences=True, name="gru")
    model = keras.Sequential([keras.Input((None, 4)), layers.Masking(), gru])
    x = normal(rng, 5, 7, 4)
    real = np.arange(7) < np.array([7, 3, 5, 1, 6])[:, None]
    x[~real] = 0
    states = np.pad(model(x), [(0, 0), (1, 0), (0, 0)])[:, :-1]
    seen = Twin(model).inputs(tf.constant(x), ["gru/kernel", "gru/recurrent_kernel"])
    for name, rows in {"gru/kernel": x[real], "gru/recurrent_kernel": states[real]}.items():
        assert_close(tf.matmul(seen[name], seen[name], transpose_a=True), rows.T @ rows)


def test_a_large_sample_goes_through_in_batches_and_a_dataset_does_as_arrays(rng, monkeypatch):
    monkeypatch.setattr(batches, "POSITIONS", 100)
    model, x = linear(), correlated(rng, 950, 32)
    assert [len(batch) for batch in batches.Batches(model, x)] == [100] * 9 + [50]
    dataset = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).batch(100)
    fits = [cp.compress(model, cp.LowRank(8), sample=each) for each in (x, dataset)]
    assert_close(fits[0](x), fits[1](x), 1e-4)


def test_the_input_weighted_score_ranks_by_weight_times_norm_and_goes_on_doing_so(rng):
    model, x = linear(16, 8), normal(rng, 5000, 16) * np.geomspace(30, 1, 16, dtype="float32")
    structure = cp.Pruned(cp.Polynomial(0.5, end_step=10, frequency=1), score=cp.InputWeighted())
    small = cp.compress(model, structure, sample=x)
    cp.update(small, 10)
    scores = np.abs(model.layers[0].kernel) * np.linalg.norm(x, axis=0)[:, None]
    np.testing.assert_array_equal(small.layers[0].to_dense() != 0, scores > np.median(scores))
    with pytest.warns(UserWarning, match="needs a sample"):
        cp.compress(model, structure)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sequential", "wrappers", "attention", "convolutions", "tied"])
def test_each_kind_of_layer_gains_and_the_given_model_stays(name, rng):
    model, x = zoo.build(name)
    x = rng.integers(16, size=(400, 5)) if x.dtype == np.int32 else correlated(rng, 400, 5, 8) / 4
    before = model.get_weights()
    fitted = cp.compress(model, cp.Pruned(0.5), sample=x)
    assert error(model, fitted, x) < error(model, cp.compress(model, cp.Pruned(0.5)), x)
    assert_close(model.get_weights(), before, 0)


def test_an_input_that_is_always_zero_loses_its_weights_first(rng):
    model, x = linear(8, 8), normal(rng, 300, 8) * np.float32([1, 0] * 4)
    small = cp.compress(model, cp.Pruned(0.5), sample=x)
    assert sparsity(small.layers[0].to_dense()[1::2]) == 1
    assert_close(small(x), model(x), 1e-3)


@pytest.mark.parametrize(
    "sample, message",
    [
        (np.full((4, 32), np.nan, "float32"), "NaN"),
        (np.zeros((0, 32), "float32"), "no examples|at least one"),
        (np.zeros((4, 31), "float32"), "31"),
        (iter([np.zeros((4, 32), "float32")]), "several times"),
    ],
)
def test_an_unfit_sample_is_refused(sample, message):
    with pytest.raises(ValueError, match=message):
        cp.compress(linear(), cp.Pruned(0.5), sample=sample)


def test_moments_in_batches_are_those_of_all_rows_however_far_from_zero(rng):
    x, y = 1000 + 0.3 * correlated(rng, 300, 4), -500 + normal(rng, 300, 4)
    y += x
    moments = Moments(4)
    for part in np.split(np.arange(300), [1, 1, 120]):
        moments.add(tf.constant(x[part]), tf.constant(y[part]))
    x, y, unit = np.float64(x), np.float64(y), np.eye(4)
    apart = unit == 0  # The diagonal is damped.
    np.testing.assert_allclose(moments.gram(unit, True).values[apart], np.cov(x.T, ddof=0)[apart])
    np.testing.assert_allclose(moments.gram(unit, False).values[apart], (x.T @ x / 300)[apart])
    np.testing.assert_allclose(moments.shift(unit, unit), y.mean(0) - x.mean(0))


@pytest.mark.parametrize("mean, scale", [(1000, 0.3), (0, np.geomspace(1e-3, 1e3, 16))])
def test_the_units_of_the_inputs_do_not_matter_to_a_fit(mean, scale, rng):
    z, w = np.float64(normal(rng, 5000, 16) @ normal(rng, 16, 16)), np.float64(normal(rng, 16, 8))
    model = keras.Sequential([keras.Input((16,)), layers.Dense(8)])
    kernel = w / np.reshape(scale, (-1, 1))
    model.set_weights([kernel, -mean * kernel.sum(0)])
    x, y = np.float32(mean + scale * z), (z - z.mean(0)) @ w
    least = np.sum(np.linalg.svd(y, compute_uv=False)[4:] ** 2) / y.size
    assert error(model, cp.compress(model, cp.LowRank(4), sample=x), x) < 1.1 * least


@pytest.mark.parametrize("kind", [layers.Dense, layers.GRU])
def test_the_bias_takes_over_from_constant_inputs(kind, rng):
    model = keras.Sequential([keras.Input((5, 8)), kind(4, name="a")])
    model.weights[0].assign(np.sign(model.weights[0]) / 4)
    x = normal(rng, 60, 5, 8) * np.float32([1, 0] * 4) + np.float32([0, 2] * 4)
    small = cp.compress(model, {"a/kernel": cp.Pruned(0.5)}, sample=x)
    assert sparsity(small.layers[0].dense_matrix("kernel")[1::2]) == 1
    assert_close(small(x), model(x), 1e-3)


def test_a_fit_that_ends_worse_than_the_plain_one_is_dropped(rng, monkeypatch):
    monkeypatch.setattr(cp.LowRank, "calibrated", lambda _, t, *rest: t | {"u": -t["u"]})
    model, x = linear(), normal(rng, 100, 32)
    fits = [cp.compress(model, cp.LowRank(8), sample=each) for each in (x, None)]
    assert_close(fits[0](x), fits[1](x))


def test_an_input_that_is_quiet_in_a_few_rows_gets_no_huge_weight(rng):
    model, x = linear(4, 4), normal(rng, 3, 4)
    x[:, 0] = x[:, 2] / 100
    small = cp.compress(model, cp.BlockDiagonal(2), sample=x)
    assert np.abs(small.layers[0].to_dense()).max() < 2 * np.abs(model.layers[0].kernel).max()


def test_one_row_is_too_few_to_fit_to(rng):
    model, x = linear(), normal(rng, 9, 32)
    with pytest.warns(UserWarning, match="by the weights alone"):
        small = cp.compress(model, cp.Pruned(0.5), sample=x[:1])
    assert_close(small(x), cp.compress(model, cp.Pruned(0.5))(x))
