import importlib
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import hypothesis  # noqa: E402
import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

import compressproj as cp  # noqa: E402
from compressproj import kernels  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def library():
    """CI must have the kernels. On a machine with no compiler, the tests that need them skip."""
    loaded = kernels.load()
    if loaded.problem:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(loaded.problem)
    return loaded


@pytest.fixture(params=["reference", "einsum", "native"])
def path(request):
    if request.param == "native":
        request.getfixturevalue("library")
    return request.param


@pytest.fixture(params=["portable", "avx2", "avx512"])
def isa(request, library, monkeypatch):
    if request.param not in library.instruction_sets:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("COMPRESSPROJ_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def rt():
    """CI must have the compiled runtime. On a machine with no compiler, these tests skip."""
    if os.environ.get("CI"):
        return importlib.import_module("compressproj_runtime")
    return pytest.importorskip("compressproj_runtime", exc_type=ImportError)


@pytest.fixture
def exported(rt, tmp_path):
    """Exports a model for the runtime, without the export's own check, and loads it."""

    def export(model, **options):
        cp.export(model, tmp_path / "model.cprt", "runtime", **{"check": False} | options)
        return rt.load(tmp_path / "model.cprt")

    return export
