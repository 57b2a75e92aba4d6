import dataclasses
import inspect

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.core.shapes import Shape
from compressproj.core.theta import Draw, Variable, cast
from tests.helpers import STRUCTURES, assert_close, each_kind, every_structure, normal

SHAPE = Shape(16, 32, 2)


def start(structure, shape=SHAPE, stddev=0.1):
    return cast(structure.init(shape, Draw(np.random.default_rng(0), stddev)), tf.float32)


def test_no_structure_is_left_out():
    exported = [value for value in vars(cp).values() if inspect.isclass(value)]
    concrete = {c for c in exported if issubclass(c, cp.Structure) and not inspect.isabstract(c)}
    assert concrete == {type(structure) for structure in STRUCTURES}


@every_structure
def test_values_and_gradients_match_the_dense_matrix(structure, path):
    cp.testing.check_structure(structure, paths=[path])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp.testing.check_structure(cp.Dense(), dtype="half"), "Unknown dtype 'half'"),
        (lambda: cp.testing.check_structure(cp.Dense(), paths="einsum"), "must be a list"),
        (lambda: cp.BlockSparse.of(np.ones((0, 2))), "at least one block"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@every_structure
def test_float64(structure):
    cp.testing.check_structure(structure, [(16, 32, 2)], dtype="float64")


@pytest.mark.slow
@every_structure
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compiles_under_xla(structure, dtype):
    cp.testing.check_structure(
        structure, [(16, 32, 2)], paths=["auto"], dtype=dtype, jit_compile=True
    )


@every_structure
def test_starts_with_the_variance_of_a_dense_layer(structure):
    shape = Shape(240, 640, 2)
    matrix = structure.to_dense(start(structure, shape, 0.05), shape).numpy()
    assert np.mean(matrix**2) == pytest.approx(0.05**2, rel=0.05)


@each_kind
@pytest.mark.parametrize("rank", [1, 2, 9, 13, 25])
def test_any_rank_below_26(structure, rank, rng):
    theta = start(structure)
    x = tf.constant(normal(rng, *[2, 3, *[1] * 21, 2][: rank - 1], 16))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = structure.apply(theta, x, SHAPE, "einsum")
    matrix = np.float64(structure.to_dense(theta, SHAPE))
    assert_close([y, tape.gradient(y, x, y)], [x.numpy() @ matrix, y.numpy() @ matrix.T])


@every_structure
def test_unknown_leading_sizes_are_never_reshaped(structure, rng):
    theta = start(structure)
    function = tf.function(lambda x: structure.apply(theta, x, SHAPE, "einsum"))
    traced = function.get_concrete_function(tf.TensorSpec([None, 5, None, 16]))
    for op in traced.graph.get_operations():
        if op.type == "Reshape" and not op.inputs[0].shape.is_fully_defined():
            assert op.outputs[0].shape[:3] == [None, 5, None]
    assert traced.output_shapes == [None, 5, None, 32]
    x = normal(rng, 2, 5, 3, 16)
    assert_close(traced(x), x @ np.float64(structure.to_dense(theta, SHAPE)))


@each_kind
def test_an_empty_batch_gives_zero_gradients(structure, path):
    theta, x = start(structure), tf.zeros([0, 16])
    assert structure.apply(theta, x, SHAPE, path).shape == (0, 32)
    gradients = structure.weight_gradient(theta, x, tf.zeros([0, 32]), SHAPE, path)
    assert gradients and not any(np.any(tf.convert_to_tensor(g)) for g in gradients.values())


@pytest.mark.parametrize("shape", [(), (3, 15), (1,) * 25 + (16,)])
def test_an_input_that_does_not_fit_is_named(shape):
    with pytest.raises(ValueError, match="rank from 1 to 25 and a last axis of 16"):
        cp.Dense().apply(start(cp.Dense()), tf.zeros(shape), SHAPE)


@dataclasses.dataclass(frozen=True)
class Outer(cp.Structure):
    """A user's structure, with only the two required methods."""

    def variables(self, shape):
        return {
            "left": Variable((shape.inputs, 1), power=0.5),
            "right": Variable((1, shape.outputs), power=0.5),
        }

    def to_dense(self, theta, shape):
        return theta["left"] * theta["right"]


@dataclasses.dataclass(frozen=True)
class WrongTranspose(Outer):
    def product(self, theta, shape, path, transposed=False):
        product = super().product(theta, shape, path, transposed)
        return lambda x: product(x) * (1.001 if transposed and path == "einsum" else 1)


def test_two_methods_make_a_structure():
    cp.testing.check_structure(Outer())


def test_the_check_names_what_is_wrong():
    with pytest.raises(AssertionError, match="input_gradient of WrongTranspose.*einsum path"):
        cp.testing.check_structure(WrongTranspose())
