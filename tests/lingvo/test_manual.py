import compressproj_runtime as rt
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from lingvo.core import layers, rnn_cell, rnn_layers

import compressproj as cp
from compressproj import lingvo as cpl
from tests import tutorials
from tests.helpers import ROOT, assert_docstring_example_runs, examples, readme_example
from tests.lingvo.twins import PYTHON

IMPORTED = {"cp": cp, "cpl": cpl, "np": np, "tf": tf}
IMPORTED |= {"layers": layers, "rnn_cell": rnn_cell, "rnn_layers": rnn_layers}


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples(ROOT / "docs/lingvo.md"), names)
    assert names["outputs"].shape == (20, 4, 128)


def test_the_example_of_the_readme_runs():
    names = {"cp": cp}
    exec(readme_example("lingvo"), names)
    assert names["layer"].vars.c_matrix_tfvar.shape == (4, 16, 64)


@pytest.mark.slow
def test_the_examples_of_to_keras_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples(ROOT / "docs/lingvo-to-keras.md"), names)
    assert names["outputs"].shape == (1, 3, 16)


def test_the_tutorial_trains_prunes_and_writes(tmp_path):
    loss, report, text, conformer = tutorials.follow("lingvo.md", tmp_path, PYTHON)
    assert float(loss.partition(":")[2]) < 3 and report.count("80.0%") == 2
    # Training has no seed, and the likeliest letters may loop on punctuation. So score some prose.
    assert text.startswith("The value of ") and len(text) > 40
    ids = np.int32([*b"The value of the expression is the result of calling the function."])
    logits = rt.load(tmp_path / "lm.cprt")(ids[None, :-1])[0]
    losses = scipy.special.logsumexp(logits, 1) - logits[np.arange(len(logits)), ids[1:]]
    assert losses.mean() < 2.5, losses.mean()  # Guessing among the 128 bytes loses 4.85.
    assert float(conformer.split()[2]) < 1e-4 and conformer.count("BlockSparse") == 10


@pytest.mark.parametrize("name", [*cpl.__all__, "LSTM", "to_keras"])
def test_each_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_docstring_example_runs(name, getattr(cpl, name), IMPORTED)
