"""Each function keeps its relative precision at tiny and huge values, and treats NaN as Keras does.

Where Keras' own float32 loses digits, its result in float64 counts too.
"""

import itertools

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers, ops

import compressproj as cp
from tests.compressproj.export.program import models
from tests.helpers import assert_close, normal

SIZES = np.float32([0, 1e-10, 1e-7, 1e-4, 0.3, 1, 2.5, 6, 17, 50, 80, 95, 1e4, 1e30, np.inf])
NUMBERS = np.float32([*SIZES, *-SIZES, np.nan])
FEW = np.float32([0, -1e-7, 1, -2.5, 1e30, -1e30, np.inf, -np.inf, np.nan])


def pairs(numbers):
    return np.float32(list(itertools.product(numbers, numbers)))


OF_ONE = """abs ceil celu cos elu erf exp expm1 floor gelu hard_shrink hard_sigmoid hard_silu
hard_tanh leaky_relu log log10 log1p log2 log_sigmoid negative reciprocal relu relu6 round rsqrt
selu sigmoid sign silu sin soft_shrink softplus softsign sparse_plus sparse_sigmoid sqrt square
squareplus tanh trunc"""
OF_TWO = "add arctan2 divide divide_no_nan equal less less_equal maximum minimum multiply power"
OVER_AXES = "all any log_softmax logsumexp max mean min softmax sum var"


def of_one(x):
    found = {name: getattr(ops, name)(x) for name in OF_ONE.split()}
    signs = {"abs": ops.abs(x), "negative": -x, "product": 2 * x}
    return found | {f"sign of {name}": 1 / y for name, y in signs.items()}


def of_two(x):
    return {name: getattr(ops, name)(x[:, :1], x[:, 1:]) for name in OF_TWO.split()}


def over_time(x):
    return {name: getattr(ops, name)(x, axis=1) for name in OVER_AXES.split()}


def over_features(x):
    return over_time(x) | {"argmax": ops.argmax(x, 1), "argmin": ops.argmin(x, 1)}


@pytest.fixture(params=["runtime", "onnx"])
def ship(request, exported, tmp_path):
    """From a model to a function that runs its export, and lists the outputs."""

    def in_onnx(model):
        cp.export(model, tmp_path / "model.onnx", "onnx", check=False)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        return lambda x: session.run(None, {"input": x})

    def in_runtime(model):
        loaded = exported(model)
        return lambda x: keras.tree.flatten(loaded(x))

    return in_onnx if request.param == "onnx" else in_runtime


@pytest.mark.parametrize(
    "functions, x",
    [
        (of_one, NUMBERS[:, None]),
        (of_two, pairs([*FEW, -0.0])),
        (over_features, pairs(FEW)),
        (over_time, pairs(FEW)[..., None]),
    ],
    ids=lambda given: getattr(given, "__name__", ""),
)
def test_every_function_at_extreme_values(functions, x, ship):
    given = keras.Input((None, 1) if x.ndim == 3 else x.shape[1:])
    found = ship(keras.Model(given, list(functions(given).values())))(x)
    single, double = (functions(ops.cast(x, dtype)) for dtype in ("float32", "float64"))
    for name, y in zip(single, found, strict=True):
        close = [
            np.isclose(y, np.asarray(each[name]), 2e-5, 1e-37, True) for each in (single, double)
        ]
        wrong = ~np.logical_or(*close).reshape(len(x), -1).all(1)
        assert not wrong.any(), (name, x[wrong], y[wrong])


@pytest.mark.parametrize("backwards", [False, True])
def test_a_nan_spoils_the_steps_after_it_and_no_other_example(backwards, ship, rng):
    given, options = keras.Input((None, 3)), {"return_sequences": True, "return_state": True}
    kinds = layers.LSTM, layers.GRU, layers.SimpleRNN
    outputs = [y for kind in kinds for y in kind(2, go_backwards=backwards, **options)(given)]
    model, x = keras.Model(given, outputs), normal(rng, 2, 5, 3)
    x[0, 1, 2] = np.nan
    for found, expected in zip(ship(model)(x), model(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_phase_of_a_real_bin_is_that_of_keras(ship):
    given = keras.Input((16,))
    real, imaginary = ops.rfft(given)
    model = keras.Model(given, ops.arctan2(imaginary, real)[:, ::8])
    x = normal(np.random.default_rng(0), 20, 16)
    assert_close(ship(model)(x), [model(x)])


def gate(x):
    return ops.clip(0.25 * (x + 2), 0, 1)


def test_a_cell_may_have_a_hard_sigmoid_of_any_slope(ship, rng):
    given, x = keras.Input((None, 3)), 4 * normal(rng, 2, 5, 3)
    outputs = [kind(4, recurrent_activation=gate)(given) for kind in (layers.LSTM, layers.GRU)]
    model = models.shaken(keras.Model(given, outputs))
    assert_close(ship(model)(x), model(x), 1e-4)
