"""The few layers that a model from ONNX needs, and that Keras lacks."""

import base64
import math
import zlib
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from compressproj.core.nests import Nest
from compressproj.layers.options import Config
from compressproj.program.windows import Sliding

_MOST_INDICES = 2**24
_register = keras.saving.register_keras_serializable("compressproj")


@_register
class Framewise(keras.layers.TimeDistributed):
    """A `TimeDistributed` that calls its layer once, with all the steps in the batch.

    That is far quicker for a recurrent layer, which may also take and give a state for each step.
    """

    def compute_output_shape(self, inputs_shape: Nest, initial_state_shape: Nest = None) -> Nest:
        inner = self.layer.compute_output_shape((None, *inputs_shape[2:]))
        return keras.tree.map_shape_structure(lambda own: (*inputs_shape[:2], *own[1:]), inner)

    def build(self, inputs_shape: Nest, initial_state_shape: Nest = None) -> None:
        super().build(inputs_shape)

    def call(self, inputs: tf.Tensor, initial_state: Nest = None, training: bool = False) -> Nest:
        def merged(x: tf.Tensor) -> tf.Tensor:
            return keras.ops.reshape(x, (-1, *keras.ops.shape(x)[2:]))

        def parted(y: tf.Tensor) -> tf.Tensor:
            return keras.ops.reshape(y, (*keras.ops.shape(inputs)[:2], *keras.ops.shape(y)[1:]))

        state = {"initial_state": list(map(merged, initial_state))} if initial_state else {}
        return keras.tree.map_structure(
            parted, self.layer(merged(inputs), training=training, **state)
        )


@_register
class Select(keras.layers.Layer):
    """Takes entries of the last axis, in the shape of `indices`. The index -1 gives a zero."""

    def __init__(self, indices: ArrayLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.indices = np.asarray(indices, np.int32)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if (self.indices < 0).any():
            x = tf.concat([x, tf.zeros_like(x[..., :1])], -1)
        return tf.gather(x, self.indices % x.shape[-1], axis=x.shape.rank - 1)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((*x.shape[:-1], *self.indices.shape), x.dtype)

    def get_config(self) -> Config:
        """As a list, a long table would make each copy of the model slow."""
        steps = np.diff(self.indices.ravel(), prepend=0).astype("<i4")
        packed = base64.b64encode(zlib.compress(steps.tobytes())).decode()
        return keras.layers.Layer.get_config(self) | {
            "indices": packed,
            "shape": self.indices.shape,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        packed, config = base64.b64decode(config["indices"]), dict(config)
        steps = np.frombuffer(zlib.decompressobj().decompress(packed, 4 * _MOST_INDICES), "<i4")
        config["indices"] = steps.cumsum().reshape(config.pop("shape"))
        return cls(**config)


@_register
class Windows(keras.layers.Layer):
    """Gives the steps that each window over time reads, as `[batch, windows, taps, ...]`."""

    def __init__(self, sliding: Sequence[int], fill: float = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sliding, self.fill = Sliding._make(sliding), fill

    def call(self, x: tf.Tensor) -> tf.Tensor:
        taps, dilation, stride, same, before, after = self.sliding
        if same:
            total = tf.maximum(self.sliding.reach - (tf.shape(x)[1] - 1) % stride, 0)
            before, after = total // 2, total - total // 2
        widths = [(0, 0), (before, after), *[(0, 0)] * (x.shape.rank - 2)]
        padded = tf.pad(x, widths, constant_values=tf.cast(self.fill, x.dtype))
        starts = tf.range(0, tf.maximum(tf.shape(padded)[1] - self.sliding.reach, 0), stride)
        return tf.gather(padded, starts[:, None] + dilation * tf.range(taps), axis=1)

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        count = x.shape[1] and len(self.sliding.places(x.shape[1]))
        return keras.KerasTensor((x.shape[0], count, self.sliding.taps, *x.shape[2:]), x.dtype)

    def get_config(self) -> Config:
        return super().get_config() | {"sliding": list(self.sliding), "fill": self.fill}


@_register
class Affine(keras.layers.Layer):
    """`x * scale + offset`, with weights of `shape`, which broadcasts to the last axes."""

    def __init__(self, shape: Sequence[int], scales: bool, shifts: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape, self.scales, self.shifts = tuple(shape), scales, shifts

    def build(self, input_shape: tuple[int, ...]) -> None:
        if self.shape[-1] > 1:  # A narrower copy has fewer features.
            self.shape = (*self.shape[:-1], input_shape[-1])
        flat = (math.prod(self.shape),)  # With two axes, a weight would count as a matrix.
        self.scale = self.add_weight(flat, "ones", name="scale") if self.scales else None
        self.offset = self.add_weight(flat, "zeros", name="offset") if self.shifts else None

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = x * tf.reshape(self.scale, self.shape) if self.scales else x
        return x + tf.reshape(self.offset, self.shape) if self.shifts else x

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> Config:
        own = {"shape": self.shape, "scales": self.scales, "shifts": self.shifts}
        return super().get_config() | own


@_register
class Constant(keras.layers.Layer):
    """Gives a weight of `shape` for each example of its input, or with `by_step` for each step."""

    def __init__(self, shape: Sequence[int], by_step: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape, self.by_step = tuple(shape), by_step
        self.values = self.add_weight((math.prod(shape),), "zeros", name="values")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        leading = keras.ops.shape(x)[: 1 + self.by_step]
        return tf.broadcast_to(tf.reshape(self.values, self.shape), (*leading, *self.shape))

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape[: 1 + self.by_step], *self.shape)

    def get_config(self) -> Config:
        return super().get_config() | {"shape": self.shape, "by_step": self.by_step}
