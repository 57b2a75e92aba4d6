"""A convolution's patches as rows, which a product can then multiply."""

import tensorflow as tf

from compressproj.kernels import loader


def patches(x: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """From `x[batch, positions, channels]` to `[batch, patches, channels · taps]`.

    `places[patches, taps]` holds the position that each tap reads, or -1 where it reads a zero.
    """
    y = loader.ops().compressproj_patches(x, places, tf.shape(x)[1], transposed=False)
    y.set_shape([x.shape[0], places.shape[0], x.shape[2] * places.shape[1]])
    return y


@tf.RegisterGradient("CompressprojPatches")
def _patches_gradient(op: tf.Operation, dy: tf.Tensor) -> list[tf.Tensor | None]:
    x, places, positions = op.inputs
    dx = loader.ops().compressproj_patches(
        tf.convert_to_tensor(dy), places, positions, transposed=not op.get_attr("transposed")
    )
    dx.set_shape(x.shape)
    return [dx, None, None]
