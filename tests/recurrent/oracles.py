"""Each cell's equations, for NumPy and, where gradients are wanted, for TensorFlow's autodiff."""

import numpy as np
import tensorflow as tf

import recurrent as rc
from compressproj.matrices import part
from compressproj.structures.base import cast
from tests.helpers import assert_close, normal


def functions(xp):
    sigmoid = lambda x: 1 / (1 + xp.exp(-x))  # noqa: E731
    return {
        "linear": lambda x: x,
        "tanh": xp.tanh,
        "sigmoid": sigmoid,
        "relu": lambda x: xp.where(x > 0, x, 0 * x),
        "silu": lambda x: x * sigmoid(x),
        "softsign": lambda x: x / (1 + xp.abs(x)),
    }


def elman(xp, cell, w, state, x):
    z = x @ w["kernel"] + state[0] @ w["recurrent_kernel"] + w.get("bias", 0)
    return [functions(xp)[cell.activation](z)]


def lstm(xp, cell, w, state, x):
    tanh, sigmoid = (functions(xp)[name] for name in (cell.activation, cell.recurrent_activation))
    z = x @ w["kernel"] + state[0] @ w["recurrent_kernel"] + w.get("bias", 0)
    i, f, g, o = (z[:, k * cell.hidden_dim : (k + 1) * cell.hidden_dim] for k in range(4))
    c = sigmoid(f + cell.forget_gate_bias) * state[1] + sigmoid(i) * tanh(g)
    if cap := cell.cell_value_cap:
        c = xp.minimum(xp.maximum(c, -cap), cap)
    m = sigmoid(o) * (tanh(c) if cell.output_nonlinearity else c)
    return [m @ w["projection"] if cell.projection else m, c]


STEPS = {rc.ElmanCell: elman, rc.LSTMCell: lstm}


def plain_loop(xp, cell, theta, x, state, padding, reverse):
    w = {key: value for key, value in theta.items() if "/" not in key}
    w |= {name: s.to_dense(part(theta, name), shape) for name, (s, shape) in cell.matrices.items()}
    if xp is np:
        w, x, state = tf.nest.map_structure(np.asarray, (w, x, list(state)))
    outputs = [None] * len(x)
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        new = STEPS[type(cell)](xp, cell, w, state, x[t])
        state = [xp.where(padding[t][:, None], *pair) for pair in zip(state, new, strict=True)]
        outputs[t] = state[0]
    return [xp.stack(outputs), *state]


def check_cell(
    cell, path, *, steps=5, batch=3, padded=True, reverse=False, wrap=lambda f: f, **more
):
    """`unroll` against a NumPy loop, and its gradients against autodiff, both in float64."""
    rng = np.random.default_rng(0)
    theta = cell.init(seed=1)
    theta |= {k: v + 0.3 * normal(rng, *v.shape) for k, v in theta.items() if "/" not in k}
    x = tf.constant(normal(rng, steps, batch, cell.input_dim))
    state0 = [tf.constant(normal(rng, batch, size)) for size in cell.state_sizes]
    padding = (rng.random((steps, batch)) < 0.3) & padded
    arriving = [normal(rng, steps, *state0[0].shape), *(normal(rng, *s.shape) for s in state0)]

    def with_gradients(run, theta, x, state0):
        sources = [
            x,
            state0,
            {key: value for key, value in theta.items() if value.dtype.is_floating},
        ]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = run(theta, x, state0)
        return results, tape.gradient(results, sources, [tf.cast(a, x.dtype) for a in arriving])

    def ours(theta, x, state0):
        given = np.float32(padding) if padded else None
        outputs, final = rc.unroll(
            cell, theta, x, padding=given, state0=state0, reverse=reverse, path=path, **more
        )
        return [outputs, *final]

    results, gradients = wrap(lambda *a: with_gradients(ours, *a))(theta, x, state0)
    exact = (
        cast(theta, tf.float64),
        tf.cast(x, tf.float64),
        [tf.cast(s, tf.float64) for s in state0],
    )
    assert_close(results, plain_loop(np, cell, *exact, padding, reverse))
    expected = with_gradients(lambda *a: plain_loop(tf, cell, *a, padding, reverse), *exact)[1]
    assert_close(gradients, expected, 2e-5)
