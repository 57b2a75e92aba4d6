import functools
import inspect

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.core.theta import part
from tests.helpers import assert_close, each_kind, every_structure, normal, op_types, sparsity
from tests.recurrent.oracles import STEPS, check_cell, make

every_cell = pytest.mark.parametrize("kind", STEPS, ids=lambda cell: cell.__name__)
plain_cells = pytest.mark.parametrize(
    "kind", [rc.ElmanCell, rc.LSTMCell, rc.GRUCell, rc.MultiplicativeLSTMCell]
)
xla = functools.partial(tf.function, jit_compile=True)


def test_no_cell_is_left_out():
    exported = [value for value in vars(rc).values() if inspect.isclass(value)]
    assert {c for c in exported if issubclass(c, rc.Cell) and not inspect.isabstract(c)} == set(
        STEPS
    )


@every_cell
@each_kind
def test_with_padding_reverse_and_an_initial_state(kind, structure, path):
    check_cell(make(kind, 8, 24, structure), path, reverse=True)


@every_cell
def test_forwards_and_unpadded_in_a_graph(kind, path):
    check_cell(make(kind, 8, 24), path, padded=False, wrap=tf.function)


@every_cell
@pytest.mark.parametrize("reverse", [False, True])
def test_resets_inside_packed_sequences(kind, reverse, path):
    check_cell(make(kind, 8, 8), path, resets=True, reverse=reverse)


@every_cell
@pytest.mark.parametrize("reverse", [False, True])
def test_recomputing_changes_no_result(kind, reverse, path):
    check_cell(make(kind, 8, 8), path, steps=8, recompute=3, resets=True, reverse=reverse)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [tf.function, xla], ids=["graph", "xla"])
@pytest.mark.parametrize("padded, length", [(True, 3), (False, 3), (False, 4)])
def test_recomputing_in_a_graph(wrap, padded, length):
    cell = rc.LSTMCell(8, 8, cp.Pruned(0.5))
    check_cell(cell, "auto", steps=8, padded=padded, recompute=length, wrap=wrap)


@pytest.mark.slow
@every_cell
@each_kind
def test_under_xla(kind, structure):
    check_cell(make(kind, 8, 16, structure), "auto", reverse=True, wrap=xla)


@every_structure
def test_a_projected_lstm(structure, path):
    check_cell(rc.LSTMCell(8, 24, structure, projection=16), path)


@pytest.mark.parametrize(
    "cell",
    [
        rc.LSTMCell(5, 7, layer_norm="gates", layer_norm_epsilon=0.1, forget_gate_bias=1.0),
        rc.LSTMCell(5, 7, forget_gate_bias=1.5, cell_value_cap=0.5),
        rc.LSTMCell(5, 7, output_nonlinearity=False, use_bias=False),
        rc.LSTMCell(5, 7, activation="silu", recurrent_activation="softsign"),
        rc.LSTMCell(5, 7, coupled_gates=True, forget_gate_bias=1.0, cell_value_cap=0.5),
        rc.LSTMCell(5, 7, layer_norm=True, projection=3),
        rc.LSTMCell(5, 7, zoneout=0.3),
        rc.GRUCell(5, 7, reset_after=False),
        rc.GRUCell(5, 7, use_bias=False, activation="relu"),
        rc.GRUCell(5, 7, use_bias=False, reset_after=False, recurrent_activation="softsign"),
        rc.MultiplicativeRNNCell(5, 7, internal_steps=4, share_steps=True, input_units=3),
        rc.MultiplicativeLSTMCell(5, 7, internal_steps=3, layer_norm=True, input_to_gates=False),
        rc.AttentionLSTMCell(5, 7, memory_dim=3, attention_dim=4, coupled_gates=True),
        rc.LSTMCell(5, 8, {"recurrent_kernel": cp.BlockDiagonal(4)}),
        *(rc.ElmanCell(5, 7, activation=name) for name in ("tanh", "relu", "linear", "silu")),
    ],
)
def test_options(cell, path):
    check_cell(cell, path)


def run_with_gradients(cell, path, x, padding, state0):
    theta = cell.init()
    sources = [x, state0, {key: value for key, value in theta.items() if value.dtype.is_floating}]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs, final = rc.unroll(cell, theta, x, padding=padding, state0=state0, path=path)
    return outputs, list(final), tape.gradient([outputs, *final], sources)


@plain_cells
@pytest.mark.parametrize("real", [[3, 4, 5], [0, 1, 2], [0, 3, 5]], ids=["left", "right", "middle"])
def test_padding_never_reaches_the_state(kind, real, path, rng):
    cell, clean = make(kind, 8, 8, cp.Pruned(0.5)), normal(rng, 3, 2, 8)
    state0 = [tf.constant(normal(rng, 2, size)) for size in cell.state_sizes]
    x, padding = np.full((6, 2, 8), np.nan, np.float32), np.ones((6, 2))
    x[real], padding[real] = clean, 0
    outputs, final, gradients = run_with_gradients(cell, path, tf.constant(x), padding, state0)
    expected = run_with_gradients(cell, path, tf.constant(clean), None, state0)
    assert_close([tf.gather(outputs, real), final], expected[:2])
    assert all(np.isfinite(tf.convert_to_tensor(g)).all() for g in tf.nest.flatten(gradients))
    assert not gradients[0].numpy()[padding == 1].any()


@pytest.mark.slow
@plain_cells
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "unknown sizes"])
def test_all_padding_no_rows_or_no_steps_give_the_initial_state(kind, traced, path, rng):
    cell = make(kind, 8, 8, cp.BlockSparse(0.5))
    run = functools.partial(run_with_gradients, cell, path)
    if traced:
        states = [tf.TensorSpec([None, size]) for size in cell.state_sizes]
        signature = [tf.TensorSpec([None, None, 8]), tf.TensorSpec([None, None]), states]
        run = tf.function(run, input_signature=signature)
    for steps, batch in [(4, 2), (4, 0), (0, 2)]:
        state0 = [tf.constant(normal(rng, batch, size)) for size in cell.state_sizes]
        x = tf.constant(normal(rng, steps, batch, 8))
        outputs, final, (dx, dstate0, dtheta) = run(x, tf.ones([steps, batch]), state0)
        assert_close([outputs, final], [np.broadcast_to(state0[0], x.shape), state0], 0)
        assert_close(dstate0[0], np.full((batch, 8), steps + 1.0), 0)
        assert dx.shape == x.shape
        assert not any(np.any(tf.convert_to_tensor(g)) for g in [dx, *dtheta.values()])


@pytest.mark.parametrize("chosen", [[0], [1], [2], [0, 2], [1, 2]])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("path", ["einsum", "auto"])
def test_a_gradient_on_any_of_outputs_h_and_c(chosen, wrap, path, rng):
    cell, x = rc.LSTMCell(4, 6), tf.constant(normal(rng, 3, 2, 4))
    theta = cell.init()

    def gradients(path):
        with tf.GradientTape() as tape:
            tape.watch([x, theta])
            outputs, (h, c) = rc.unroll(cell, theta, x, path=path)
            loss = sum(tf.reduce_sum([outputs, h, c][i] ** 2) for i in chosen)
        return tape.gradient(loss, [x, theta])

    assert_close(wrap(gradients)(path), gradients("reference"))


def test_each_loop_holds_one_product():
    cell, x = rc.LSTMCell(4, 6), tf.ones([3, 2, 4])
    step = tf.function(lambda x: run_with_gradients(cell, "einsum", x, None, [tf.ones([2, 6])] * 2))
    functions = step.get_concrete_function(x).graph.as_graph_def().library.function
    bodies = [f for f in functions if "_body_" in f.signature.name]
    assert [sum(node.op == "Einsum" for node in body.node_def) for body in bodies] == [1, 1]


def test_each_native_loop_is_one_op(library):
    cell = rc.LSTMCell(8, 16, cp.Pruned(0.5), projection=8)
    state0 = [tf.ones([2, 8]), tf.ones([2, 16])]
    ops = op_types(lambda x: run_with_gradients(cell, "auto", x, None, state0), tf.ones([3, 2, 8]))
    assert ops.count("CompressprojLoop") == ops.count("CompressprojLoopGradient") == 1
    assert not any("While" in op for op in ops)


def test_update_advances_the_schedules_of_a_cell():
    cell = rc.LSTMCell(10, 10, cp.Pruned(cp.Polynomial(0.8, end_step=10)))
    before = cell.init(seed=0)
    after = cell.update(before, 10)
    for name, (structure, shape) in cell.matrices.items():
        matrices = (structure.to_dense(part(theta, name), shape) for theta in (before, after))
        assert [sparsity(matrix) for matrix in matrices] == [0, 0.8]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": tf.ones([3, 2, 5])}, r"\[time, batch, 4\], got float32 \(3, 2, 5\)"),
        ({"padding": tf.ones([2, 3])}, r"Padding must be \[time, batch\]"),
        ({"state0": tf.ones([2, 6])}, r"must hold \('h', 'c'\)"),
        ({"state0": [tf.ones([2, 6]), tf.ones([1, 6])]}, r"initial c must be \[2, 6\]"),
        ({"theta": rc.LSTMCell(4, 7).init()}, "theta must hold"),
    ],
)
def test_bad_arguments_are_named(change, message):
    cell = rc.LSTMCell(4, 6)
    with pytest.raises(ValueError, match=message):
        rc.unroll(cell, **{"theta": cell.init(), "x": tf.ones([3, 2, 4])} | change)
