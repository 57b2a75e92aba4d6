"""The instruction set and the number of threads belong to the process, and not to a graph."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj import kernels
from compressproj.kernels import loops
from tests.helpers import normal


def traced_training_step():
    cell = rc.LSTMCell(4, 6, cp.Pruned(0.5))
    theta = cell.init()

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(sources := [x, theta["recurrent_kernel/w"]])
            y, _ = rc.unroll(cell, theta, x, path="native")
            losses = kernels.cross_entropy(tf.ones([3, 2], tf.int32), y)
        return tape.gradient(losses, sources)

    graph = tf.function(step, autograph=False).get_concrete_function(tf.ones([3, 2, 4])).graph
    return [node for node in graph.as_graph_def().node if node.op.startswith("Compressproj")]


def test_a_graph_holds_neither_setting(library, monkeypatch):
    nodes = traced_training_step()
    assert len({node.op for node in nodes}) == 6
    assert not {"isa", "threads", "options"} & {name for node in nodes for name in node.attr}
    monkeypatch.setenv("COMPRESSPROJ_ISA", "portable")
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "5")
    assert [dict(node.attr) for node in traced_training_step()] == [dict(n.attr) for n in nodes]


@pytest.fixture
def product(library, rng):
    """One row's product, whose bits depend on both settings: eager, and traced once."""
    x, operand = (
        tf.constant(normal(rng, 1, 1000)),
        kernels.dense(tf.constant(normal(rng, 1000, 200))),
    )
    traced = tf.function(lambda x: kernels.product(x, operand)).get_concrete_function(x)
    return lambda: kernels.product(x, operand), lambda: traced(x)


@pytest.mark.parametrize("name", ["COMPRESSPROJ_ISA", "TF_NUM_INTRAOP_THREADS"])
def test_a_traced_graph_follows_the_settings_of_the_process(library, product, monkeypatch, name):
    values = ["portable", "avx2"] if name == "COMPRESSPROJ_ISA" else ["1", "4"]
    if "avx2" in values and "avx2" not in library.instruction_sets:
        pytest.skip("this processor has one instruction set")
    (eager, traced), results = product, []
    for value in values:
        monkeypatch.setenv(name, value)
        kernels.load()
        results.append(traced())
        assert np.array_equal(results[-1], eager())
    assert not np.array_equal(*results)


def test_a_traced_graph_refuses_an_unknown_instruction_set(product):
    eager, traced = product
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPRESSPROJ_ISA", "avx3")
        kernels.load()
        with pytest.raises(tf.errors.InvalidArgumentError, match="COMPRESSPROJ_ISA"):
            traced()
    kernels.load()
    assert np.array_equal(traced(), eager())


def test_a_setting_of_our_own_chooses_the_threads(library, monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "5")
    monkeypatch.setenv("COMPRESSPROJ_THREADS", "3")
    assert library.threads == 3
    for wrong in "0", "two", "2.5", "257", "²":
        monkeypatch.setenv("COMPRESSPROJ_THREADS", wrong)
        with pytest.raises(ValueError, match=f"from 1 to 256, got '{wrong}'"):
            kernels.load()


def test_python_and_the_loop_op_agree_on_the_names(library):
    (node,) = (node for node in traced_training_step() if node.op == "CompressprojLoop")
    parameters = list(inspect.signature(library.ops.compressproj_loop).parameters)
    second = list(inspect.signature(library.ops.compressproj_loop_v2).parameters)
    inputs, attributes = loops._Inputs, loops._Attributes
    assert second[: len(inputs._fields)] == list(inputs._fields)
    assert set(second) == {*inputs._fields, *attributes._fields, "name"}
    # The first version lacks the fields that have a default.
    assert [*parameters[: len(node.input)], *inputs._field_defaults] == list(inputs._fields)
    assert set(node.attr) == set(attributes._fields) - set(attributes._field_defaults)
    assert (node.attr["cell"].s, node.attr["activation"].s) == (b"lstm", b"tanh")
