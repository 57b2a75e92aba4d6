import contextlib

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import cluster_factory, py_utils, recurrent, rnn_cell, rnn_layers

import compressproj as cp
import recurrent as rc
from compressproj import lingvo as cpl
from recurrent.layers import foreign
from tests.helpers import assert_close, normal, op_types

PADDINGS = tf.constant(
    np.float32([[0, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1]])[:, :, None]
)
SEGMENTS = tf.constant(
    np.float32([[1, 1, 1], [1, 1, 1], [2, 1, 1], [2, 1, 1], [3, 1, 1]])[:, :, None]
)


@contextlib.contextmanager
def cluster_as_evaler():
    """Zoneout then draws nothing."""
    with cluster_factory.ForTestingWorker(job="evaler", do_eval=True):
        yield


def cell(**options):
    bias = py_utils.WeightInit.Uniform(0.5)
    return rnn_cell.LSTMCellSimple.Params().Set(
        num_input_nodes=4, num_output_nodes=6, bias_init=bias, **options
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"forget_gate_bias": 1.0, "cell_value_cap": 0.2, "output_nonlinearity": False},
        {"num_hidden_nodes": 7, "couple_input_forget_gates": True, "forget_gate_bias": 1.0},
        {"enable_lstm_bias": False, "zo_prob": 0.3},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "reverse, packed_input", [(False, False), (True, False), (False, True), (True, True)]
)
def test_agrees_with_frnn_and_loads_its_checkpoint(options, reverse, packed_input, rng, tmp_path):
    shared = {
        "name": "lstm",
        "cell": cell(**options),
        "reverse": reverse,
        "packed_input": packed_input,
    }
    ours = cpl.LSTM.Params().Set(**shared).Instantiate()
    stock = rnn_layers.FRNN.Params().Set(**shared).Instantiate()
    tf.compat.v1.train.Saver(stock.vars.Flatten()).save(None, str(tmp_path / "dense"))
    assert set(cpl.warm_start(ours, tmp_path / "dense").values()) == {0}
    x = tf.constant(normal(rng, 5, 3, 4))
    state0 = stock.zero_state(stock.theta, 3).Transform(
        lambda s: tf.constant(normal(rng, *s.shape))
    )

    @cluster_as_evaler()
    def run(layer, variables):
        with tf.GradientTape() as tape:
            tape.watch([x, state0])
            y, final = layer.FProp(layer.theta, x, PADDINGS, state0, SEGMENTS)
            loss = sum(tf.reduce_sum(tf.sin(t)) for t in (y, final.m, final.c))
        return y, final, *tape.gradient(loss, [x, state0, dict(variables)])

    *given, dtheta = run(ours, ours.vars)
    kind = "coupled LSTM" if options.get("couple_input_forget_gates") else "LSTM"
    dtheta = foreign.export(kind, "lingvo", {k: v.numpy() for k, v in dtheta.items()})
    assert_close([*given, dtheta], list(run(stock, stock.vars.cell)))


def test_runs_on_the_native_loop(library):
    layer = cpl.LSTM.Params().Set(name="lstm", cell=cell(), structure=cp.Pruned(0.5)).Instantiate()
    assert "CompressprojLoop" in op_types(
        lambda x: layer.FPropDefaultTheta(x, PADDINGS), tf.ones([5, 3, 4])
    )


def test_another_cell_is_refused():
    p = cpl.LSTM.Params().Set(name="lstm", cell=rnn_cell.LayerNormalizedLSTMCellSimple.Params())
    with pytest.raises(ValueError, match="LayerNormalizedLSTMCellSimple"):
        p.Instantiate()


def elman(theta, state0, inputs):
    h = tf.sigmoid(tf.concat([inputs.x, state0.h], 1) @ theta.w)
    return py_utils.NestedMap(h=h), py_utils.NestedMap(h=h)


def elman_gradient(theta, state0, inputs, extras, dstate1):
    dz, both = dstate1.h * extras.h * (1 - extras.h), tf.concat([inputs.x, state0.h], 1)
    dx, dh = tf.split(tf.matmul(dz, theta.w, transpose_b=True), [4, 6], 1)
    dw = tf.matmul(both, dz, transpose_a=True)
    return py_utils.NestedMap(w=dw), py_utils.NestedMap(h=dh), py_utils.NestedMap(x=dx), None


@pytest.mark.parametrize("kind", ["stock cell", "autodiff", "cell_grad"])
def test_a_cell_function_for_recurrent_runs_under_scan(kind, rng):
    x, functions = (
        tf.constant(normal(rng, 5, 3, 4)),
        (elman, elman_gradient if kind == "cell_grad" else None),
    )
    theta, state0 = (
        py_utils.NestedMap(w=tf.constant(normal(rng, 10, 6))),
        py_utils.NestedMap(h=tf.ones([3, 6])),
    )
    inputs = py_utils.NestedMap(x=x)
    if kind == "stock cell":
        stock = cell(name="cell").Instantiate()
        theta, state0, functions = (
            stock.theta.Transform(tf.identity),
            stock.zero_state(stock.theta, 3),
            (stock.FProp, None),
        )
        inputs = py_utils.NestedMap(act=[x], padding=PADDINGS)

    @tf.function
    def run(driver, x, theta):
        given = inputs.Transform(lambda leaf: x if leaf.shape == x.shape else leaf)
        with tf.GradientTape() as tape:
            tape.watch([x, theta])
            results = driver(theta, state0, given, *functions)
        return results, tape.gradient(results[0], [x, theta])

    assert_close(run(rc.scan, x, theta), run(recurrent.Recurrent, x, theta))
