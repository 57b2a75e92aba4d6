import functools

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj import kernels
from compressproj.core.theta import cast
from tests.helpers import assert_close, normal, op_types
from tests.recurrent import oracles

CELL = rc.LSTMCell(4, 6)
either_way = pytest.mark.parametrize("reverse", [False, True])
eager_and_graph = pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function], ids=["eager", "graph"]
)


def with_gradients(cell, x, **options):
    theta, x = cell.init(), tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch([x, theta])
        results = rc.unroll(cell, theta, x, **options)
        loss = sum(tf.reduce_sum(tf.sin(3 * result)) for result in tf.nest.flatten(results))
    return results, tape.gradient(loss, [x, theta])


@pytest.mark.slow
@either_way
@eager_and_graph
def test_lengths_are_padding_on_the_right(reverse, wrap, path, rng):
    x, lengths = normal(rng, 6, 3, 4), np.array([4, 0, 2])
    given = wrap(lambda x: with_gradients(CELL, x, lengths=lengths, reverse=reverse, path=path))(x)
    padding = np.arange(6)[:, None] >= lengths
    assert_close(given, with_gradients(CELL, x, padding=padding, reverse=reverse, path="reference"))


def test_the_loop_ends_with_the_longest_sequence(library, monkeypatch):
    seen, loop = [], kernels.loop
    monkeypatch.setattr(
        kernels, "loop", lambda g, x, *a, **k: seen.append(len(x)) or loop(g, x, *a, **k)
    )
    outputs, _ = rc.unroll(CELL, CELL.init(), tf.ones([9, 2, 4]), lengths=[3, 1])
    assert seen == [3] and outputs.shape == (9, 2, 6)


@either_way
@eager_and_graph
@pytest.mark.parametrize("taken", [0, 3, 5])
@pytest.mark.slow
def test_the_steps_after_a_stop_are_padding(reverse, wrap, taken, rng):
    def stop_fn(t, state):
        return (4 - t if reverse else t) >= taken

    x, padding = normal(rng, 5, 2, 4), np.tile(np.arange(5)[:, None] >= taken, 2)
    given = wrap(lambda x: with_gradients(CELL, x, stop_fn=stop_fn, reverse=reverse))(x)
    padding = padding[::-1] if reverse else padding
    assert_close(given, with_gradients(CELL, x, padding=padding, reverse=reverse))


def test_chosen_fields_are_stacked_and_have_gradients(rng):
    x = normal(rng, 3, 2, 4)
    (outputs, final), _ = given = with_gradients(CELL, x, fields=["c"])
    assert list(outputs) == ["c"]
    assert_close(outputs["c"][-1], final.c, 0)
    assert_close(given, with_gradients(CELL, x, fields=["c"], path="reference"))


def test_the_gradient_is_clipped_at_every_step(path, rng):
    cell, x = rc.LSTMCell(24, 6, gradient_clip=0.01), tf.constant(normal(rng, 4, 2, 24))
    theta = cell.init() | {"kernel/w": tf.eye(24)}  # So that dx is the pre-activations' gradient.
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs, _ = rc.unroll(cell, theta, x, path=path)
    assert np.abs(tape.gradient(outputs, x)).max() == np.float32(0.01)
    assert_close(with_gradients(cell, x, path=path), with_gradients(cell, x, path="reference"))


@pytest.mark.parametrize("noise", [{"update_dropout": 0.4}, {"zoneout": 0.4}], ids=str)
@pytest.mark.parametrize("recompute", [None, 2])
def test_every_path_and_recomputing_draw_the_same_masks(noise, recompute, path, rng):
    run = functools.partial(
        with_gradients, rc.LSTMCell(4, 7, **noise), normal(rng, 5, 3, 4), training=True
    )
    assert_close(run(seed=3, path=path, recompute=recompute), run(seed=3, path="reference"))
    assert not np.allclose(run(seed=3)[0][0], run(seed=4)[0][0])


def test_dropout_acts_on_the_update_alone_and_only_in_training(path, rng):
    cell, x = rc.LSTMCell(4, 500, update_dropout=0.25), normal(rng, 1, 8, 4)
    plain, dropped, again = (
        rc.unroll(cell, cell.init(), x, path=path, training=t)[1].c for t in (False, True, True)
    )
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.03) and np.any(dropped != again)
    assert_close(dropped, np.where(dropped == 0, 0, plain / 0.75))


def test_zoneout_keeps_some_units_while_training(rng):
    cell, c0 = rc.LSTMCell(4, 500, zoneout=0.25), normal(rng, 8, 500)
    _, final = rc.unroll(cell, cell.init(), normal(rng, 1, 8, 4), state0=[c0, c0], training=True)
    assert [np.mean(field == c0) for field in final] == pytest.approx([0.25] * 2, abs=0.03)


@pytest.mark.parametrize(
    "cell",
    [
        rc.LSTMCell(4, 6, gradient_clip=1.0, update_dropout=0.1, coupled_gates=True),
        rc.GRUCell(4, 6),
        rc.GRUCell(4, 6, reset_after=False),
    ],
)
@pytest.mark.parametrize("recompute", [None, 2])
def test_stays_on_the_native_loop(library, cell, recompute):
    options = {"training": True, "recompute": recompute, "reset": np.eye(3, 2)}
    ops = op_types(lambda x: with_gradients(cell, x, **options), tf.ones([3, 2, 4]))
    assert ops.count("CompressprojLoopGradient") == 1


@pytest.mark.parametrize("path", ["einsum", "auto"])
def test_no_work_for_weights_that_need_no_gradient(path, monkeypatch):
    def refuse(*_):
        raise AssertionError("a weight gradient was computed")

    theta, x = CELL.init(), tf.ones([3, 2, 4])
    monkeypatch.setattr(cp.Dense, "weight_gradient", refuse)
    monkeypatch.setattr(kernels.products, "weight_gradient", refuse)
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs, _ = rc.unroll(CELL, theta, x, path=path)
    assert np.any(tape.gradient(outputs, x))


def test_a_stack_feeds_each_cell_the_outputs_before_it(rng):
    cells, x, padding = [CELL, rc.GRUCell(6, 5)], normal(rng, 4, 2, 4), np.eye(4, 2, dtype=bool)
    thetas = [cell.init() for cell in cells]
    outputs, finals = rc.stack(cells, thetas, x, padding=padding)
    for cell, theta, final in zip(cells, thetas, finals, strict=True):
        zeros = [np.zeros((2, size)) for size in cell.state_sizes]
        x, *state = oracles.plain_loop(np, cell, theta, x, zeros, padding, False)
        assert_close(final, state)
    assert_close(outputs, x)


def test_an_option_that_the_driver_sets_itself_is_refused(rng):
    theta, x = CELL.init(), normal(rng, 6, 1, 4)
    with pytest.raises(ValueError, match="no option reverse"):
        rc.bidirectional([CELL, CELL], [theta, theta], x, reverse=True)
    with pytest.raises(ValueError, match="no option steps"):
        rc.step(CELL, theta, x[0], steps=2)


def test_both_directions_keep_packed_sequences_apart(rng):
    thetas, x = [CELL.init(0), CELL.init(1)], normal(rng, 6, 1, 4)
    reset, padding = np.array([[1, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0]])[:, :, None]
    outputs, _ = rc.bidirectional([CELL, CELL], thetas, x, reset=reset, padding=padding)
    for piece in (np.s_[:2], np.s_[3:]):
        alone = [rc.unroll(CELL, t, x[piece], reverse=r)[0] for r, t in enumerate(thetas)]
        assert_close(outputs[piece], np.concatenate(alone, -1))


def test_decoding_step_by_step_gives_the_alignments_of_the_whole(rng):
    cell, x = rc.AttentionLSTMCell(4, 6, memory_dim=5), normal(rng, 3, 2, 4)
    theta, state = oracles.start(cell, rng, 2), None
    whole, _ = oracles.unroll(cell, theta, x, fields=["h", "alignments"])
    w = {key.removesuffix("/w"): value.numpy() for key, value in cast(theta, "float64").items()}
    mask, memory = oracles.memory_mask(2), theta.pop("memory")
    constants = cell.attend(theta, np.where(mask[:, :, None], memory, np.nan), mask)
    for t in range(3):
        found, state = rc.step(cell, theta, x[t], state, constants=constants, fields="alignments")
        assert_close([found["alignments"], state.h], [whole["alignments"][t], whole["h"][t]])
        assert_close(found["alignments"], oracles.alignments(np, w, state.h.numpy()))


@pytest.mark.medium
def test_a_huge_sparse_cell_never_holds_a_dense_matrix(library):
    layer = rc.MultiplicativeLSTM(8192, cp.BlockSparse(0.97, (32, 32)), input_dim=256)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((layer(x) - 0.1) ** 2)
        for variable, gradient in zip(
            layer.trainable_variables, tape.gradient(loss, layer.trainable_variables), strict=True
        ):
            variable.assign_sub(0.01 * gradient)
        return loss

    x = tf.ones([2, 3, 256])
    assert step(x) > step(x)
    graph = step.get_concrete_function(x).graph
    graphs = [graph, *(f.graph for f in graph._functions.values())]
    sizes = [
        t.shape.num_elements() or 0 for g in graphs for op in g.get_operations() for t in op.outputs
    ]
    assert len(graphs) > 2 and max(sizes) < 8192 * 8192 // 8


@pytest.mark.parametrize(
    "options, message",
    [
        ({"lengths": [1, 4]}, r"from 0 to the steps of x, which are 3; got \[1, 4\]"),
        ({"lengths": [1.0, 2.0]}, "whole numbers"),
        ({"lengths": [1, 2], "padding": np.ones((3, 2))}, "not both"),
        ({"fields": ["cell"]}, "Unknown field"),
        ({"recompute": 0}, "recompute must be"),
        ({"steps": 3}, "needs x, and no steps"),
        ({"constants": {"bias": 1.0}}, "named like an entry of theta"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        rc.unroll(CELL, CELL.init(), tf.ones([3, 2, 4]), **options)
