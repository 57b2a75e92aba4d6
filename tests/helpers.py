"""The structures that every suite runs over, and small tools."""

import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp

ROOT = Path(__file__).parent.parent

# All take sizes that are multiples of 8.
STRUCTURES = [
    cp.Dense(),
    cp.BlockDiagonal(4),
    cp.BlockDiagonal(2, method="mask"),
    cp.InputOutput(input_block=4, input_factor=2),
    cp.InputOutput(output_block=8, output_factor=4),
    cp.InputOutput(input_block=8, input_factor=2, output_block=4, output_factor=2),
    cp.Pruned(0.9),
    cp.Pruned(0.75, block=(1, 16)),
    cp.Pruned(cp.Polynomial(0.8, end_step=10, initial=0.3), block=(3, 5)),
    cp.LowRank(0.25, hand_over=cp.HandOver(decrement=0.3)),
    cp.LowRank(3),
    cp.MixedBlock(4, num_bases=2),
    cp.Monarch(2),
    cp.Clustered(5, sparsity=0.5, width=2),
    cp.Clustered(8),
    cp.Clustered(16, scaled=True),
    cp.BlockSparse(0.6, block=(2, 2), pattern="small_world"),
    cp.BlockSparse(0.8),
    cp.BlockSparse(0.7, block=(1, 4)),
    cp.BlockSparse(0.5, block=(5, 16)),
]
ONE_OF_EACH = list({type(structure): structure for structure in STRUCTURES}.values())

every_structure = pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
each_kind = pytest.mark.parametrize("structure", ONE_OF_EACH, ids=repr)


def assert_close(given, expected, tolerance=1e-5):
    """Compares nests, to within `tolerance` of each expected array's largest entry."""
    pairs = zip(tf.nest.flatten(given), tf.nest.flatten(expected), strict=True)
    for index, pair in enumerate(pairs):
        a, b = (np.asarray(_dense(value), np.float64) for value in pair)
        assert a.shape == b.shape and np.isfinite(b).all()
        limit = tolerance * max(np.abs(b).max(initial=0), 1e-3)
        np.testing.assert_allclose(a, b, rtol=0, atol=limit, err_msg=f"entry {index}")


def _dense(value):
    return tf.convert_to_tensor(value) if isinstance(value, tf.IndexedSlices) else value


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def sparsity(matrix):
    return np.mean(np.asarray(matrix) == 0)


def op_types(function, *arguments):
    """The ops in the trace of `function`, those in loops and branches included."""
    graph = tf.function(function).get_concrete_function(*arguments).graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return [node.op for node in nodes]


def python(*arguments, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
        timeout=600,
    )


def assert_docstring_example_runs(name, value, imported):
    """`imported` holds the modules that an example may use without importing them."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    example = doctest.DocTestParser().get_doctest(docstring, dict(imported), name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed


def blocks(page, language):
    """The text of each code block in that language that has no title."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def examples(page):
    return "\n".join(blocks(page, "python"))


def readme_example(word):
    """The block with that word, among those marked `py` since they need another package."""
    (block,) = [block for block in blocks(ROOT / "README.md", "py") if word in block]
    return block
