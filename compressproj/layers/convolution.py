"""The compressed counterpart of Keras' `Conv1D`, `Conv2D` and `Conv3D`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import einsum, paths
from compressproj.compat import tracing
from compressproj.core.shapes import Patch, Shape
from compressproj.core.theta import Theta, cast
from compressproj.layers.counterparts import shared_config
from compressproj.layers.lora import adapter_config
from compressproj.layers.options import Config
from compressproj.layers.projection import ProjectionLayer
from compressproj.structures.matrices import Held, Matrix, Structures
from compressproj.structures.stages import DiagonalStage
from compressproj.structures.stages.gathered import BlockStage

_OPTIONS = ("kernel_size", "strides", "padding", "dilation_rate", "supports_masking")
_LEAST_CHANNELS, _LEAST_FILTERS = 16, 32  # With fewer, laying out the patches takes all the gain.


@keras.saving.register_keras_serializable("compressproj")
class Convolution(ProjectionLayer):
    """A projection of each patch, with the channels last.

    The matrix's inputs are the patch of one channel after that of another, so `BlockDiagonal(k)`
    is a convolution with k groups, and runs as one. A pointwise convolution runs as a projection.
    A sparse kernel goes through the native sparse product, and any other is multiplied as a dense
    one: smaller, but no faster. Keras' convolutions hand no mask on, so one that stands in for
    them has `supports_masking` off.
    """

    def __init__(
        self,
        channels: int,
        filters: int,
        structure: Structures,
        *,
        kernel_size: Sequence[int],
        strides: Sequence[int],
        padding: str,
        dilation_rate: Sequence[int],
        supports_masking: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(filters, structure, **kwargs)
        self.channels, self.filters, self.padding = channels, filters, padding
        self.kernel_size, self.strides = tuple(kernel_size), tuple(strides)
        self.dilation_rate = tuple(dilation_rate)
        self.rank, self.groups, self.data_format = len(kernel_size), 1, "channels_last"
        self.build((None, channels * math.prod(kernel_size)))
        self.supports_masking = supports_masking
        self.input_spec = keras.InputSpec(min_ndim=self.rank + 2, axes={-1: channels})
        structure, stage = self.matrices["kernel"].structure, self.held("kernel").only_stage()
        groups = stage.blocks.shape[0] if isinstance(stage, DiagonalStage) else 1
        if channels % groups:
            raise ValueError(f"{structure} needs channels divisible by {groups}, got {channels}.")

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        kinds = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
        return type(layer) in kinds and layer.groups == 1 and layer.data_format == "channels_last"

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Structures) -> Self:
        config = shared_config(layer, [*_OPTIONS, "activation", "use_bias"], ["kernel", "bias"])
        config |= adapter_config(layer)
        return cls(layer.kernel.shape[-2], layer.filters, structure, **config)

    @classmethod
    def matrix_of(cls, layer: keras.layers.Layer, weight: np.ndarray) -> np.ndarray:
        return np.moveaxis(weight, -2, 0).reshape(-1, weight.shape[-1])

    def resized_options(self, inputs: int, units: int) -> Config | None:
        return {"channels": inputs, "filters": units}

    @property
    def matrices(self) -> dict[str, Matrix]:
        inputs, patch = self.channels * math.prod(self.kernel_size), Patch(self.kernel_size)
        return self.arrange({"kernel": Shape(inputs, self.filters, patch=patch)})

    @property
    def keras_shape(self) -> tuple[int, ...]:
        return (*self.kernel_size, self.channels, self.filters)

    def as_matrix(self, weight: tf.Tensor) -> tf.Tensor:
        by_channel = tf.transpose(weight, [self.rank, *range(self.rank), self.rank + 1])
        return tf.reshape(by_channel, [-1, self.filters])

    def as_keras_holds(self, matrix: tf.Tensor) -> tf.Tensor:
        by_channel = tf.reshape(matrix, [-1, *self.kernel_size, self.filters])
        return tf.transpose(by_channel, [*range(1, self.rank + 1), 0, self.rank + 1])

    def linear(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        if set(self.kernel_size + self.strides) == {1}:
            return super().linear(theta, x)
        if x.shape[0] == 0 and x.shape.is_fully_defined():  # oneDNN would give it the shape of `x`.
            *places, _ = self.compute_output_shape(tuple(x.shape))
            return super().linear(theta, tf.reshape(x, [*places, self.input_dim]))
        kernel = self.tapped(theta, "kernel")
        operand = self._sparse_operand(kernel, x.dtype)
        y = self._by_patches(x, operand) if operand else self._by_dense_kernel(x, kernel)
        if self.lora_enabled:
            y += self.adapted(theta, x)
        return y + keras.ops.cast(theta["bias"], y.dtype) if self.use_bias else y

    def _by_dense_kernel(self, x: tf.Tensor, theta: Theta) -> tf.Tensor:
        held = Held(*self.matrices["kernel"], cast(theta, x.dtype))
        stage = held.only_stage()
        if isinstance(stage, DiagonalStage):  # Each block is the kernel of one group.
            blocks = stage.blocks
        else:
            blocks = held.structure.to_dense(held.theta, held.shape)[None]
        return self._convolved(x, self.as_keras_holds(tf.transpose(blocks, [1, 0, 2])))

    def _sparse_operand(self, theta: Theta, dtype: tf.DType) -> kernels.Operand | None:
        """The kernel, if it is sparse, the native ops run, and they pay or were asked for."""
        small = self.channels < _LEAST_CHANNELS or self.filters < _LEAST_FILTERS
        if small and self.compute_path != "native":
            return None
        if paths.resolve(self.compute_path, dtype) != "native":
            return None
        stage = Held(*self.matrices["kernel"], tracing.in_float32(theta)).only_stage()
        if not isinstance(stage, BlockStage):
            return None
        by_tap = np.arange(stage.sizes[0]).reshape(self.channels, -1).T.ravel()
        return stage.reordered(by_tap).operand()

    def _by_patches(self, x: tf.Tensor, operand: kernels.Operand) -> tf.Tensor:
        leading, spatial, _ = tf.split(tf.shape(x), [x.shape.rank - self.rank - 1, self.rank, 1])
        axes = zip(
            tf.unstack(spatial), self.kernel_size, self.strides, self.dilation_rate, strict=True
        )
        places = _places([_Axis(*axis, self.padding) for axis in axes])
        flat = tf.reshape(x, [tf.reduce_prod(leading), tf.reduce_prod(spatial), self.channels])
        by_patch = tf.reshape(places, [-1, math.prod(self.kernel_size)])
        y = kernels.convolution(tf.cast(flat, tf.float32), operand, by_patch)
        y = tf.reshape(y, tf.concat([leading, tf.shape(places)[:-1], [self.filters]], 0))
        y.set_shape(self.compute_output_shape(tuple(x.shape)))
        return tf.cast(y, x.dtype)

    def multiplied(self, x: tf.Tensor) -> tf.Tensor:
        """The patches, which a convolution of each channel with the identity lays out."""
        taps, spatial = math.prod(self.kernel_size), x.shape[-self.rank - 1 : -1]
        channels = tf.reshape(keras.ops.moveaxis(x, -1, -self.rank - 1), [-1, *spatial, 1])
        identity = tf.reshape(tf.eye(taps, dtype=x.dtype), [*self.kernel_size, 1, taps])
        patches = self._convolved(channels, identity)
        patches = tf.reshape(patches, [-1, self.channels, *patches.shape[1:]])
        return einsum.reshape_last(keras.ops.moveaxis(patches, 1, -2), 2, [self.channels * taps])

    def adapted(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        a, b = self.adapter(theta, x.dtype)
        return einsum.matmul(self._convolved(x, a), b)

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Keras' method. As there, a causal layer's input is padded beforehand."""
        padding = "same" if self.padding == "same" else "valid"
        return keras.ops.conv(
            inputs, kernel, self.strides, padding, self.data_format, self.dilation_rate
        )

    def _convolved(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self.padding == "causal":
            x = tf.pad(x, [(0, 0), (self.dilation_rate[0] * (self.kernel_size[0] - 1), 0), (0, 0)])
        return self.convolution_op(x, kernel)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        leading, spatial = input_shape[: -self.rank - 1], input_shape[-self.rank - 1 : -1]
        axes = zip(spatial, self.kernel_size, self.strides, self.dilation_rate, strict=True)
        sizes = []
        for size, taps, stride, rate in axes:
            lost = rate * (taps - 1) if self.padding == "valid" else 0
            sizes.append(math.ceil((size - lost) / stride) if size else size)
        return (*leading, *sizes, self.filters)

    def get_config(self) -> Config:
        config = super().get_config()
        del config["input_dim"], config["output_dim"]
        return config | {name: getattr(self, name) for name in ("channels", "filters", *_OPTIONS)}


class _Axis(NamedTuple):
    """One spatial axis of a convolution."""

    size: tf.Tensor  # of the input
    taps: int
    stride: int
    rate: int
    padding: str

    def positions(self) -> tf.Tensor:
        """What each tap reads, `[outputs, taps]`. The padding lies outside `[0, size)`."""
        reach = self.rate * (self.taps - 1)
        starts = self.size - reach if self.padding == "valid" else self.size
        outputs = tf.maximum((starts + self.stride - 1) // self.stride, 0)
        needed = tf.maximum((outputs - 1) * self.stride + reach + 1 - self.size, 0)
        before = {"valid": 0, "same": needed // 2, "causal": reach}[self.padding]
        return tf.range(outputs)[:, None] * self.stride + tf.range(self.taps) * self.rate - before


def _places(axes: Sequence[_Axis]) -> tf.Tensor:
    """What each tap reads, `[*outputs, taps]`: a position counted row by row, or -1 for padding."""
    flat, inside = tf.constant(0), tf.constant(True)
    for number, axis in enumerate(axes):
        # The outputs of all axes come first, and then their taps.
        sizes = [1] * (2 * len(axes))
        sizes[number], sizes[len(axes) + number] = -1, axis.taps
        own = tf.reshape(axis.positions(), sizes)
        flat, inside = flat * axis.size + own, inside & (own >= 0) & (own < axis.size)
    found = tf.where(inside, flat, -1)
    taps = tf.reduce_prod([axis.taps for axis in axes], keepdims=True)
    return tf.reshape(found, tf.concat([tf.shape(found)[: len(axes)], taps], 0))
