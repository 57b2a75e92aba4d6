"""Products on the last axes of a tensor of any rank, which leave the leading axes as they are."""

import string
from collections.abc import Sequence

import tensorflow as tf

MAX_RANK = 25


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
