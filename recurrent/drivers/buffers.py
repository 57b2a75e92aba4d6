"""Writes into a large tensor without copying it, in the op that each runtime has for that."""

import tensorflow as tf

from compressproj.compat import tracing


def zeros(rows: tf.Tensor, size: int, dtype: tf.DType) -> tf.Tensor:
    """A new buffer for `add_rows`. `tf.zeros` could become a constant that all calls share."""
    if tracing.compiling():
        return tf.zeros([rows, size], dtype)
    return tf.ensure_shape(
        tf.raw_ops.Empty(shape=[rows, size], dtype=dtype, init=True), [None, size]
    )


def add_rows(buffer: tf.Tensor, indices: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`buffer` with `rows` added at `indices`. The op may overwrite `buffer` itself."""
    if tracing.compiling():
        return tf.tensor_scatter_nd_add(buffer, indices[:, None], rows)
    return tf.raw_ops.InplaceAdd(x=buffer, i=indices, v=rows)


def with_row(buffer: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """`buffer` with `buffer[index] = row`, in an op that TFLite has built in."""
    if tracing.for_tflite():  # This op copies one row, where a scatter would copy them all.
        return tracing.dynamic_update_slice(buffer, row[None], tf.stack([index, 0, 0]))
    return tf.tensor_scatter_nd_update(buffer, tf.reshape(index, [1, 1]), row[None])
