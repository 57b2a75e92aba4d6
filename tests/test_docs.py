"""The examples of a page run in order, as one program. Lingvo's page runs with Lingvo's tests."""

import importlib.util
import re

import pytest

from experiments.study import models
from tests.experiments import runs
from tests.helpers import ROOT, examples, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.stem != "lingvo"], ids=lambda page: page.stem
)
@pytest.mark.slow
def test_examples_run(page, tmp_path):
    if page.stem == "tfmot" and not importlib.util.find_spec("tensorflow_model_optimization"):
        pytest.skip("it needs the extra 'tfmot'")
    (tmp_path / "example.py").write_text(examples(page), "utf-8")
    result = python("example.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]


def test_links_lead_somewhere():
    links = [
        (p, link) for p in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", p.read_text("utf-8"))
    ]
    assert len(links) > 10 and all((page.parent / link).exists() for page, link in links)


def test_the_config_of_the_manual_gives_its_arms(tmp_path):
    (config,) = re.findall(
        r"^```toml\n(.*?)^```", (ROOT / "docs/experiments.md").read_text("utf-8"), re.S | re.M
    )
    plan = runs.plan(tmp_path, config.replace("book.txt", "text.txt"))
    models.check(plan.task, plan.arms)
    assert len(plan.trials(tmp_path)) == 3 * (1 + 4 + 1)
