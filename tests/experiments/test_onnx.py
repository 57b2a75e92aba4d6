"""The commands `export`, `report` and `shrink` on an ONNX file."""

import json
import shlex

import numpy as np
import pytest

import compressproj as cp
from experiments import cli
from tests.compressproj.importers.onnx_files import stepped, written
from tests.compressproj.importers.test_onnx import LSTM_CELL, LSTM_WEIGHTS
from tests.helpers import assert_close, normal

FLAGS = ["--constant", "rate=16000", "--state", "s=n"]


@pytest.fixture
def example(rt, rng, tmp_path, monkeypatch):
    """Inputs for model.onnx, and its outputs."""
    monkeypatch.chdir(tmp_path)
    path, x = written(tmp_path, LSTM_CELL, **LSTM_WEIGHTS), normal(rng, 8, 9, 4)
    np.savez("data.npz", x=x)
    return x, stepped(path, x, rate=np.array(16000))


def test_export_shows_the_flags_that_it_needs_and_replaces_nothing(example, rt):
    x, expected = example
    with pytest.raises(SystemExit, match="Use --constant rate=16000 --state s=n.$") as refusal:
        cli.main(["export", "model.onnx"])
    flags = shlex.split(str(refusal.value).partition("Use ")[2].removesuffix("."))
    cli.main(["export", "model.onnx", *flags, "--shape", "x=_,4"])
    assert_close(rt.load("model.cprt")(x), expected)
    for arguments, message in [
        ([], "model.cprt exists"),
        (["model.onnx", "--overwrite"], "would replace model.onnx"),
        (["--out", "model.bin"], "which ends in .cprt"),
        (["--shape", "x=big"], "give INPUT=SIZES, got 'x=big'"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli.main(["export", "model.onnx", *arguments, *flags])


@pytest.mark.medium
def test_export_goes_to_keras_and_on_to_int8(example, rt):
    x, expected = example
    cli.main(["export", "model.onnx", "model.keras", *FLAGS])
    assert_close(cp.load("model.keras")(x), expected)
    cli.main(["export", "model.keras", "--quantize", "int8", "--sample", "data.npz"])
    assert_close(rt.load("model.cprt")(x), expected, 0.05)
    with pytest.raises(SystemExit, match="--constant is for an .onnx file"):
        cli.main(["export", "model.keras", *FLAGS])


def peers(folder):
    files = json.loads((folder / "report.json").read_bytes())["shipped"]["files"]
    return [file["name"] for file in files if file["role"] == "stock"]


@pytest.mark.medium
def test_report(example, tmp_path):
    cli.main(["report", "model.onnx", *FLAGS, "--out", "out"])
    assert peers(tmp_path / "out")[0] == "model.onnx in ONNX Runtime, float32"


@pytest.mark.slow
def test_shrink_scores_against_the_outputs_of_the_file(example, rt, tmp_path):
    x, expected = example
    arguments = ["--data", "data.npz", "--valid", "data.npz", "--max-loss", "1e-4", "--out", "out"]
    cli.main(["shrink", "model.onnx", *FLAGS, *arguments, "--minutes", "0.1"])
    assert np.mean((rt.load("out/model.cprt")(x) - expected) ** 2) <= 1.01e-4
    assert peers(tmp_path / "out")[0] == "model.onnx in ONNX Runtime, float32"
