"""Each cell's equations, for NumPy and, where gradients are wanted, for TensorFlow's autodiff."""

import numpy as np
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.core.theta import cast, part
from tests.helpers import assert_close, normal


class Autodiff:
    """The part of NumPy that the equations use, in TensorFlow."""

    exp, tanh, sqrt, abs, where, stack = map(
        staticmethod, (tf.exp, tf.tanh, tf.sqrt, tf.abs, tf.where, tf.stack)
    )
    minimum, maximum, concatenate = map(staticmethod, (tf.minimum, tf.maximum, tf.concat))
    sum, mean = map(staticmethod, (tf.reduce_sum, tf.reduce_mean))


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


def pieces(z, count):
    size = z.shape[-1] // count
    return [z[..., k * size : (k + 1) * size] for k in range(count)]


def normalized(xp, w, name, y, groups, epsilon=1e-5):
    if f"{name}_gain" not in w:
        return y
    centred = [piece - xp.mean(piece, -1, keepdims=True) for piece in pieces(y, groups)]
    units = [c / xp.sqrt(xp.mean(c * c, -1, keepdims=True) + epsilon) for c in centred]
    return xp.concatenate(units, -1) * w[f"{name}_gain"] + w.get(f"{name}_bias", 0)


def gates(xp, cell, w, x, h, c, more=0):
    tanh, sigmoid = (functions(xp)[name] for name in (cell.activation, cell.recurrent_activation))
    count = 3 if cell.coupled_gates else 4
    epsilon = getattr(cell, "layer_norm_epsilon", 1e-5)
    z = normalized(xp, w, "recurrent", h @ w["recurrent_kernel"], count, epsilon)
    z = normalized(xp, w, "gate", z + x @ w["kernel"] if "kernel" in w else z, count, epsilon)
    *i, f, g, o = pieces(z + w.get("bias", 0) + more, count)
    f = sigmoid(f + cell.forget_gate_bias)
    c = f * c + (sigmoid(i[0]) if i else 1 - f) * tanh(g)
    if cap := cell.cell_value_cap:
        c = xp.minimum(xp.maximum(c, -cap), cap)
    return [sigmoid(o) * (tanh(c) if cell.output_nonlinearity else c), c]


def lstm(xp, cell, w, state, x):
    m, c = gates(xp, cell, w, x, *state)
    return [m @ w["projection"] if cell.projection else m, c]


def gru(xp, cell, w, state, x):
    tanh, sigmoid = (functions(xp)[name] for name in (cell.activation, cell.recurrent_activation))
    bias, h, u = w.get("bias"), state[0], pieces(w["recurrent_kernel"], 3)
    first, second = (
        (0, 0) if bias is None else (bias[0], bias[1]) if cell.reset_after else (bias, 0)
    )
    given, held = pieces(x @ w["kernel"] + first, 3), pieces(h @ w["recurrent_kernel"] + second, 3)
    z, r = sigmoid(given[0] + held[0]), sigmoid(given[1] + held[1])
    g = tanh(given[2] + (r * held[2] if cell.reset_after else (r * h) @ u[2]))
    return [z * h + (1 - z) * g]


def multiplicative_rnn(xp, cell, w, state, x):
    narrow, u = cell.input_units or cell.hidden_dim, state[0]
    spread = np.eye(cell.hidden_dim)[[k * cell.hidden_dim // narrow for k in range(narrow)]]
    m, a = ((x @ w[f"{name}_kernel"] + w.get(f"{name}_bias", 0)) @ spread for name in "ma")
    for k in range(cell.internal_steps):
        y = normalized(xp, w, f"internal_{k}", u @ w.get(f"internal_{k}", w.get("internal")), 1)
        u = y * (m + 1 - spread.sum(0)) if k == 0 else functions(xp)["relu"](y + a * (k == 1))
    return [u]


def multiplicative_lstm(xp, cell, w, state, x):
    return gates(xp, cell, w, x, *multiplicative_rnn(xp, cell, w, state, x), state[1])


def alignments(xp, w, h):
    v = w["score_gain"] * w["score_vector"] / xp.sqrt(xp.sum(w["score_vector"] ** 2))
    hidden = w["memory"] @ w["memory_kernel"] + (h @ w["query_kernel"])[:, None] + w["score_bias"]
    weights = xp.exp(xp.sum(xp.tanh(hidden) * v, -1)) * memory_mask(len(h))
    return weights / xp.sum(weights, -1, keepdims=True)


def memory_mask(batch):
    return np.float64(np.arange(4) <= np.arange(batch)[:, None] + 1)


def attention_lstm(xp, cell, w, state, x):
    h, c = gates(xp, cell, w, x, *state[:2], state[2] @ w["attention_kernel"])
    return [h, c, xp.sum(alignments(xp, w, h)[:, :, None] * w["memory"], 1)]


STEPS = {
    rc.ElmanCell: elman,
    rc.LSTMCell: lstm,
    rc.InputlessLSTMCell: lstm,
    rc.GRUCell: gru,
    rc.MultiplicativeRNNCell: multiplicative_rnn,
    rc.MultiplicativeLSTMCell: multiplicative_lstm,
    rc.AttentionLSTMCell: attention_lstm,
}


def make(kind, inputs, units, structure=cp.Dense(), **options):
    options |= {"memory_dim": 8} if kind is rc.AttentionLSTMCell else {}
    sizes = [units] if kind is rc.InputlessLSTMCell else [inputs, units]
    return kind(*sizes, structure, **options)


def plain_loop(xp, cell, theta, x, state, padding, reverse, reset=None):
    w = {key: value for key, value in theta.items() if "/" not in key}
    w |= {name: s.to_dense(part(theta, name), shape) for name, (s, shape) in cell.matrices.items()}
    if xp is np:
        w, x, state = tf.nest.map_structure(np.asarray, (w, x, list(state)))
    outputs = [None] * len(x)
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        old = state if reset is None else [s * np.float64(~reset[t][:, None]) for s in state]
        new = STEPS[type(cell)](xp, cell, w, old, x[t])
        new = [cell.zoneout * a + (1 - cell.zoneout) * b for a, b in zip(old, new, strict=True)]
        state = [xp.where(padding[t][:, None], *pair) for pair in zip(state, new, strict=True)]
        outputs[t] = state[0]
    return [xp.stack(outputs), *state]


def start(cell, rng, batch):
    """A theta with no zeros or ones in it, and with the memory of a cell that attends."""
    theta = cell.init(seed=1)
    theta |= {k: v + 0.3 * normal(rng, *v.shape) for k, v in theta.items() if "/" not in k}
    if isinstance(cell, rc.AttentionLSTMCell):
        theta["memory"] = tf.constant(normal(rng, batch, 4, cell.memory_dim))
    return theta


def unroll(cell, theta, x, **options):
    """`rc.unroll` for any cell, with a theta from `start`."""
    theta = dict(theta)
    if (memory := theta.pop("memory", None)) is not None:
        options["constants"] = cell.attend(
            theta, memory, memory_mask(memory.shape[0]), options.get("path", "auto")
        )
    return rc.unroll(
        cell, theta, **({"x": x} if cell.input_dim else {"steps": x.shape[0]}), **options
    )


def check_cell(
    cell,
    path,
    *,
    steps=5,
    batch=3,
    padded=True,
    reverse=False,
    resets=False,
    wrap=lambda f: f,
    **more,
):
    """`unroll` against a NumPy loop, and its gradients against autodiff, both in float64."""
    rng = np.random.default_rng(0)
    theta = start(cell, rng, batch)
    x = tf.constant(normal(rng, steps, batch, cell.input_dim))
    state0 = [tf.constant(normal(rng, batch, size)) for size in cell.state_sizes]
    padding = (rng.random((steps, batch)) < 0.3) & padded
    padding[-1] = padded  # So that the loop ends early.
    reset = rng.random((steps, batch)) < 0.3 if resets else None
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
        given = [tf.cast(a, x.dtype) for a in arriving]
        return results, tape.gradient(results, sources, given, unconnected_gradients="zero")

    def ours(theta, x, state0):
        given = np.float32(padding) if padded else None
        outputs, final = unroll(
            cell,
            theta,
            x,
            padding=given,
            reset=reset,
            state0=state0,
            reverse=reverse,
            path=path,
            **more,
        )
        return [outputs, *final]

    results, gradients = wrap(lambda *a: with_gradients(ours, *a))(theta, x, state0)
    exact = (
        cast(theta, tf.float64),
        tf.cast(x, tf.float64),
        [tf.cast(s, tf.float64) for s in state0],
    )
    assert_close(results, plain_loop(np, cell, *exact, padding, reverse, reset))
    expected = with_gradients(
        lambda *a: plain_loop(Autodiff, cell, *a, padding, reverse, reset), *exact
    )[1]
    assert_close(gradients, expected, 2e-5)
