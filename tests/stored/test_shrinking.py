"""A release's search folder, profile and int8 model open in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import compressproj as cp
from compressproj.searching.machine_profile import Profile
from compressproj.searching.matrix_forms import Form
from tests.compressproj.searching import made_up
from tests.helpers import assert_close
from tests.stored import make_shrinking

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("shrinking-*")), ids=lambda f: f.name
)


def test_a_stored_int8_model_gives_the_same_outputs(folder):
    stored = np.load(folder / "values.npz")
    assert_close(cp.load(folder / "int8.keras")(stored["inputs"]), stored["int8"], 1e-4)


def test_a_stored_profile_gives_the_times_that_it_measured(folder):
    stored = json.loads((folder / "profile.json").read_bytes())
    one_row_of_the_largest = stored["products"]["dense"]["seconds"][0][-1][0]
    inputs = stored["weights"][-1] // 1024
    found = Profile(folder / "profile.json").product(Form(), inputs, 1024, 1)
    assert found == pytest.approx(one_row_of_the_largest)


@pytest.mark.usefixtures("rt")
def test_a_stored_search_resumes_with_its_best_model(folder, tmp_path, monkeypatch):
    made_up.tick(monkeypatch)
    stored, calls = np.load(folder / "values.npz"), []
    error = make_shrinking.error_against(stored["inputs"], stored["given"])

    def evaluate(model):
        calls.append(model)
        if len(calls) == 4:  # After the given model, the stored best, and a damaged model.
            raise KeyboardInterrupt
        return error(model)

    copy = shutil.copytree(folder, tmp_path / "search")
    given = cp.load(folder / "given.keras")
    result = cp.shrink(given, stored["inputs"], evaluate, folder=copy, **make_shrinking.OPTIONS)
    assert_close(result.model(stored["inputs"]), stored["best"], 1e-4)
    assert np.abs(stored["best"] - stored["given"]).max() > 1e-3
