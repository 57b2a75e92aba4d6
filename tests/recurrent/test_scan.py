import functools

import numpy as np
import pytest
import tensorflow as tf

import recurrent as rc
from tests.helpers import assert_close, normal

MODES = {
    "eager": lambda f: f,
    "graph": tf.function,
    "xla": functools.partial(tf.function, jit_compile=True),
}


def cell_fn(theta, state0, inputs):
    new = tf.tanh(inputs["x"] + state0["h"] @ theta["w"])
    h = tf.where(inputs["padding"] > 0, state0["h"], new)
    return {"h": h, "count": state0["count"] + 1}, {"new": new, "unused": None}


def cell_grad(theta, state0, inputs, extras, dstate1):
    dz = (1 - inputs["padding"]) * dstate1["h"] * (1 - extras["new"] ** 2)
    dh = tf.matmul(dz, theta["w"], transpose_b=True) + inputs["padding"] * dstate1["h"]
    dtheta = {"w": tf.matmul(state0["h"], dz, transpose_a=True), "size": None}
    return dtheta, {"h": dh, "count": None}, {"x": dz, "padding": None}, None


def plain(theta, state, inputs, cell_fn, _, reverse):
    steps, states = range(len(inputs["x"])), {}
    for t in reversed(steps) if reverse else steps:
        state = states[t] = cell_fn(theta, state, {k: v[t] for k, v in inputs.items()})[0]
    return {key: tf.stack([states[t][key] for t in steps]) for key in state}, state


def run(scan, gradient, reverse, w, h, x, padding):
    with tf.GradientTape() as tape:
        tape.watch([w, h, x])
        theta, state0 = {"w": w, "size": 4}, {"h": h, "count": tf.constant(0)}
        inputs = {"x": x, "padding": padding}
        states, final = scan(theta, state0, inputs, cell_fn, gradient, reverse=reverse)
        loss = tf.reduce_sum(states["h"] ** 2) + tf.reduce_sum(final["h"])
    return states, final, tape.gradient(loss, [w, h, x], unconnected_gradients="zero")


def arguments(rng, steps):
    padding = np.float32(rng.random((steps, 3, 1)) < 0.3)
    values = normal(rng, 4, 4), normal(rng, 3, 4), normal(rng, steps, 3, 4), padding
    return [tf.constant(value) for value in values]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("gradient", [None, cell_grad], ids=["autodiff", "cell_grad"])
@pytest.mark.parametrize("reverse", [False, True])
def test_matches_a_plain_loop(mode, gradient, reverse, rng):
    values = arguments(rng, 5)
    given = MODES[mode](functools.partial(run, rc.scan, gradient, reverse))(*values)
    assert_close(given, run(plain, None, reverse, *(tf.cast(v, tf.float64) for v in values)))


@pytest.mark.parametrize("gradient", [None, cell_grad], ids=["autodiff", "cell_grad"])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "unknown sizes"])
def test_no_steps_give_the_initial_state(gradient, traced, rng):
    function, values = functools.partial(run, rc.scan, gradient, False), arguments(rng, 0)
    if traced:
        shapes = [[4, 4], [None, 4], [None, None, 4], [None, None, 1]]
        function = tf.function(function, input_signature=list(map(tf.TensorSpec, shapes)))
    states, final, gradients = function(*values)
    assert states["h"].shape == (0, 3, 4)
    expected = [values[1], np.zeros((4, 4)), np.ones((3, 4)), np.zeros((0, 3, 4))]
    assert_close([final["h"], *gradients], expected, 0)


def test_cell_grad_is_what_runs(rng):
    def doubled(*arguments):
        dtheta, *rest = cell_grad(*arguments)
        return {"w": 2 * dtheta["w"], "size": None}, *rest

    values = arguments(rng, 3)
    dw, twice = (run(rc.scan, gradient, False, *values)[2][0] for gradient in (None, doubled))
    assert_close(twice, 2 * dw)


def test_mistakes_are_named(rng):
    state, x = tf.zeros([2]), tf.ones([3, 2])
    with pytest.raises(ValueError, match="as many steps"):
        rc.scan({}, state, [x, x[:2]], cell_fn)
    with pytest.raises(ValueError, match=r"must return \(state1, extras\)"):
        rc.scan({}, state, x, lambda theta, state, x: state + x)
    with pytest.raises(ValueError, match="nests like state0"):
        rc.scan({}, state, x, lambda theta, state, x: ([state, x], None))
    with pytest.raises(ValueError, match=r"dtheta must have the entries \['size', 'w'\]"):
        run(rc.scan, lambda *_: ({"W": None}, None, None), False, *arguments(rng, 2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("gradient", [None, cell_grad], ids=["autodiff", "cell_grad"])
@pytest.mark.parametrize("reverse", [False, True])
def test_stop_fn_ends_the_loop(mode, gradient, reverse, rng):
    w, h, x, padding = arguments(rng, 5)
    scan = functools.partial(rc.scan, stop_fn=lambda t, theta, state: state["count"] >= 3)
    states, final, (dw, dh, dx) = MODES[mode](functools.partial(run, scan, gradient, reverse))(
        w, h, x, padding
    )
    taken, rest = (np.s_[2:], np.s_[:2]) if reverse else (np.s_[:3], np.s_[3:])
    given = [{k: v[taken] for k, v in states.items()}, final, [dw, dh, dx[taken]]]
    assert_close(given, run(plain, None, reverse, w, h, x[taken], padding[taken]))
    assert not np.any(states["h"][rest]) and not np.any(dx[rest])


@pytest.mark.parametrize("gradient", [None, cell_grad], ids=["autodiff", "cell_grad"])
def test_omitted_fields_are_not_stacked(gradient, rng):
    values = arguments(rng, 3)
    states, *rest = run(functools.partial(rc.scan, omit=["count"]), gradient, False, *values)
    expected = run(plain, None, False, *values)
    assert states["count"] is None
    assert_close([states["h"], *rest], [expected[0]["h"], *expected[1:]])


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("size", [2, 200])
def test_a_captured_tensor_gets_its_gradient_or_an_error(mode, size):
    def gradient(cell_grad, wanted):
        gain, x = tf.ones([size]) * 2, tf.ones([3, size])
        with tf.GradientTape() as tape:
            tape.watch({"gain": gain, "x": x}[wanted])
            _, final = rc.scan({}, x[0] * 0, x, lambda _, s, x: (s + gain * x, None), cell_grad)
        return tape.gradient(final, {"gain": gain, "x": x}[wanted])

    def by_hand(theta, state, x, extras, dstate):
        return None, dstate, 2 * dstate

    gradient = MODES[mode](gradient)
    assert_close(gradient(None, "gain"), np.full(size, 3))
    assert_close(gradient(by_hand, "x"), np.full((3, size), 2))
    with pytest.raises(ValueError, match="reads a tensor .* from outside.*pass it in theta"):
        gradient(by_hand, "gain")
