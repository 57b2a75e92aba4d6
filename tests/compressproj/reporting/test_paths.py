"""Paths that TensorFlow would read as globs, or that are not UTF-8."""

import os
import shutil
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.reporting import sources, timing

NAMES = ["a [1]", "a*", "[", "a?\\", os.fsdecode(b"caf\xe9")]
odd_names = pytest.mark.parametrize("name", NAMES, ids=ascii)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "take_turn", lambda function, turn: [0.001])


def save_checkpoint(folder, size):
    tf.train.Checkpoint(w=tf.Variable(np.eye(size, dtype="f"))).save(str(folder / "c"))


def arm_of(path):
    report = sources.report_on(path)
    str(report).encode()  # It can be printed.
    return report.to_dict()["arms"][0]


@odd_names
def test_checkpoints(name, tmp_path, monkeypatch):
    save_checkpoint(tmp_path / "a 1", 2)  # Two of the names would match it as globs.
    save_checkpoint(tmp_path / "saved", 4)
    folder = (tmp_path / "saved").rename(tmp_path / name)
    for file in list(folder.glob("c-1.*")):
        shutil.copy(file, tmp_path / file.name.replace("c-1", f"x{name}"))
    for path in folder, folder / "c-1", folder / "c-1.index", tmp_path / f"x{name}.index":
        assert arm_of(path)["zeros"] == 12
    monkeypatch.chdir(folder)
    assert arm_of(folder.relative_to(folder))["zeros"] == 12


def test_a_checkpoint_that_records_where_its_folder_once_was(tmp_path):
    save_checkpoint(tmp_path, 4)
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{tmp_path}/gone/c-1"')
    assert arm_of(tmp_path)["zeros"] == 12


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    cp.export(model, folder / "export")
    cp.export(model, folder / "model.tflite", format="tflite")
    cp.save(model, folder / "model.keras")
    return folder


@pytest.mark.medium
@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(n, marks=pytest.mark.slow) for n in NAMES[1:])], ids=ascii
)
def test_exports_models_and_reports(written, name, tmp_path):
    folder = shutil.copytree(written, tmp_path / name)
    for kind in "export", "model.tflite", "model.keras":
        path = (folder / kind).rename(folder / f"{name}{kind}")
        expected = arm_of(written / kind)
        assert arm_of(path) == expected and expected["inference_ms"] == 1
    sources.report_on(folder / f"{name}export").write(folder / name)
    assert arm_of(folder / name)["path"] == "saved_model"


def test_the_cause_is_named_where_no_plain_name_can_be_had(tmp_path, monkeypatch):
    save_checkpoint(tmp_path / "saved", 4)
    folder = (tmp_path / "saved").rename(tmp_path / "a [1]")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with pytest.raises(ValueError, match=r"a \[1\].*brackets.*rename it"):
        sources.report_on(folder)
