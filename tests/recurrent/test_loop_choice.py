"""One function chooses the native loop, and says why not. The graph shows what the driver did."""

import dataclasses

import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj import kernels
from compressproj.backend import paths
from compressproj.compat import tracing
from compressproj.kernels.loader import Library
from compressproj.structures.rounded import Rounded
from recurrent.drivers import native_loop
from tests.helpers import op_types
from tests.recurrent.test_own_cell import Leaky

pytestmark = pytest.mark.usefixtures("library")


class Renamed(rc.LSTMCell):
    pass


class OtherGate(rc.LSTMCell):
    def gate(self, step, z, c0):
        return super().gate(step, z / 2, c0)


class Halving:
    def project(self, step, x):
        return super().project(step, x / 2)


class MixedIn(Halving, rc.GRUCell):
    pass


@dataclasses.dataclass(frozen=True, repr=False)
class Doubled(cp.Dense):
    def to_dense(self, theta, shape):
        return 2 * theta["w"]


@dataclasses.dataclass(frozen=True, repr=False)
class OwnProduct(Doubled):
    def product(self, theta, shape, path, transposed=False):
        return lambda x: 2 * tf.matmul(x, theta["w"], transpose_b=transposed)


@pytest.fixture
def choices(monkeypatch):
    """What `choose` has told the driver: a reason, or None for the native loop."""
    found, choose = [], native_loop.choose

    @tf.autograph.experimental.do_not_convert
    def noting(settings, theta):
        chosen = choose(settings, theta)
        found.append(chosen if isinstance(chosen, str) else None)
        return chosen

    monkeypatch.setattr(native_loop, "choose", noting)
    return found


def assert_choice(choices, function, reason, dtype="float32", **options):
    """`reason` is a part of the sentence, or None for the native loop. Returns the sentence."""
    traced = tf.function(function, autograph=False, **options)
    ops = op_types(traced, tf.ones([2, 2, 4], dtype))
    given = choices[0]  # Under mixed precision, a second choice follows from a refusal.
    native = bool({"CompressprojLoop", "CompressprojLoopV2"} & set(ops))
    assert native == (given is None) == (reason is None)
    assert reason is None or (reason in given and given[0].isupper() and given.endswith("."))
    return given


LAYERS = {
    "lstm": (lambda: rc.LSTM(4), None),
    "gru": (lambda: rc.GRU(4, cp.Pruned(0.5), activation="relu", reset_after=False), None),
    "elman": (lambda: rc.Elman(4, cp.BlockDiagonal(2), recompute=1), None),
    "factored kernel": (lambda: rc.LSTM(4, {"kernel": cp.LowRank(2)}), None),
    "unchanged subclass": (lambda: rc.RNN(Renamed(4, 4)), None),
    "einsum": (lambda: rc.Elman(4, path="einsum"), "'einsum' was asked for; use path='auto'"),
    "reference": (lambda: rc.Elman(4, path="reference"), "'reference' was asked for"),
    "float64": (lambda: rc.Elman(4, dtype="float64"), "not in float64; use float32"),
    "mixed": (lambda: rc.Elman(4, dtype="mixed_bfloat16"), None),
    "mixed, own cell": (lambda: rc.RNN(Leaky(4, 4), dtype="mixed_bfloat16"), "and not Leaky"),
    "layer_norm": (lambda: rc.LSTM(4, layer_norm=True), None),
    "zoneout": (lambda: rc.Elman(4, zoneout=0.1), None),
    "lstm activation": (lambda: rc.LSTM(4, activation="relu"), "no activation=relu; use tanh."),
    "lstm gates": (lambda: rc.LSTM(4, recurrent_activation="relu"), "=relu; use sigmoid."),
    "gru activation": (lambda: rc.GRU(4, activation="elu"), "no activation=elu; use linear or"),
    "gru gates": (lambda: rc.GRU(4, recurrent_activation="tanh"), "no recurrent_activation=tanh"),
    "elman activation": (lambda: rc.Elman(4, activation=lambda x: x), "no activation=<lambda>"),
    "factored": (lambda: rc.Elman(4, cp.LowRank(2)), None),
    "factored projection": (lambda: rc.LSTM(4, {"projection": cp.LowRank(1)}, projection=2), None),
    "own structure": (lambda: rc.Elman(4, Doubled()), None),
    "own product": (lambda: rc.Elman(4, OwnProduct()), "cannot multiply by OwnProduct()"),
    "rounded inputs": (lambda: rc.Elman(4, Rounded(cp.Dense())), "give recurrent_kernel a"),
    "other cell": (lambda: rc.MultiplicativeRNN(4), "and not MultiplicativeRNNCell"),
    "own cell": (lambda: rc.RNN(Leaky(4, 4)), "and not Leaky"),
    "subclass": (lambda: rc.RNN(OtherGate(4, 4)), "OtherGate has its own gate,"),
    "mixin": (lambda: rc.RNN(MixedIn(4, 4)), "MixedIn has its own project,"),
}


@pytest.mark.parametrize("make, reason", LAYERS.values(), ids=LAYERS)
def test_a_layer_reports_what_its_call_does(make, reason, choices):
    layer = make()
    layer.build((2, 2, 4))
    given = assert_choice(choices, layer, reason, layer.compute_dtype)
    assert layer.loop_choice() == (reason is None, given)


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"fields": ["h"], "lengths": [1, 2], "reverse": True}, None),
        ({"fields": ["h", "c"]}, "leave out fields"),
        ({"stop_fn": lambda t, state: t > 0}, "cannot call a stop_fn"),
    ],
    ids=["plain", "fields", "stop_fn"],
)
def test_the_arguments_of_unroll(options, reason, choices):
    cell = rc.LSTMCell(4, 4)
    theta = cell.init()
    assert_choice(choices, lambda x: rc.unroll(cell, theta, x, **options), reason)


def test_xla(choices):
    assert_choice(choices, rc.Elman(4, input_dim=4), "use jit_compile=False", jit_compile=True)


def test_an_export(choices):
    with tracing.exporting_to("saved_model"):
        assert_choice(choices, rc.Elman(4, input_dim=4), "An exported model holds built-in ops")


@pytest.mark.parametrize("asked, reason", [("auto", "An accelerator is visible"), ("native", None)])
def test_an_accelerator(asked, reason, choices, monkeypatch):
    monkeypatch.setattr(paths, "accelerators", lambda: ["/physical_device:GPU:0"])
    assert_choice(choices, rc.Elman(4, input_dim=4, path=asked), reason)


def test_no_library(choices, monkeypatch):
    monkeypatch.setattr(kernels, "load", lambda: Library("the file is gone. Build it."))
    with pytest.warns(RuntimeWarning, match="slower einsum path"):
        assert_choice(choices, rc.Elman(4, input_dim=4), "missing: the file is gone. Build it.")


def test_a_path_that_cannot_run_is_a_reason_and_no_error():
    native, reason = rc.Elman(4, input_dim=4, path="native", dtype="float64").loop_choice()
    assert not native and "path='native' cannot run: it computes in float32" in reason


@pytest.mark.parametrize("module", [__name__, "recurrent.cells.elman"])
def test_a_subclass_of_our_cell_is_searched_for_captured_tensors(module):
    gain = tf.ones([4])

    class Scaled(rc.ElmanCell):
        __module__ = module

        def step(self, step, state0, projected):
            return super().step(step, state0, projected * gain)

    cell = Scaled(4, 4)
    with tf.GradientTape() as tape:
        tape.watch(gain)
        outputs, _ = rc.unroll(cell, cell.init(), tf.ones([1, 2, 4]))
    with pytest.raises(ValueError, match="reads a tensor"):
        tape.gradient(outputs, gain)
