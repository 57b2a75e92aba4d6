"""Random models on raw readings go through compress, narrow and int8.

Each has a twin on the standardised readings, which computes the same. So the twin says how much
each step may lose.
"""

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from keras import layers

import compressproj as cp
from tests.compressproj.export.program.test_int8_choice import error

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore:export in int8", "ignore:narrow", "ignore:compress:"
)

FEATURES, UNITS, SAMPLE = 40, 64, 200
LAYERS = {
    "relu": lambda: layers.Dense(UNITS, "relu"),
    "tanh": lambda: layers.Dense(UNITS, "tanh"),
    "sigmoid": lambda: layers.Dense(UNITS, "sigmoid"),
    "convolution": lambda: layers.Conv1D(UNITS, 2, activation="gelu"),
    "GRU": lambda: layers.GRU(UNITS, return_sequences=True),
    "LSTM": lambda: layers.LSTM(UNITS, return_sequences=True),
}
STRUCTURES = [cp.Pruned(0.5), cp.Pruned(0.5, (2, 4)), cp.BlockSparse(0.5, (2, 4)), cp.LowRank(12)]


def twins(kinds, seed):
    """The model with its readings, and its twin with those standardised."""
    rng = np.random.default_rng(seed)
    deviation = 10 ** rng.uniform(-3, 3, FEATURES)
    mean = deviation * rng.choice([0, 3, -100, 1000], FEATURES)
    z = rng.normal(size=(SAMPLE + 100, 6, FEATURES))
    z[..., 0], z[..., 1] = 0, z[..., 2]  # One sensor is stuck, and one repeats another.
    keras.utils.set_random_seed(seed)
    model, twin = (
        keras.Sequential(
            [keras.Input((6, FEATURES)), *(LAYERS[kind]() for kind in kinds), layers.Dense(16)]
        )
        for _ in range(2)
    )
    model.set_weights(twin.get_weights())
    kernel, *others, bias = map(np.float64, model.layers[0].get_weights())
    kernel /= deviation[:, None]
    np.atleast_2d(bias)[0] -= (mean @ kernel).reshape(-1, bias.shape[-1]).sum(0)
    model.layers[0].set_weights([kernel, *others, bias])
    return (model, np.float32(mean + deviation * z)), (twin, np.float32(z))


def shrunk(model, x, structure):
    """The model after both steps, and the error after each, on examples outside the sample."""
    sample, others = x[:SAMPLE], x[SAMPLE:]
    narrow = cp.narrow(model, 0.25, sample=sample)
    small = cp.compress(narrow, structure, sample=sample)
    return small, np.array([error(each(others), model(others)) for each in (narrow, small)])


@pytest.mark.medium
@settings(
    max_examples=5,
    phases=[Phase.generate],  # Shrinking a failure would take minutes.
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    kinds=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=2),
    structure=st.sampled_from(STRUCTURES),
    seed=st.integers(0, 10_000),
)
def test_the_units_of_the_readings_cost_nothing(kinds, structure, seed, exported):
    (model, x), twin = twins(kinds, seed)
    (small, errors), (_, twins_errors) = shrunk(model, x, structure), shrunk(*twin, structure)
    assert (errors < 1.25 * twins_errors + 0.01).all() and errors[-1] < 1
    others, first_bytes = x[SAMPLE:], []
    for sample in (x[:SAMPLE], None):
        loaded = exported(small, quantize="int8", sample=sample)
        assert error(loaded(others), small(others)) < 0.1  # twice the default tolerance
        first_bytes += [next(each.bytes for each in loaded.operations if each.kind == "product")]
    assert first_bytes[0] < first_bytes[1]  # The sample lets the readings' own matrix be rounded.
