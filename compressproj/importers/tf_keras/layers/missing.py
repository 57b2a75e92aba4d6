"""Layers of tf_keras that Keras 3 has dropped, or that compute something else there."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf

from compressproj.compat import symbolic
from compressproj.importers.tf_keras.layers.functions import Activation, register
from compressproj.importers.tf_keras.layers.tensors import Mask, Nest, Sizes, Symbolic, Tensor
from compressproj.layers.options import WeightOptions

_LOCAL_OPTIONS = ("filters", "kernel_size", "strides", "padding", "data_format", "implementation")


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


@register
class LocallyConnected(keras.layers.Layer):
    """A convolution with other weights at each place. `kernel_size` gives the rank.

    `implementation` says how the kernel is held: 1 as `[places, patch, filters]`, 2 as the whole
    matrix from the input to the output, and 3 as the entries of that matrix that are in use.
    """

    def __init__(self, *, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _LOCAL_OPTIONS}
        kinds = ("initializer", "regularizer", "constraint")
        kernel = [kwargs.pop(f"kernel_{kind}", None) for kind in kinds]
        bias = [kwargs.pop(f"bias_{kind}", None) for kind in kinds]
        super().__init__(**kwargs)
        for name, value in options.items():
            setattr(self, name, value)
        self.activation, self.use_bias = keras.activations.get(activation), use_bias
        self._kernel, self._bias = WeightOptions.get(*kernel), WeightOptions.get(*bias)

    def build(self, input_shape: tuple[int, ...]) -> None:
        first = self.data_format == "channels_first"
        sizes = input_shape[2:] if first else input_shape[1:-1]
        channels = input_shape[1] if first else input_shape[-1]
        reaches = list(map(self._reach, sizes, self.kernel_size, self.strides))
        places = tuple(len(reach) for reach in reaches)
        self._shape = (self.filters, *places) if first else (*places, self.filters)
        # In implementation 1 all filters share one patch, so the pattern is that of one filter.
        mixing = np.ones((1 if self.implementation == 1 else self.filters, channels))
        factors = [mixing, *reaches] if first else [*reaches, mixing]
        kron = functools.partial(scipy.sparse.kron, format="csr")
        pattern: scipy.sparse.csr_matrix = functools.reduce(kron, factors)
        self._entries = np.stack(pattern.sorted_indices().nonzero(), 1).astype(np.int64)
        count = math.prod(places)
        shape = {
            1: (count, len(self._entries) // count, self.filters),
            2: (*input_shape[1:], *self._shape),
            3: (len(self._entries),),
        }[self.implementation]
        self.kernel = self.add_weight(name="kernel", shape=shape, **vars(self._kernel))
        if self.use_bias:
            shape = (*places, self.filters)
            self.bias = self.add_weight(name="bias", shape=shape, **vars(self._bias))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(inputs, [-1, math.prod(inputs.shape[1:])])
        kernel = keras.ops.cast(self.kernel, x.dtype)
        if self.implementation == 1:
            patches = tf.gather(x, self._entries[:, 1].reshape(kernel.shape[:2]), axis=1)
            result = "bfp" if self.data_format == "channels_first" else "bpf"
            y = tf.einsum(f"bpi,pif->{result}", patches, kernel)
        else:
            shape = (math.prod(self._shape), x.shape[1])
            if self.implementation == 2:
                kernel = tf.gather_nd(tf.reshape(kernel, shape[::-1]), self._entries[:, ::-1])
            matrix = tf.SparseTensor(self._entries, kernel, shape)
            y = tf.transpose(tf.sparse.sparse_dense_matmul(matrix, x, adjoint_b=True))
        y = tf.reshape(y, [-1, *self._shape])
        if self.use_bias:  # tf_keras does not transpose the bias where the channels come first.
            y += keras.ops.reshape(self.bias, self._shape)
        return self.activation(y)

    def compute_output_shape(self, input_shape: Sizes) -> Sizes:
        return (input_shape[0], *self._shape)

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in (*_LOCAL_OPTIONS, "use_bias")}
        config["activation"] = keras.activations.serialize(self.activation)
        weights = self._kernel.config("kernel") | self._bias.config("bias")
        return super().get_config() | config | weights

    def _reach(self, size: int, kernel: int, stride: int) -> np.ndarray:
        """Says which inputs each output reads along one axis, as flags `[outputs, inputs]`."""
        valid = self.padding == "valid"
        starts = np.arange(0, size - kernel + 1 if valid else size, stride)
        offsets = np.arange(size) - starts[:, None] + (0 if valid else kernel // 2)
        return (offsets >= 0) & (offsets < kernel)


@register
class Functional(keras.Model):
    """A model that shares a layer with a model inside it. Keras 3 runs those, but cannot load them.

    Keras makes this class a functional model's once it is given tensors.
    """

    def get_config(self) -> dict[str, Any]:
        """Describes the model twice, so that each shared layer is marked as such.

        Keras marks a layer on meeting it again, and by then the layer's first config is a copy.
        """
        super().get_config()
        return super().get_config()

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Mapping[str, Any] | None = None
    ) -> keras.Model:
        """Renumbers the calls of shared layers, and then loads the model.

        A config counts a layer's calls in this graph alone, but Keras reads those numbers as
        counting all of the layer's calls.
        """
        shared = {  # Keras will find these very layers again.
            described["name"]: keras.saving.deserialize_keras_object(described, custom_objects)
            for described in config["layers"]
            if "shared_object_id" in described and described["inbound_nodes"]
        }
        earlier = {name: symbolic.call_count(layer) for name, layer in shared.items()}
        layers = [
            described | {"inbound_nodes": _shifted(described["inbound_nodes"], earlier)}
            for described in config["layers"]
        ]
        changed = {"layers": layers, "output_layers": _shifted(config["output_layers"], earlier)}
        return super().from_config(config | changed, custom_objects)


def _shifted(nest: Any, earlier: dict[str, int]) -> Any:
    """Adds a layer's `earlier` calls to each reference to one of its tensors in a config.

    A reference names a layer, one of its calls, and one of that call's results.
    """
    match nest:
        case [str(layer), int(call), int(result)]:
            return [layer, call + earlier.get(layer, 0), result]
        case dict():
            return {key: _shifted(value, earlier) for key, value in nest.items()}
        case list() | tuple():
            return type(nest)(_shifted(item, earlier) for item in nest)
    return nest
