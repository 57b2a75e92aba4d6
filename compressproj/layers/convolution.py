"""The compressed counterpart of Keras' `Conv1D`, `Conv2D` and `Conv3D`."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.layers.base import shared_config
from compressproj.layers.projection import ProjectionLayer
from compressproj.structures.base import Theta, cast

_OPTIONS = ("kernel_size", "strides", "padding", "dilation_rate")


@keras.saving.register_keras_serializable("compressproj")
class Convolution(ProjectionLayer):
    """A projection of each patch, with the channels last.

    The matrix's inputs are the patch of one channel after that of another, so `BlockDiagonal(k)`
    is a convolution with k groups, and runs as one. A pointwise convolution runs as a projection.
    Any other is multiplied as a dense kernel: smaller, but no faster.
    """

    def __init__(
        self,
        channels: int,
        filters: int,
        structure: Any,
        *,
        kernel_size: Sequence[int],
        strides: Sequence[int],
        padding: str,
        dilation_rate: Sequence[int],
        **kwargs: Any,
    ) -> None:
        super().__init__(filters, structure, input_dim=channels * math.prod(kernel_size), **kwargs)
        self.channels, self.filters, self.padding = channels, filters, padding
        self.kernel_size, self.strides = tuple(kernel_size), tuple(strides)
        self.dilation_rate = tuple(dilation_rate)
        self.input_spec = keras.InputSpec(ndim=len(kernel_size) + 2, axes={-1: channels})
        structure = self.matrices["kernel"].structure
        if channels % (groups := structure.diagonal_count):
            raise ValueError(f"{structure} needs channels divisible by {groups}, got {channels}.")

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        kinds = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
        return type(layer) in kinds and layer.groups == 1 and layer.data_format == "channels_last"

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Any) -> Any:
        config = shared_config(layer, [*_OPTIONS, "activation", "use_bias"], ["kernel", "bias"])
        return cls(layer.kernel.shape[-2], layer.filters, structure, **config)

    @classmethod
    def matrix_of(cls, layer: keras.layers.Layer, weight: np.ndarray) -> np.ndarray:
        return np.moveaxis(weight, -2, 0).reshape(-1, weight.shape[-1])

    def as_keras_holds(self, matrix: tf.Tensor) -> tf.Tensor:
        rank = len(self.kernel_size)
        by_channel = tf.reshape(matrix, [-1, *self.kernel_size, self.filters])
        return tf.transpose(by_channel, [*range(1, rank + 1), 0, rank + 1])

    def linear(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        if set(self.kernel_size + self.strides) == {1}:
            return super().linear(theta, x)
        structure, shape = self.matrices["kernel"]
        theta = cast(theta, x.dtype)
        blocks = structure.diagonal_blocks(self.tapped(theta, "kernel"), shape)
        kernel = self.as_keras_holds(tf.transpose(blocks, [1, 0, 2]))
        if self.padding == "causal":
            x = tf.pad(x, [(0, 0), (self.dilation_rate[0] * (self.kernel_size[0] - 1), 0), (0, 0)])
        padding = "same" if self.padding == "same" else "valid"
        y = keras.ops.conv(x, kernel, self.strides, padding, "channels_last", self.dilation_rate)
        return y + theta["bias"] if self.use_bias else y

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        axes = zip(
            input_shape[1:-1], self.kernel_size, self.strides, self.dilation_rate, strict=True
        )
        sizes = [
            size and -(-(size - (self.padding == "valid") * rate * (kernel - 1)) // stride)
            for size, kernel, stride, rate in axes
        ]
        return (input_shape[0], *sizes, self.filters)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["input_dim"], config["output_dim"]
        return config | {name: getattr(self, name) for name in ("channels", "filters", *_OPTIONS)}
