"""What a release has written opens in every later one."""

from pathlib import Path

import numpy as np
import pytest

import compressproj as cp
from compressproj.reporting import sources
from tests.helpers import assert_close

every_version = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("format-*")), ids=lambda f: f.name
)


@every_version
def test_a_stored_model_gives_the_same_outputs(folder):
    stored = np.load(folder / "model.npz")
    assert_close(cp.load(folder / "model.keras")(stored["inputs"]), stored["outputs"], 1e-4)


@every_version
def test_a_stored_report_is_written_again(folder, tmp_path):
    sources.report_on(folder).write(tmp_path)
    assert "| Pruned(0.5) | 40 | 50.0% |" in (tmp_path / "report.md").read_text("utf-8")
