"""`install` knows which Lingvo it was written for."""

import warnings

import pytest
from lingvo.core import base_layer

from compressproj.compat import patching
from compressproj.lingvo import stock


def test_the_installed_lingvo_is_the_tested_one():
    with warnings.catch_warnings(action="error"):
        stock._check_version()


def test_another_lingvo_gets_a_warning_and_an_error_for_a_missing_method(monkeypatch):
    monkeypatch.setattr(patching, "version", lambda package: "0.15.0")
    monkeypatch.delattr(base_layer.BaseLayer, "_VerifyVarsAndTheta")  # It is patched first.
    with (
        pytest.warns(UserWarning, match="found Lingvo 0.15.0, .* install lingvo==0.14.2"),
        pytest.raises(RuntimeError, match="_VerifyVarsAndTheta, which lingvo 0.15.0 does not have"),
    ):
        stock._patch.__wrapped__()
