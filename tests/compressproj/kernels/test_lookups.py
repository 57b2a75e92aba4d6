"""The native lookup gives the rows of the full matrix, and their gradients."""

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.layers.embedding import EmbeddingLayer
from tests.helpers import assert_close, op_types

pytestmark = pytest.mark.usefixtures("library")


def derivatives(layer, ids):
    (values,) = layer.trainable_variables
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            rows = layer(ids)
            loss = tf.reduce_sum(tf.sin(30 * rows))
        first = tf.convert_to_tensor(inner.gradient(loss, values))
        norm = tf.reduce_sum(first**2)
    return [rows, first, outer.gradient(norm, values)]


@pytest.mark.parametrize("block", [(1, 1), (1, 16), (3, 5)])
@pytest.mark.parametrize("shape", [(), (0,), (3, 2), (700,)])
def test_rows_and_their_derivatives(block, shape, rng):
    native, plain = (
        EmbeddingLayer(301, 37, cp.BlockSparse(0.7, block), path=path)
        for path in ("auto", "einsum")
    )
    plain.set_weights(native.get_weights())
    ids = tf.constant(rng.integers(301, size=shape))
    given = derivatives(native, ids)
    assert_close(given[0], np.asarray(native.dense_matrix("embeddings"))[ids], 0)
    assert_close(given, derivatives(plain, ids), 1e-4)


def test_only_the_native_path_holds_the_op():
    for path in ("auto", "einsum"):
        layer = EmbeddingLayer(10, 4, cp.BlockSparse(0.5), path=path)
        assert ("CompressprojLookup" in op_types(layer, tf.constant([1]))) == (path == "auto")


@pytest.mark.parametrize("wrong", [10, 11, -11])
def test_an_id_outside_the_table_is_refused(wrong):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is not in \[0, 10\)"):
        EmbeddingLayer(10, 4, cp.BlockSparse(0.5, (3, 1)))(tf.constant([0, wrong]))
