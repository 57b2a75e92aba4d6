"""The docstrings from which the site's reference is generated."""

import inspect
import re

import compressproj_runtime as rt
import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from recurrent.layers.base import RecurrentLayer
from recurrent.layers.gated import GatedLayer
from tests import public
from tests.helpers import ROOT, assert_docstring_example_runs

EVERYTHING = public.NAMES | public.RETURNED | public.MEMBERS
IMPORTED = {"cp": cp, "rc": rc, "rt": rt, "keras": keras, "np": np, "tf": tf}


def docstring(name):
    return inspect.cleandoc(EVERYTHING[name].__doc__ or "")


def test_no_public_name_or_argument_has_changed():
    """None may go. To add one, run `python -m tests.public > tests/stored/signatures.txt`."""
    assert public.signatures() == (ROOT / "tests/stored/signatures.txt").read_text("utf-8")


def test_the_reference_shows_every_name():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").glob("*.md"))
    shown = set(re.findall(r"^::: .*\.(\w+)$", pages, re.M))
    assert not {name.rpartition(".")[2] for name in public.NAMES | public.RETURNED} - shown


@pytest.mark.parametrize("name", public.NAMES | public.MEMBERS)
def test_each_argument_is_described(name):
    value = EVERYTHING[name]
    wanted = {parameter.name for parameter in public.parameters(value)}
    shared = (RecurrentLayer.__init__, GatedLayer.__init__)
    if value is not RecurrentLayer and inspect.isclass(value) and value.__init__ in shared:
        wanted = {"units", "structure", "options"}  # The reference lists the options once.
    described = set(re.findall(r"^ +\**(\w+): ", docstring(name), re.M))
    assert docstring(name) and not wanted - described


@pytest.mark.medium
@pytest.mark.parametrize("name", public.NAMES | public.RETURNED)
def test_each_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_docstring_example_runs(name, EVERYTHING[name], IMPORTED)
