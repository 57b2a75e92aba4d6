"""The examples of a page run in order, as one program. Lingvo's pages run with its tests."""

import importlib.util
import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from experiments.study import models
from tests import tutorials
from tests.experiments import runs
from tests.helpers import ROOT, blocks, examples, normal, readme_example

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if examples(p) and not p.stem.startswith("lingvo")],
    ids=lambda page: page.stem,
)
@pytest.mark.medium
def test_examples_run(page, tmp_path, monkeypatch):
    if page.stem == "tfmot" and not importlib.util.find_spec("tensorflow_model_optimization"):
        pytest.skip("it needs the extra 'tfmot'")
    (tmp_path / "example.py").write_text(examples(page), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.slow
def test_the_tutorial_on_shrinking_gets_the_same_from_c(tmp_path, rt):
    if not shutil.which("cmake", path=tutorials.PATH):
        pytest.skip("it needs CMake")
    *_, from_python, from_c = tutorials.follow("shrink.md", tmp_path)
    before, after = map(float, re.findall(r"\d\.\d+", from_python))
    assert after < before / 5
    assert float(from_c.split()[-1]) == pytest.approx(after, abs=0.0011)


@pytest.mark.slow
def test_the_tutorial_on_schedules_finds_what_it_says(tmp_path, library, rt):
    tutorials.follow("schedules.md", tmp_path)
    arms = json.loads((tmp_path / "runs/study/report.json").read_bytes())["arms"]
    perplexity = {arm["name"]: arm["metric"]["valid"] for arm in arms}
    assert perplexity["dense"] < perplexity["gradual"] < perplexity["one shot"]


@pytest.mark.slow
def test_the_readme_ships_a_published_file(tmp_path, monkeypatch, rt, rng):
    if not (package := importlib.util.find_spec("silero_vad")):
        pytest.skip("it needs the package silero-vad, without its dependencies")
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(package.origin).parent / "data/silero_vad.onnx", tmp_path)
    names = {}
    exec(readme_example("from_onnx"), names)

    names["stream"].reset()
    session = onnxruntime.InferenceSession("silero_vad.onnx")
    state = np.zeros((2, 1, 128), "float32")
    for frame in normal(rng, 20, 1, 576) / 10:
        expected, state = session.run(None, {"input": frame, "state": state, "sr": np.array(16000)})
        np.testing.assert_allclose(names["stream"](frame[None])[0], expected, atol=1e-5)


def test_the_packages_have_one_version():
    files = [
        "setup.cfg",
        "runtime/pyproject.toml",
        "runtime/CMakeLists.txt",
        "runtime/js/package.json",
    ]
    pattern = r"(?i)version\W+(\d+\.\d+\.\d+)"
    assert len({re.search(pattern, (ROOT / file).read_text("utf-8"))[1] for file in files}) == 1


def test_links_lead_somewhere():
    links = [
        (p, link) for p in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", p.read_text("utf-8"))
    ]
    assert len(links) > 10 and all((page.parent / link).exists() for page, link in links)


def test_the_site_can_read_every_marker_for_an_included_file():
    markers = [m for page in PAGES for m in re.findall(r"^--8.*", page.read_text("utf-8"), re.M)]
    files = [marker.removeprefix('--8<-- "').removesuffix('"') for marker in markers]
    assert files and all((ROOT / file).is_file() for file in files), markers


def test_the_config_of_the_manual_gives_its_arms(tmp_path):
    (config,) = blocks(ROOT / "docs/experiments.md", "toml")
    plan = runs.plan(tmp_path, config.replace("book.txt", "text.txt"))
    models.check(plan.task, plan.arms)
    assert len(plan.trials(tmp_path)) == 3 * (1 + 4 + 1 + 1)


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    named = set(re.findall(r"`([\w/]+\.(?:py|h))`", page))
    folders = ["compressproj", "recurrent", "experiments", "runtime/src", "tests"]
    files = [ROOT / "setup.py", *(f for folder in folders for f in (ROOT / folder).rglob("*.*"))]
    assert len(named) > 40 and not {n for n in named if not any(f.match(n) for f in files)}
