import dataclasses
from typing import Any, NamedTuple

import keras
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, each_kind, normal, op_types
from tests.recurrent import oracles


class State(NamedTuple):
    h: Any


@dataclasses.dataclass(frozen=True)
class Leaky(rc.Cell):
    leak: Any = 0.5

    @property
    def shapes(self):
        return {
            "kernel": cp.Shape(self.input_dim, self.hidden_dim),
            "loop": cp.Shape(self.hidden_dim, self.hidden_dim),
        }

    @property
    def state_sizes(self):
        return State(self.hidden_dim)

    def step(self, step, state0, projected):
        new = tf.tanh(projected + step.multiply("loop", state0.h))
        return State(self.leak * state0.h + new), {"new": new}

    def step_gradient(self, step, extras, dstate1):
        dz = dstate1.h * (1 - extras["new"] ** 2)
        return State(self.leak * dstate1.h + step.multiply("loop", dz)), dz, {}


class ForgetsTheLeak(Leaky):
    def step_gradient(self, step, extras, dstate1):
        dstate0, dz, _ = super().step_gradient(step, extras, dstate1)
        return State(dstate0.h - self.leak * dstate1.h), dz, {}


class ForgetsTheProduct(Leaky):
    def step_gradient(self, step, extras, dstate1):
        return dstate1, dstate1.h, {}


@each_kind
def test_a_right_gradient_passes_on_any_structure(structure):
    rc.check_gradient(Leaky(8, 8, structure))


@pytest.mark.parametrize("kind", [k for k in oracles.STEPS if k is not rc.AttentionLSTMCell])
def test_our_cells_pass(kind):
    rc.check_gradient(oracles.make(kind, 3, 4, zoneout=0.2))


def test_a_wrong_gradient_is_named():
    with pytest.raises(
        AssertionError, match=r"1 step.*\nthe gradient of state0.h is .* at \(0, 0\), not .*\.$"
    ):
        rc.check_gradient(ForgetsTheLeak(3, 4))
    with pytest.raises(ValueError, match="once for each product"):
        rc.check_gradient(ForgetsTheProduct(3, 4))


def test_its_layer_saves_and_loads(rng, tmp_path):
    model = keras.Sequential([keras.Input((3, 8)), rc.RNN(Leaky(8, 4, cp.Pruned(0.5), 0.25))])
    cp.save(model, tmp_path / "model.keras")
    loaded, x = cp.load(tmp_path / "model.keras"), normal(rng, 2, 3, 8)
    assert loaded.layers[0].make_cell() == Leaky(8, 4, cp.Pruned(0.5), 0.25)
    assert_close(loaded(x), model(x))


@pytest.mark.medium
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("recompute", [None, 2])
def test_a_captured_tensor_is_never_a_silent_zero(wrap, recompute):
    def gradient():
        leak = tf.ones([4]) / 2
        with tf.GradientTape() as tape:
            tape.watch(leak)
            cell = Leaky(3, 4, leak=leak)
            outputs, _ = rc.unroll(cell, cell.init(), tf.ones([3, 2, 3]), recompute=recompute)
        return tape.gradient(outputs, leak)

    with pytest.raises(ValueError, match="reads a tensor .* pass it in constants"):
        wrap(gradient)()


def test_a_changed_step_is_not_skipped_by_the_native_loop():
    class Halved(rc.ElmanCell):
        def step(self, step, state0, projected):
            return super().step(step, state0, projected / 2)

    cell = Halved(3, 4)
    assert "CompressprojLoop" not in op_types(
        lambda x: rc.unroll(cell, cell.init(), x), tf.ones([3, 2, 3])
    )
