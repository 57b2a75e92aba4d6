"""A report flags pruning that did not do what was meant, and only that."""

import re
import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

import compressproj as cp
import recurrent as rc
from compressproj.reporting import flags


def stack(structure, step=None, count=1, size=20):
    """Layers named a, b, c and so on, with their schedules at `step`."""
    parts = [cp.ProjectionLayer(size, structure, name=name) for name in "abcdef"[:count]]
    model = keras.Sequential([keras.Input((size,)), *parts])
    if step is not None:
        cp.update(model, step, optimizer=keras.optimizers.SGD())
    return model


def only(model):
    (sentence,) = flags.of(model)
    return sentence


@pytest.mark.parametrize(
    "structure, step, expected",
    [
        (
            "Pruned(Polynomial(0.8, end_step=2000, power=1))",
            1000,
            "reached 40% sparsity, not 80%, in a/kernel: training ended at step 1,000 and the "
            "schedule ends at step 2,000; train",
        ),
        ("Pruned(Polynomial(0.8, begin_step=50, end_step=60))", 20, "0% sparsity.* step 60;"),
        ("Pruned(Stepwise([(5, 0.99), (30, 0.995)]))", 20, "99% sparsity, not 99.5%.* step 30;"),
        ("Pruned(OneShot(0.5, 5))", 0, "still at step 0; train .* cp.PruningCallback"),
        (cp.Pruned(lambda step: min(step / 100, 0.5)), 20, "20% sparsity, not 50%.* schedule did"),
        ("Pruned(Window(OneShot(0.5, 5), frequency=50))", 20, "0% sparsity.* lower the frequency"),
        (
            "Pruned(Window(Polynomial(0.8, end_step=20, power=1), end_step=10))",
            99,
            "40% sparsity, not 80%.* raise its end_step",
        ),
        ("Pruned(0.5, regrow=SET(end_step=99, frequency=50))", 20, "swapped no weights.* 20;"),
        ("Pruned(OneShot(0.5, 20), rewind_to=2)", 20, "No training followed the rewinding"),
        ("Pruned(0.5, score=AccumulatedGradient())", 20, "pruned nothing in a/kernel"),
        ("LowRank(2, hand_over=HandOver(decrement=0.1))", 20, "got 30% of the way.* for longer"),
        (
            "LowRank(2, hand_over=HandOver(end_step=10, frequency=10, decrement=0.1))",
            99,
            "got 20% of the way.* raise its decrement",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_missed_schedule_is_flagged_with_its_figures_and_remedy(structure, step, expected):
    assert re.search(expected, only(stack(structure, step)))


def test_many_matrices_share_one_sentence():
    model = stack("Pruned(Polynomial(0.8, end_step=20, power=1))", 10, count=6)
    assert "not 80%, in a/kernel, b/kernel and 4 more matrices: " in only(model)


def test_a_layer_that_is_not_trained_is_told_apart():
    model = stack("Pruned(OneShot(0.5, 5))", count=2)
    model.get_layer("b").trainable = False
    cp.update(model, 10)
    assert "stands still in b/kernel, which training leaves out" in only(model)


def test_a_lower_sparsity_cannot_undo_a_higher_one():
    model = cp.compress(stack("Pruned(0.9)"), cp.Pruned(0.5))
    assert "reached 90% sparsity, not 50%, in a/kernel: weights that were pruned" in only(model)


@pytest.mark.parametrize(
    "structure",
    [
        "Pruned(0.3, block=(8, 16))",
        "Pruned(0.4, block=(32, 32))",  # One block, which stays.
        "Pruned(Polynomial(0.9, end_step=21, frequency=1))",  # All but finished.
        "Pruned(OneShot(0.5, 10), rewind_to=2)",
        "Pruned(0.75, score=NofM(2, 8))",
        "Pruned(0.33, score=Units())",
        "Pruned(OneShot(0.77, 5), budget='global')",
        "Pruned(OneShot(0.77, 5), (4, 4), budget='erdos_renyi')",
        "Pruned(0.95, keep_diagonal=True)",
        "Pruned(0.8, regrow=SET(end_step=20))",
        "LowRank(2, hand_over=HandOver(end_step=20))",
        "BlockDiagonal(4)",
        "Clustered(4, sparsity=0.5)",
    ],
)
def test_a_healthy_model_has_no_flags(structure):
    model = stack(structure, 20, count=2)
    assert flags.of(model) == flags.of(cp.freeze(model, warn=False)) == []


@pytest.mark.parametrize("structure", [None, "Dense()", "Pruned(0.5)", "LowRank(2)"])
def test_a_layer_that_starts_at_zero_has_lost_nothing(structure):
    head = layers.Dense(4, kernel_initializer="zeros", name="head")
    model = keras.Sequential([keras.Input((8,)), layers.Dense(8), head])
    assert flags.of(cp.compress(model, structure) if structure else model) == []


def test_a_global_budget_that_empties_a_layer_is_flagged_in_every_form():
    model = keras.Sequential([keras.Input((8,)), *(layers.Dense(8, name=name) for name in "ab")])
    small = model.get_layer("b").kernel
    small.assign(small * 1e-6)
    pruned = cp.compress(model, cp.Pruned(0.6, budget="global"))
    for form in pruned, cp.freeze(pruned):
        assert only(form).startswith("Pruning left no weights in b/kernel;")
    small.assign(small * 0)
    assert only(model).startswith("All the weights are zero in b/kernel;")


# The orders are those in which Keras' cells split their kernels: i, f, c, o and z, r, h.
@pytest.mark.parametrize(
    "make, place, gates, title",
    [
        (lambda: layers.LSTM(4), 1, 4, "forget gate"),
        (lambda: layers.GRU(4), 0, 3, "update gate"),
        (lambda: layers.RNN([layers.GRUCell(4)]), 1, 3, "reset gate"),
        (lambda: rc.LSTM(4), 0, 4, "input gate"),
        (lambda: rc.LSTM(4, coupled_gates=True), 0, 3, "forget gate"),
        (lambda: rc.GRU(4), 2, 3, "candidate gate"),
        (lambda: rc.MultiplicativeLSTM(4), 3, 4, "output gate"),
    ],
)
def test_a_gate_of_zeros_is_named(make, place, gates, title):
    layer = make()
    layer.build((None, 2, 4))
    kernel = next(weight for weight in layer.weights if weight.name.startswith("recurrent_kernel"))
    kernel.assign(kernel * np.repeat(np.arange(gates) != place, 4))
    assert f"/recurrent_kernel ({title}); " in only(layer)


def test_a_gate_that_magnitude_pruning_empties_is_flagged_unless_that_was_asked():
    layer = rc.LSTM(4, {"kernel": cp.Pruned(0.5, (2, 4))}, input_dim=4, name="lstm")
    layer.load_dense(np.tile(np.repeat([3.0, 1.0, 4.0, 2.0], 4), (4, 1)))
    for form in layer, cp.freeze(layer):
        assert "in lstm/kernel (forget gate, output gate); " in only(form)
    assert flags.of(rc.LSTM(4, cp.Pruned((0.5, 0.999, 0.5, 0.5)), input_dim=4)) == []
    assert flags.of(rc.GRU(4, cp.BlockSparse.of([[1, 0, 1]], (4, 4)), input_dim=4)) == []


@pytest.mark.medium
def test_a_large_sparse_matrix_is_never_made_dense():
    side = 2**16  # In full it would take 17 GB.
    layer = cp.ProjectionLayer(side, cp.BlockSparse(1 - 1 / side, (1, 16)), input_dim=side)
    assert flags.of(layer) == []  # This also imports SciPy.
    values = layer.theta["kernel/values"]
    values.assign(values * 0)
    tracemalloc.start()
    try:
        assert only(layer).startswith("All the weights are zero")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
