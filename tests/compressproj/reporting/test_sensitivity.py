import itertools

import keras
import numpy as np
import pytest

import compressproj as cp
from compressproj.reporting import timing
from tests.helpers import normal

pytestmark = pytest.mark.filterwarnings("ignore:compress:")
STRUCTURES = [cp.Pruned(0.5), cp.Pruned(0.9), cp.BlockDiagonal(4)]


@pytest.fixture
def study(rng, monkeypatch, library):
    monkeypatch.setattr(timing, "take_turn", lambda f, turn: [0.001 if f.is_native() else 0.004])
    names = {"a": 32, "b": 64, "c": 6}
    model = keras.Sequential(
        [keras.Input((32,)), *(keras.layers.Dense(n, name=k) for k, n in names.items())]
    )
    x = normal(rng, 16, 32)

    def evaluate(other):
        return np.mean((other(x) - model(x)) ** 2)

    return model, evaluate, cp.sensitivity(model, STRUCTURES, evaluate, sample=x)


def size(model):
    return cp.report(model).to_dict()["arms"][0]["stored_bytes"]


def test_each_row_is_one_layer_compressed_alone(study):
    model, evaluate, table = study
    assert len(table.rows) == 8 and "BlockDiagonal(4) leaves c as it is" in str(table)
    for row in table.rows:
        small = cp.compress(model, {row["layer"]: row["structure"]})
        expected = [evaluate(small), size(model) - size(small), 3]
        assert [row["lost"], row["saved_bytes"], row["saved_ms"]] == pytest.approx(
            expected, rel=1e-4
        )


def test_a_plan_meets_its_budget_and_loses_least(study):
    model, _, table = study
    budget, options = (
        size(model) / 2,
        [[None, *(r for r in table.rows if r["layer"] == n)] for n in "abc"],
    )
    choices = [list(filter(None, rows)) for rows in itertools.product(*options)]
    fitting = [rows for rows in choices if sum(r["saved_bytes"] for r in rows) >= budget]
    best = min(fitting, key=lambda rows: sum(r["lost"] for r in rows))
    assert table.plan(max_bytes=budget) == {r["layer"]: r["structure"] for r in best}
    assert size(cp.compress(model, table.plan(max_bytes=budget))) <= budget
    assert len(table.plan(max_ms=2)) == 1 and table.plan(max_bytes=1e9) == {}
    with pytest.raises(ValueError, match="reach at best"):
        table.plan(max_bytes=10)
