"""The script that times a run's models a token a call."""

import numpy as np

import compressproj as cp
from experiments.examples import treebank_speed
from tests.experiments import runs


def test_it_reports_on_one_row_of_each_trained_arm_against_a_dense_model(tmp_path, monkeypatch):
    out, _ = runs.stored_run(tmp_path)
    monkeypatch.setattr(cp, "report", lambda models, **options: (models, options))
    models, options = treebank_speed.report(out)

    assert list(models) == ["dense", "pruned"]
    assert len(options["sample"]) == 1
    for found, stored in zip(options["baseline"].weights, runs.weights(out, "dense"), strict=True):
        np.testing.assert_array_equal(found, stored)
