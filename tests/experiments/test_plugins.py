import json

import pytest

from tests.helpers import python

PLUGIN = """
import dataclasses
import tensorflow as tf
import compressproj as cp

@dataclasses.dataclass(frozen=True, repr=False)
class Kronecker(cp.Structure):
    size: int

    def variables(self, shape):
        outer = (shape.inputs // self.size, shape.outputs // self.size)
        return {"a": cp.Variable(outer, power=0.5), "b": cp.Variable((self.size,) * 2, power=0.5)}

    def to_dense(self, theta, shape):
        a, b = (tf.convert_to_tensor(theta[name]) for name in "ab")
        return tf.reshape(a[:, None, :, None] * b[:, None], [shape.inputs, shape.outputs])

@dataclasses.dataclass(frozen=True, repr=False)
class Energy(cp.Score):
    def blocks(self, theta, grid):
        return grid.pool(theta["w"] ** 2)
"""
TRAIN = """
import keras, numpy as np, compressproj as cp
structures = [cp.parse("Kronecker(2)"), cp.parse("Pruned(OneShot(0.5, 3), (1, 4), score=Energy())")]
for structure in structures:
    cp.testing.check_structure(structure)
model = keras.Sequential([keras.Input((8,)), *(cp.ProjectionLayer(8, s) for s in structures)])
model.compile("adam", "mse")
options = {"epochs": 9, "verbose": 0, "callbacks": [cp.PruningCallback()]}
loss = model.fit(np.eye(8), np.ones((8, 8)), **options).history["loss"]
assert loss[-1] < loss[3]
cp.save(model, "model.keras")
np.save("expected.npy", model(np.eye(8)))
"""
LOAD = """
import numpy as np, compressproj as cp
from compressproj_experiments.cli import main
np.testing.assert_array_equal(cp.load("model.keras")(np.eye(8)), np.load("expected.npy"))
main(["report", "model.keras"])
main(["run", "--arm", "Kronecker(2)", "--steps", "2", "--hidden", "8", "--out", "run"])
"""


@pytest.mark.slow
def test_a_structure_and_a_score_from_another_package(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[compressproj]\nmine = mine\n")
    for code in (TRAIN, LOAD):
        result = python("-c", code, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert "Kronecker(2)" in result.stdout and "score=Energy())" in result.stdout
    arms = json.loads((tmp_path / "run/report.json").read_text("utf-8"))["arms"]
    assert arms[1]["layers"][1]["parameters"] == 2 * (4 * 16 + 4) + 32
