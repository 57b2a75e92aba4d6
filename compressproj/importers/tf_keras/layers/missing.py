"""Layers of tf_keras that Keras 3 has dropped, or that compute something else there."""

from typing import Any

import keras
import tensorflow as tf

from compressproj.compat import symbolic
from compressproj.importers.tf_keras.layers.functions import register
from compressproj.importers.tf_keras.layers.tensors import Mask, Nest, Sizes, Symbolic, Tensor


@register
class TimeDistributed(keras.layers.TimeDistributed):
    """Calls its layer once, on all steps as one batch, and hands the mask on.

    Keras 3 calls the layer for each step, which changes a batch's statistics, and takes one input.
    """

    def __init__(self, layer: keras.layers.Layer, **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self.supports_masking = True

    def build(self, input_shape: Nest[Sizes]) -> None:
        if not self.layer.built:
            shapes = keras.tree.map_shape_structure(lambda s: (None, *s[2:]), input_shape)
            self.layer.build(shapes)

    def call(
        self, inputs: Nest[tf.Tensor], training: bool | None = None, mask: Nest[Mask] = None
    ) -> Nest[tf.Tensor]:
        steps, mask = keras.ops.shape(tf.nest.flatten(inputs)[0])[:2], tf.nest.flatten(mask)[0]
        merged = tf.nest.map_structure(_merged, inputs)
        if mask is not None:
            symbolic.with_mask(tf.nest.flatten(merged)[0], _merged(mask))

        def split(y: tf.Tensor) -> tf.Tensor:
            output = tf.reshape(y, [*steps, *keras.ops.shape(y)[1:]])
            own = symbolic.mask_of(y)
            return output if own is None else symbolic.with_mask(output, split(own))

        return tf.nest.map_structure(split, self.layer(merged, training=training))

    def compute_mask(self, inputs: Nest[Tensor], mask: Nest[Mask] = None) -> Mask:
        """Returns the mask for those results to which the inner layer has given none."""
        first = tf.nest.flatten(mask)[0]
        if first is None or len(first.shape) == 2:
            return first
        return keras.ops.any(first, tuple(range(2, len(first.shape))))

    def compute_output_spec(self, inputs: Nest[Symbolic], **_: object) -> Nest[Symbolic]:
        steps = tf.nest.flatten(inputs)[0].shape[:2]
        merged = tf.nest.map_structure(
            lambda x: keras.KerasTensor((None, *x.shape[2:]), x.dtype), inputs
        )
        return tf.nest.map_structure(
            lambda y: keras.KerasTensor((*steps, *y.shape[1:]), y.dtype),
            self.layer.compute_output_spec(merged),
        )


def _merged(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, *keras.ops.shape(x)[2:]])


@register
class RandomCrop(keras.layers.RandomCrop):
    """Resizes the whole image outside training, where Keras 3 cuts out the middle."""

    def call(self, data: tf.Tensor, training: bool = True) -> tf.Tensor:
        if training:
            return super().call(data, training=True)
        resized = keras.preprocessing.image.smart_resize(data, (self.height, self.width))
        return tf.cast(resized, self.compute_dtype)


@register
class RandomStretch(keras.layers.Layer):
    """Replaces `RandomHeight` and `RandomWidth`. In training, `axis` grows by a random share.

    `factor` gives the least and the greatest share, or else the share is within ±`factor`.
    """

    def __init__(
        self,
        axis: int,
        factor: float | list[float] | tuple[float, float],
        interpolation: str,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis, self.interpolation, self.seed = axis, interpolation, seed
        self.factor = tuple(factor) if isinstance(factor, list | tuple) else (-factor, factor)
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, inputs: tf.Tensor, training: bool = True) -> tf.Tensor:
        if not training:
            return tf.cast(inputs, self.compute_dtype)
        share = keras.random.uniform((), *self.factor, dtype="float32", seed=self.seed_generator)
        size = list(keras.ops.shape(inputs))
        size[self.axis] = tf.cast((1 + share) * tf.cast(size[self.axis], tf.float32), tf.int32)
        return tf.cast(tf.image.resize(inputs, size[-3:-1], self.interpolation), self.compute_dtype)

    def compute_output_shape(self, input_shape: Sizes) -> Sizes:
        shape = list(input_shape)
        shape[self.axis] = None
        return tuple(shape)

    def get_config(self) -> dict[str, Any]:
        names = ("axis", "factor", "interpolation", "seed")
        return super().get_config() | {name: getattr(self, name) for name in names}


@register
class UnitNormalization(keras.layers.UnitNormalization):
    """Divides by a norm of at least 1e-6, where Keras 3 goes down to 1e-12."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.linalg.l2_normalize(tf.cast(inputs, self.compute_dtype), self.axis)


@register
class GroupedConv3D(keras.layers.Conv3D):
    """Convolves each group on its own, since Keras 3 has no groups in three dimensions on a CPU."""

    def convolution_op(self, inputs: tf.Tensor, kernel: keras.Variable | tf.Tensor) -> tf.Tensor:
        axis = 1 if self.data_format == "channels_first" else -1
        parts = tf.split(inputs, self.groups, axis), keras.ops.split(kernel, self.groups, -1)
        return tf.concat(list(map(super().convolution_op, *parts)), axis)


@register
class Conv2DTranspose(keras.layers.Conv2DTranspose):
    """Adds dilation and the channels-first layout, which the layer of Keras 3 lacks on a CPU."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        first = self.data_format == "channels_first"
        x = tf.transpose(inputs, (0, 2, 3, 1)) if first else inputs
        kernel = keras.ops.cast(self.kernel, x.dtype)
        if (rate := self.dilation_rate[0]) > 1:  # tf_keras takes one rate for both axes.
            batch, *sizes, _ = keras.ops.shape(x)
            if self.padding == "valid":
                sizes = [n + (k - 1) * rate for n, k in zip(sizes, self.kernel_size, strict=True)]
            shape = tf.stack([batch, *sizes, self.filters])
            y = tf.nn.atrous_conv2d_transpose(x, kernel, shape, rate, self.padding.upper())
        else:
            options = (self.strides, self.padding, self.output_padding, "channels_last")
            y = keras.ops.conv_transpose(x, kernel, *options)
        y = y + self.bias if self.use_bias else y
        y = tf.transpose(y, (0, 3, 1, 2)) if first else y
        return self.activation(tf.ensure_shape(y, self.compute_output_shape(inputs.shape)))
