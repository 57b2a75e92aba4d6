import os

import pytest

import compressproj as cp


@pytest.fixture(scope="session")
def rt():
    """CI must have the compiled runtime. On a machine with no compiler, these tests skip."""
    if os.environ.get("CI"):
        import compressproj_runtime

        return compressproj_runtime
    return pytest.importorskip("compressproj_runtime", exc_type=ImportError)


@pytest.fixture
def exported(rt, tmp_path):
    """Exports a model for the runtime, without the export's own check, and loads it."""

    def export(model, **options):
        cp.export(model, tmp_path / "model.cprt", "runtime", **{"check": False} | options)
        return rt.load(tmp_path / "model.cprt")

    return export
