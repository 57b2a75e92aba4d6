import numpy as np
import pytest

import compressproj as cp
from experiments.study import folder
from tests.experiments import runs

HEAD = """
data = {text = "text.txt", window = 6}
model = {hidden = 16}
training = {steps = 40, batch = 8}
[[arm]]
name = "dense"
"""
STUDENTS = """
[[arm]]
name = "taught"
model.hidden = 8
teacher = "dense"
distill = 100
[[arm]]
name = "alone"
model.hidden = 8
[[arm]]
name = "untrained"
branch = "dense"
steps = 0
structure = "Pruned(0.5)"
"""


@pytest.mark.slow
def test_a_student_nears_its_teacher_and_no_steps_give_the_quality_before(tmp_path, monkeypatch):
    runs.hurry(monkeypatch)
    runs.run(runs.write(tmp_path, HEAD + STUDENTS), "--out", out := tmp_path / "out")
    ids = runs.plan(tmp_path, HEAD).task.splits["valid"][None, :60]

    def shares(arm):
        logits = cp.load(folder.trial(out, arm, 0) / folder.MODEL)(ids).numpy()
        return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)

    apart = {arm: np.abs(shares(arm) - shares("dense")).mean() for arm in ("taught", "alone")}
    assert apart["taught"] < apart["alone"]
    metrics = {arm["name"]: arm["metric"] for arm in runs.report(out)["arms"]}
    assert metrics["dense"]["before"] > 1.5 * metrics["dense"]["valid"]
    assert metrics["untrained"]["before"] == pytest.approx(metrics["untrained"]["valid"])
    assert metrics["dense"]["valid"] < metrics["untrained"]["valid"] < metrics["dense"]["before"]


@pytest.mark.parametrize(
    "keys, message",
    [
        ('teacher = "dens"', "did you mean 'dense'"),
        ('teacher = "student"', "do not end"),
        ("distill = 2", "name an arm as its teacher"),
    ],
)
def test_an_unfit_teacher_is_refused(keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        runs.plan(tmp_path, f'{HEAD}[[arm]]\nname = "student"\n{keys}').trials(tmp_path)
