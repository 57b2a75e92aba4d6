"""Whatever an op is handed, it gives a result or a TensorFlow error."""

import contextlib
import inspect
import os
from unittest import mock

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import compressproj as cp
import recurrent as rc
from compressproj import kernels
from compressproj.kernels import loops, products, updates
from tests.helpers import assert_close, normal

OPS = [
    "product",
    "weight_gradient",
    "loop",
    "loop_gradient",
    "loop_v2",
    "loop_gradient_v2",
    "lookup",
    "lookup_gradient",
    "convolution",
    "convolution_gradient",
    "squared_norm",
    "cross_entropy",
    "cross_entropy_gradient",
]
NUMBERS = [-(2**31), -1, 0, 1, 2, 3, 16, 97, 2**16, 2**31 - 1]


@pytest.fixture(scope="module")
def calls(library):
    """Valid calls of every op, as training makes them."""
    made = {name: [] for name in OPS}
    with pytest.MonkeyPatch.context() as patch:
        for name in OPS:
            op = getattr(library.ops, f"compressproj_{name}")

            def recording(*inputs, op=op, name=name, **named):
                given = inspect.signature(op).bind(*inputs, **named).arguments
                arrays = {k: np.asarray(v) for k, v in given.items() if tf.is_tensor(v)}
                made[name].append((op, arrays, {k: v for k, v in given.items() if k not in arrays}))
                return op(*inputs, **named)

            patch.setattr(library.ops, f"compressproj_{name}", recording)
        sparse = [cp.Pruned(0.9, (2, 4)), cp.BlockSparse(0.8)]
        for structure in [cp.BlockDiagonal(2), cp.Monarch(2), cp.MixedBlock(2), *sparse]:
            for cell in [
                rc.LSTMCell(6, 10, structure, projection=4),
                rc.LSTMCell(6, 10, structure, layer_norm=True, zoneout=0.5),
                rc.GRUCell(6, 10, structure),
            ]:
                theta, x = cell.init(), tf.ones([8, 33, 6])
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    tape.watch(weights := [v for v in theta.values() if v.dtype.is_floating])
                    y, _ = rc.unroll(cell, theta, x, padding=np.eye(8, 33), training=True)
                    losses = kernels.cross_entropy(tf.ones([8, 33], tf.int32), y)
                tape.gradient(losses, [x, *weights])
        for structure in sparse:
            layers = [keras.layers.Embedding(9, 16), keras.layers.Conv1D(32, 3, padding="same")]
            model = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
            model = cp.compress(model, structure, check=False)
            with tf.GradientTape() as tape:
                y = model(tf.ones([2, 5], tf.int32))
            updates.squared_norm(kernels.flat(tape.gradient(y, model.trainable_variables)[1]))
    return made


def spoilt(draw, array):
    if array.dtype == np.int32 and array.size and draw(st.booleans()):
        array = array.copy()
        array.flat[draw(st.integers(0, array.size - 1))] = draw(st.sampled_from(NUMBERS))
        return array
    near = st.tuples(
        *(st.sampled_from([size, size, 0, size + 1, max(size - 1, 0)]) for size in array.shape)
    )
    return np.resize(array, draw(near | st.lists(st.integers(0, 3), max_size=4)))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
@hypothesis.settings(max_examples=300)
@hypothesis.given(data=st.data())
def test_wrong_tensors_and_attributes(calls, library, name, data):
    op, inputs, attributes = calls[name][data.draw(st.integers(0, len(calls[name]) - 1))]
    inputs, attributes = dict(inputs), dict(attributes)
    isa = library.instruction_sets[data.draw(st.sampled_from([0, -1]))]
    with mock.patch.dict(os.environ, COMPRESSPROJ_ISA=isa):
        kernels.load()  # It hands the instruction set to the ops.
    numbers = st.sampled_from([*NUMBERS, 2**32 + 4, 2**62])
    for place in data.draw(
        st.lists(st.sampled_from([*inputs, *attributes]), min_size=1, max_size=2)
    ):
        if place in inputs:
            inputs[place] = spoilt(data.draw, inputs[place])
        elif isinstance(attributes[place], list):
            index = data.draw(st.integers(0, len(attributes[place])))
            attributes[place] = [
                *attributes[place][:index],
                data.draw(numbers),
                *attributes[place][index + 1 :],
            ]
        elif isinstance(attributes[place], str | bytes):
            attributes[place] = data.draw(st.sampled_from(["", *loops.CELLS, *loops.ACTIVATIONS]))
        elif isinstance(attributes[place], bool):
            attributes[place] = not attributes[place]
        else:
            attributes[place] = data.draw(numbers)
    with contextlib.suppress(tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError):
        assert all(isinstance(y, tf.Tensor) for y in tf.nest.flatten(op(**inputs, **attributes)))


@pytest.mark.parametrize(
    "rule, variables, message",
    [
        ("adam", [tf.ones([2, 3])], "another number of slots"),
        ("lion", [tf.ones([2, 3])], "Unknown rule"),
        ("sgd", [tf.ones([2, 3]), tf.ones([3, 2])], "must have the shape"),
        ("sgd", [tf.ones([2, 3], tf.float16)], "must be float32"),
        ("adam", [tf.ones([2, 3])] * 5, "Unknown rule"),
    ],
)
def test_an_update_refuses_variables_that_do_not_fit(library, rule, variables, message):
    variables = [tf.Variable(value) for value in variables]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        updates.update(rule, updates.Numbers(rate=1.0), kernels.flat(tf.ones([2, 3])), variables)
    assert all((variable.numpy() == 1).all() for variable in variables)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_sparse_matrix_with_more_than_2_to_the_32_places(isa, rows, rng):
    size = 2**17
    index, values = rng.integers(size, size=size, dtype=np.int32), normal(rng, size)
    starts = tf.range(size + 1)
    operand = kernels.sparse(
        tf.constant(values[:, None, None]), index, starts, (size, size, 1), (1, 1)
    )
    x = normal(rng, rows, size)
    expected = np.zeros((size, rows))
    np.add.at(expected, index, (x * values).T)
    assert_close(kernels.product(tf.constant(x), operand), x[:, index] * values)
    assert_close(kernels.product(tf.constant(x), operand, transposed=True), expected.T)
    assert_close(products.weight_gradient(x, x, operand)[:, 0, 0], (x[:, index] * x).sum(0))


@pytest.mark.parametrize("steps, batch", [(0, 3), (3, 0), (0, 0)])
def test_empty_sequences(library, steps, batch):
    cell = rc.LSTMCell(4, 6, cp.Pruned(0.9))
    theta, state0 = cell.init(), [tf.ones([batch, 6])] * 2
    with tf.GradientTape() as tape:
        tape.watch(theta["recurrent_kernel/w"])
        outputs, final = rc.unroll(
            cell, theta, tf.zeros([steps, batch, 4]), state0=state0, path="native"
        )
    assert outputs.shape == (steps, batch, 6) and np.array_equal(final, state0)
    assert not np.any(
        tape.gradient(outputs, theta["recurrent_kernel/w"], unconnected_gradients="zero")
    )


@pytest.mark.parametrize("rows", [2, 20, 300])
@pytest.mark.parametrize(
    "structure", [cp.Dense(), cp.Pruned(0.9), cp.BlockSparse(0.8, (1, 16))], ids=repr
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_spread_through_kept_weights_and_stay_in_their_row(
    isa, structure, rows, value, rng
):
    layer = cp.ProjectionLayer(64, structure, input_dim=40, path="native")
    clean = normal(rng, rows, 40)
    x = clean.copy()
    x[1, 7] = value
    y, reached = layer(x).numpy(), layer.to_dense().numpy()[7] != 0
    assert not np.isfinite(y[1, reached]).any()
    assert np.array_equal(np.delete(y, 1, 0), np.delete(layer(clean), 1, 0))
