"""Each export is imported when it is first used, and a rule depends only on its own classes."""

import pytest

from compressproj.export.lowering import rules
from tests.helpers import python

WITH_A_RENAMED_CLASS = """
import sys

import keras
from keras.src.ops import nn

gelu = nn.Gelu
del nn.Gelu

import compressproj as cp
import recurrent as rc

print(*sys.modules)
cp.export(keras.Sequential([keras.Input((None, 2)), rc.GRU(2)]), "others.cprt")

nn.Gelu = gelu  # The rules have been loaded, and Keras itself needs the class.
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "gelu", name="needs_it")])
try:
    cp.export(model, "refused.cprt")
except ValueError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def fresh_process(tmp_path_factory):
    """The modules after the two imports, the error for a model with GELU, and the files written."""
    folder = tmp_path_factory.mktemp("exports")
    result = python("-c", WITH_A_RENAMED_CLASS, cwd=folder)
    assert result.returncode == 0, result.stderr
    modules, error = result.stdout.splitlines()
    return modules.split(), error, [file.name for file in folder.iterdir()]


@pytest.mark.medium
def test_importing_the_packages_loads_no_rule_and_no_format(fresh_process):
    modules, _, _ = fresh_process
    parts = ("lowering", "onnx.format", "onnx.writer", "runtime.format", "traced.format")
    lazy = {f"compressproj.export.{part}" for part in parts} | {"recurrent.layers.lowering"}
    assert "compressproj.export.export" in modules
    assert not lazy.intersection(modules)


@pytest.mark.medium
def test_a_renamed_class_of_keras_breaks_only_the_models_that_use_it(fresh_process):
    _, error, files = fresh_process
    assert error.startswith("Cannot export needs_it as runtime: this format has no Gelu.")
    assert files == ["others.cprt"]


def test_keras_has_every_class_that_a_rule_names():
    assert rules.MISSING == []
