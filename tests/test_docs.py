"""The examples of a page run in order, as one program. Lingvo's page runs with Lingvo's tests."""

import importlib.util
import re

import pytest

import compressproj as cp
import recurrent as rc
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


@pytest.mark.parametrize("alias, package", [("cp", cp), ("rc", rc)])
def test_the_reference_lists_exactly_the_public_names(alias, package):
    listed = re.findall(rf"`{alias}\.(\w+)", (ROOT / "docs/reference.md").read_text("utf-8"))
    assert set(listed) == set(package.__all__)
