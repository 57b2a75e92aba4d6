"""A clock and a machine that are the same everywhere, and a model with units to spare."""

import types

import keras
import numpy as np

from compressproj.core import deadline
from compressproj.searching import clock, fine_tuning
from tests.helpers import normal

WEIGHTS = [2 * size**2 for size in (4, 32, 1024)]


def profile(blocks=1.0):
    """A nanosecond for each weight kept and each row. Sparse kernels are slower by a factor."""

    def table(densities, factor):
        seconds = [
            [[1e-9 * factor * d * w * r for r in (1, 32)] for w in WEIGHTS] for d in densities
        ]
        return {"densities": densities, "seconds": seconds}

    return {
        "format": 1,
        "machine": "made up",
        "weights": WEIGHTS,
        "rows": [1, 32],
        "products": {
            "dense": table([1.0], 1),
            "blocks": table([0.03, 0.75], blocks),
            "runs": table([0.125, 0.5], 3),
            "single": table([0.03, 0.25], 5),
        },
        "unit_seconds": {"4": 4e-9, "3": 3e-9, "1": 1e-9},
        "function_seconds": 32 * 512e-9,
    }


def tick(monkeypatch, seconds=0.1):
    """Each look at the clock takes that long, but for a deadline's. Add to `now` for more."""

    def monotonic():
        fake.now += seconds
        return fake.now

    fake = types.SimpleNamespace(now=0.0, monotonic=monotonic)
    monkeypatch.setattr(deadline, "time", types.SimpleNamespace(monotonic=lambda: fake.now))
    monkeypatch.setattr(clock, "time", fake)
    monkeypatch.setattr(fine_tuning, "time", fake)
    return fake


def task(rng, recurrent=False):
    """The model, inputs of few degrees of freedom, and its error on other such inputs."""
    hidden = (
        keras.layers.GRU(48, return_sequences=True, name="hidden")
        if recurrent
        else keras.layers.Dense(64, "tanh", name="hidden")
    )
    model = keras.Sequential([keras.Input((5, 32)), hidden, keras.layers.Dense(4, name="head")])
    x = normal(rng, 300, 5, 4) @ normal(rng, 4, 32) / 2
    wanted = model(x[200:]).numpy()

    def evaluate(other):
        return np.linalg.norm(other(x[200:]) - wanted) / np.linalg.norm(wanted)

    return model, x[:200], evaluate
