"""AutoGraph converts what a user's `tf.function` calls, and warns of the syntax it cannot read."""

import importlib
import inspect

import pytest
import tensorflow as tf

import recurrent as rc
from tests.helpers import ROOT

# What may run while a user's function is traced.
TRACED = [
    *(f"compressproj/{folder}/*" for folder in ("backend", "pruning", "structures", "layers")),
    *(f"compressproj/core/{name}" for name in ("parsable", "shapes", "theta", "checks")),
    *(f"compressproj/kernels/{name}" for name in ("loops", "losses", "operands", "products")),
    *(f"compressproj/training/{name}" for name in ("optimizers", "updates")),
    "compressproj/compat/tracking",
    *(f"recurrent/{folder}/*" for folder in ("cells", "drivers", "layers")),
]


def functions(module):
    """Those with a body. AutoGraph leaves generators alone."""
    for value in vars(module).values():
        for member in vars(value).values() if inspect.isclass(value) else [value]:
            member = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if (
                inspect.isfunction(member)
                and member.__code__.co_filename == module.__file__
                and not inspect.isgeneratorfunction(member)
                and not inspect.getsource(member).rstrip().endswith('"""')
            ):
                yield member


@pytest.mark.slow
@pytest.mark.parametrize("pattern", TRACED)
def test_every_function_can_be_converted(pattern):
    files = list(ROOT.glob(f"{pattern}.py"))
    assert files
    for file in files:
        module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
        for function in functions(module):
            tf.autograph.to_graph(function, recursive=False)


def test_unroll_in_a_plain_function_warns_of_nothing(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # A warning becomes an error.
    cell = rc.LSTMCell(4, 8)
    theta = cell.init()
    outputs, _ = tf.function(lambda x: rc.unroll(cell, theta, x))(tf.ones([2, 1, 4]))
    assert outputs.shape == (2, 1, 8)
