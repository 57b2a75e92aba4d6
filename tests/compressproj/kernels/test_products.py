import contextlib

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import compressproj as cp
from compressproj import kernels
from compressproj.core.shapes import Shape
from compressproj.core.theta import Draw, cast
from compressproj.kernels import products
from tests.helpers import assert_close, normal

BLOCKS = [(1, 1), (1, 2), (1, 4), (1, 16), (4, 1), (3, 5), (2, 6), (8, 8), (16, 32), (7, 48)]
reusing_fixtures = hypothesis.settings(
    max_examples=60, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture]
)


def check(structure, shape, rows):
    """The three native products against NumPy in float64."""
    rng = np.random.default_rng(rows)
    theta = structure.init(shape, Draw(rng, 1.0))
    matrix = structure.to_dense(cast(theta, tf.float64), shape).numpy()
    if "mask" in theta:  # No kernel may read a pruned weight.
        theta["w"] = np.where(matrix == 0, np.nan, theta["w"])
    operand = structure.stages(cast(theta, tf.float32), shape)[0].operand()
    x, dy = normal(rng, rows, shape.inputs), normal(rng, rows, shape.outputs)
    assert_close(kernels.product(tf.constant(x), operand), x @ matrix)
    assert_close(kernels.product(tf.constant(dy), operand, transposed=True), dy @ matrix.T)
    dvalues = products.weight_gradient(tf.constant(x), tf.constant(dy), operand).numpy()
    name = next(iter(structure.variables(shape)))
    gradient = dvalues if "mask" in theta else structure.to_dense(theta | {name: dvalues}, shape)
    assert_close(gradient, (np.float64(x).T @ dy) * (matrix != 0))


@reusing_fixtures
@hypothesis.given(
    kind=st.sampled_from([cp.Pruned, cp.BlockSparse]),
    sparsity=st.sampled_from([0, 0.3, 0.8, 0.95, 0.999]),
    block=st.sampled_from(BLOCKS),
    inputs=st.integers(1, 150),
    units=st.integers(1, 100),
    groups=st.integers(1, 4),
    rows=st.sampled_from([0, 1, 2, 3, 15, 20, 33, 70, 300]),
)
def test_sparse_products(isa, kind, sparsity, block, inputs, units, groups, rows):
    check(kind(sparsity, block), Shape(inputs, groups * units, groups), rows)


@pytest.mark.slow
@reusing_fixtures
@hypothesis.given(
    structure=st.sampled_from([cp.Pruned(0.9), cp.BlockSparse(0), cp.BlockSparse(0.97)]),
    inputs=st.integers(1, 300),
    units=st.integers(1, 150),
    groups=st.integers(1, 4),
    rows=st.integers(256, 320),
)
def test_single_weights_with_many_rows(isa, structure, inputs, units, groups, rows):
    check(structure, Shape(inputs, groups * units, groups), rows)


@pytest.mark.medium
@reusing_fixtures
@hypothesis.given(
    blocks=st.integers(1, 5),
    inputs=st.integers(1, 70),
    units=st.integers(1, 70),
    groups=st.integers(1, 4),
    rows=st.sampled_from([0, 1, 5, 14, 29, 200, 500]),
)
def test_block_diagonal_products(isa, blocks, inputs, units, groups, rows):
    check(cp.BlockDiagonal(blocks), Shape(blocks * inputs, groups * blocks * units, groups), rows)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 37, 531])
@pytest.mark.parametrize(
    "structure",
    [
        cp.Dense(),
        cp.BlockDiagonal(2),
        cp.Pruned(0.2, block=(2, 3)),
        cp.Pruned(0.97),
        cp.Pruned(0.9, block=(1, 16)),
        cp.BlockSparse(0.9, block=(1, 4)),
    ],
    ids=repr,
)
def test_sizes_that_take_several_threads_and_passes(isa, structure, rows):
    check(structure, Shape(1302, 2202, 3), rows)


def test_second_derivatives(library, rng):
    structure, shape = cp.BlockSparse(0.5, (1, 4)), Shape(9, 12)
    theta, x = (
        cast(structure.init(shape, Draw(rng, 0.5)), tf.float32),
        tf.constant(normal(rng, 3, 9)),
    )
    sources = [x, theta["values"]]

    def second(path):
        with tf.GradientTape() as outer:
            outer.watch(sources)
            with tf.GradientTape() as inner:
                inner.watch(sources)
                y = tf.tanh(structure.apply(theta, x, shape, path))
            penalty = sum(tf.reduce_sum(g**2) for g in inner.gradient(y, sources))
        return outer.gradient(penalty, sources)

    assert_close(second("native"), second("reference"))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"index": [0, 4]}, "row index"),
        ({"index": [-1, 0]}, "row index"),
        ({"index": [0]}, "one row index"),
        ({"starts": [0, 3, 2]}, "column starts"),
        ({"starts": [1, 1, 2]}, "column starts"),
        ({"starts": []}, "column starts"),
    ],
)
def test_bad_indices_are_refused(library, change, message):
    operand = kernels.sparse(tf.ones([2, 1, 1]), [0, 3], [0, 1, 2], (4, 2, 1), (1, 1))
    operand = operand._replace(**{k: tf.constant(v, tf.int32) for k, v in change.items()})
    for transposed, size in [(False, 4), (True, 2)]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            kernels.product(tf.ones([3, size]), operand, transposed)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        products.weight_gradient(tf.ones([3, 4]), tf.ones([3, 2]), operand)


def test_bad_shapes_are_refused(library):
    operand = kernels.dense(tf.ones([4, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[3, 4\], got \[3, 5\]"):
        kernels.product(tf.ones([3, 5]), operand)
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit"):
        kernels.product(tf.ones([3, 4]), operand._replace(values=tf.ones([3])))
    with pytest.raises(tf.errors.InvalidArgumentError, match="dy must have"):
        products.weight_gradient(tf.ones([3, 4]), tf.ones([2, 2]), operand)


def test_a_weight_that_is_listed_very_often_is_summed_or_refused(isa):
    operand = kernels.sparse(
        tf.ones([300, 1, 1]), tf.zeros([300], tf.int32), [0, 300], (4, 1, 1), (1, 1)
    )
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        assert_close(kernels.product(tf.ones([300, 4]), operand), np.full((300, 1), 300))
