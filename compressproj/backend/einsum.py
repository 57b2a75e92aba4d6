"""Products on the last axes of a tensor of any rank, which leave the leading axes as they are."""

import string
from collections.abc import Callable, Sequence

import tensorflow as tf

from compressproj.compat import tracing

MAX_RANK = 25

Product = Callable[[tf.Tensor], tf.Tensor]  # `x ↦ x W` on the last axis, with W made ready


def contract(equation: str, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """`tf.einsum` for an equation in capitals that names only the last axes of `x`.

    The leading axes are spelt out, because TensorFlow's `...` fails eagerly from rank 12.
    """
    operands, result = equation.split("->")
    leading = string.ascii_lowercase[: x.shape.rank - operands.index(",")]
    return tf.einsum(f"{leading}{operands}->{leading}{result}", x, weights)


def reshape_last(x: tf.Tensor, axes: int, sizes: Sequence[int]) -> tf.Tensor:
    """Gives the last `axes` axes of `x` the shape `sizes`."""
    leading = x.shape[:-axes]
    if leading.is_fully_defined():
        return tf.reshape(x, [*leading, *sizes])
    y = tf.reshape(x, tf.concat([tf.shape(x)[:-axes], sizes], 0))
    y.set_shape([*leading, *sizes])
    return y


def matmul(x: tf.Tensor, matrix: tf.Tensor, transposed: bool = False) -> tf.Tensor:
    """`x W`, or `x Wᵀ`, on the last axis of `x`."""
    return contract("O,IO->I" if transposed else "I,IO->O", x, matrix)


def computed_product(matrix: tf.Tensor, transposed: bool) -> Product:
    """The product with a matrix that ops compute. An export holds it as a batch of one product.

    Given a plain product with a matrix that is no constant, TFLite's converter may drop the
    activation that follows, without an error.
    """
    if not tracing.exporting():
        return lambda x: matmul(x, matrix, transposed)
    taken, given = matrix.shape[::-1] if transposed else matrix.shape

    def product(x: tf.Tensor) -> tf.Tensor:
        y = tf.matmul(tf.reshape(x, [1, -1, taken]), matrix[None], transpose_b=transposed)
        y = tf.reshape(y, tf.concat([tf.shape(x)[:-1], [given]], 0))
        y.set_shape([*x.shape[:-1], given])
        return y

    return product
