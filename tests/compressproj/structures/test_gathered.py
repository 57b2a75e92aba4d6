"""Under XLA a sparse matrix is multiplied by its blocks, with the results of the full matrix."""

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.backend import paths
from compressproj.core.theta import Draw, cast
from compressproj.pruning import masks
from compressproj.structures.stages import gathered
from tests.helpers import assert_close, normal, op_types

SHAPE = cp.Shape(75, 222, 3)  # No block divides it, and its columns fill no whole bunches.


@pytest.fixture(autouse=True)
def small_matrices_too(monkeypatch):
    monkeypatch.setattr(gathered, "_LEAST_WEIGHTS", 0)


def derivatives(structure, theta, path, x):
    """The product, its gradients, and those of the gradients' norm."""
    (key,) = (k for k, v in structure.variables(SHAPE).items() if v.trainable)
    sources = [x, tf.cast(theta[key], x.dtype)]
    with tf.GradientTape() as outer:
        outer.watch(sources)
        with tf.GradientTape() as inner:
            inner.watch(sources)
            y = structure.apply(theta | {key: sources[1]}, x, SHAPE, path)
            loss = tf.reduce_sum(tf.sin(y))
        first = inner.gradient(loss, sources)
        norm = sum(tf.reduce_sum(tf.square(each)) for each in first)
    return [y, *first, *outer.gradient(norm, sources)]


def is_gathered(structure, theta):
    compiled = tf.function(lambda x: structure.apply(theta, x, SHAPE), jit_compile=True)
    return "StatelessWhile" in op_types(compiled, tf.ones([2, 75]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "structure",
    [
        cp.BlockSparse(0.9, block=(4, 16)),
        pytest.param(cp.Pruned(0.85, block=(8, 8)), marks=pytest.mark.slow),
        pytest.param(cp.Pruned(0.3, block=(8, 8)), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_derivatives_of_two_orders(structure, rng):
    theta, x = cast(structure.init(SHAPE, Draw(rng, 0.1)), tf.float32), normal(rng, 2, 3, 75)
    compiled = tf.function(lambda x: derivatives(structure, theta, "auto", x), jit_compile=True)
    expected = derivatives(structure, theta, "reference", tf.constant(x, tf.float64))
    assert_close(compiled(x), expected, 1e-4)
    assert is_gathered(structure, theta)


@pytest.mark.medium
def test_one_trace_serves_any_mask_up_to_the_last_block_that_fits(rng):
    structure = cp.Pruned(0.9, block=(4, 4))
    grid, w, x = structure.grid(SHAPE), normal(rng, 75, 222), normal(rng, 5, 75)
    theta = cast(structure.init(SHAPE, Draw(rng, 0.1)), tf.float32)
    count, places = grid.rows * grid.columns // 9, np.arange(grid.rows * grid.columns)

    @tf.function(jit_compile=True)
    def product(w, mask):
        return structure.apply(theta | {"w": w, "mask": mask}, x, SHAPE)

    by_row, by_column = places.reshape(grid.rows, -1), places.reshape(-1, grid.rows).T
    for order in by_row, by_column, rng.permutation(places).reshape(grid.rows, -1):
        for kept in order < 0, order < count, order < count + 1:
            flags = np.asarray(grid.weights(tf.constant(kept)))
            given = product(np.where(flags, w, np.nan), masks.pack(tf.constant(kept)))
            assert_close(given, x @ np.float64(w * flags))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_an_lstm_trains(dtype, rng):
    layer = rc.LSTM(24, cp.Pruned(0.9, block=(4, 8)), input_dim=20, dtype=dtype)

    def step(x):
        with tf.GradientTape() as tape:
            y = layer(x)
        return [tf.cast(y, tf.float32), *tape.gradient(y, layer.trainable_variables)]

    x = tf.constant(normal(rng, 3, 4, 20))
    compiled = tf.function(
        step, jit_compile=True, input_signature=[tf.TensorSpec([None, None, 20])]
    )
    assert_close(compiled(x), step(x), 1e-4 if dtype == "float32" else 0.05)


@pytest.mark.parametrize(
    "structure", [cp.Pruned(0.9), cp.BlockSparse(0.5, block=(4, 16))], ids=repr
)
def test_single_weights_and_dense_patterns_take_the_full_matrix(structure, rng):
    assert not is_gathered(structure, cast(structure.init(SHAPE, Draw(rng, 0.1)), tf.float32))


def test_an_accelerator_takes_the_full_matrix_for_small_blocks(monkeypatch, rng):
    monkeypatch.setattr(paths, "accelerators", lambda: ["/physical_device:TPU:0"])
    structure = cp.BlockSparse(0.9, block=(4, 16))
    assert not is_gathered(structure, cast(structure.init(SHAPE, Draw(rng, 0.1)), tf.float32))
