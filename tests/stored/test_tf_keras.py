"""A stored result of `from_tfmot` opens without the converter."""

from pathlib import Path

import numpy as np
import pytest

import compressproj as cp
from tests.helpers import assert_close, python

STORED = Path(__file__).parent / "tf_keras-1"

IN_A_FRESH_PROCESS = """
import sys
import keras
import numpy as np
import compressproj as cp

folder = sys.argv[1]
stored = np.load(f"{folder}/model.npz")
for load in (keras.models.load_model, cp.load):
    outputs = load(f"{folder}/model.keras")(stored["inputs"])
    np.testing.assert_allclose(outputs, stored["outputs"], atol=1e-5)
package = "compressproj.importers.tf_keras."
loaded = {name.removeprefix(package).split(".")[0] for name in sys.modules if package in name}
assert loaded == {"layers", "tfmot"}, loaded
"""


@pytest.mark.slow
def test_a_stored_conversion_opens_in_a_fresh_process():
    result = python("-c", IN_A_FRESH_PROCESS, STORED)
    assert result.returncode == 0, result.stderr


def test_a_stored_conversion_is_saved_again_with_its_shared_layer(tmp_path):
    model, stored = cp.load(STORED / "model.keras"), np.load(STORED / "model.npz")
    cp.save(model, tmp_path / "again.keras")
    again = cp.load(tmp_path / "again.keras")
    assert_close(again(stored["inputs"]), stored["outputs"], 1e-4)
    assert again.layers[-2] is again.layers[-1].layers[-1]
