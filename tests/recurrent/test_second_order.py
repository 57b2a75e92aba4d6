"""Second derivatives of the hand-rolled loops, against autodiff of plain ones."""

import keras
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, normal


def penalty_gradient(function, x, weights):
    with tf.GradientTape() as outer:
        outer.watch([x, weights])
        with tf.GradientTape() as inner:
            inner.watch(x)
            score = tf.reduce_sum(tf.sin(function(x)))
        penalty = tf.reduce_sum(inner.gradient(score, x) ** 2)
    return outer.gradient(penalty, [x, weights])


@pytest.mark.parametrize(
    "where",
    ["eager", "graph", pytest.param("inner graph", marks=pytest.mark.slow)],
)
def test_a_gradient_penalty_is_that_of_keras(where, rng):
    stock, x = keras.layers.LSTM(4, return_sequences=True), tf.constant(normal(rng, 2, 3, 4))
    stock(x)
    ours = cp.compress(stock, cp.Dense())
    function = tf.function(lambda x: ours(x), autograph=False) if where == "inner graph" else ours

    def compute():
        return penalty_gradient(function, x, [w.value for w in ours.weights])

    found = tf.function(compute, autograph=False)() if where == "graph" else compute()
    assert_close(found, penalty_gradient(stock, x, [w.value for w in stock.weights]), 1e-4)


@pytest.mark.parametrize("options", [{"path": "einsum"}, {"recompute": 2, "lengths": [3, 1]}])
def test_unroll_agrees_with_its_reference_path(options, rng):
    cell, x = rc.GRUCell(4, 4, cp.BlockDiagonal(2)), tf.constant(normal(rng, 3, 2, 4))
    theta, plain = cell.init(), {"path": "reference", "lengths": options.get("lengths")}
    found, expected = (
        penalty_gradient(lambda x, given=given: rc.unroll(cell, theta, x, **given)[0], x, theta)
        for given in (options, plain)
    )
    assert_close(found, expected, 1e-4)


def test_scan_with_a_hand_rolled_gradient_agrees_with_autodiff(rng):
    def cell_fn(theta, state, x):
        new = tf.tanh(theta * state + x)
        return new, new

    def cell_grad(theta, state, x, new, dnew):
        dz = dnew * (1 - new**2)
        return dz * state, dz * theta, dz

    theta, x = tf.constant(normal(rng, 2)), tf.constant(normal(rng, 3, 2))
    found, expected = (
        penalty_gradient(lambda x, g=g: rc.scan(theta, tf.ones([2]), x, cell_fn, g)[0], x, theta)
        for g in (cell_grad, None)
    )
    assert_close(found, expected, 1e-4)
