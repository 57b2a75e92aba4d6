"""The compressed counterpart of `keras.layers.EinsumDense`, from which attention is built."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from compressproj.backend import einsum
from compressproj.core.theta import Theta
from compressproj.layers.counterparts import shared_config
from compressproj.layers.lora import adapter_config
from compressproj.layers.options import AsKerasHolds, Config
from compressproj.layers.projection import ProjectionLayer
from compressproj.structures.matrices import Structures

_OPTIONS = ("input_sizes", "output_sizes", "order", "input_rank")


class Contraction(NamedTuple):
    """An equation that is one matrix product on the last axes of its input."""

    summed: int  # the number of those axes
    order: tuple[int, ...]  # the kernel's axes: those summed, then those of the output

    @classmethod
    def find(cls, equation: str) -> "Contraction | None":
        given, kernel, result = equation.replace("->", ",").replace("...", "*").split(",")
        summed = "".join(letter for letter in given if letter in kernel)
        leading = given.removesuffix(summed)
        made = result.removeprefix(leading)
        fits = given == leading + summed and result == leading + made
        if not (fits and summed and made and sorted(summed + made) == sorted(set(kernel))):
            return None
        return cls(len(summed), tuple(map(kernel.index, summed + made)))

    def sizes(self, kernel: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The sizes of the axes that are summed, and of those that are made."""
        ordered = tuple(kernel[axis] for axis in self.order)
        return ordered[: self.summed], ordered[self.summed :]


@keras.saving.register_keras_serializable("compressproj")
class EinsumProjection(ProjectionLayer):
    """A projection from the last axes `input_sizes` to the last axes `output_sizes`.

    `order` says where Keras' kernel has those axes, if not one after the other. `input_rank` is the
    only rank that the input may have, if there is one.
    """

    def __init__(
        self,
        input_sizes: Sequence[int],
        output_sizes: Sequence[int],
        structure: Structures,
        *,
        order: Sequence[int] | None = None,
        input_rank: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(math.prod(output_sizes), structure, **kwargs)
        self.input_sizes, self.output_sizes = tuple(input_sizes), tuple(output_sizes)
        self.order = tuple(order or range(len(input_sizes) + len(output_sizes)))
        self.build((None, math.prod(input_sizes)))
        self.input_rank = input_rank
        last_axes = dict(enumerate(input_sizes, -len(input_sizes)))
        self.input_spec = keras.InputSpec(
            ndim=input_rank, min_ndim=len(input_sizes), axes=last_axes
        )
        self.supports_masking = False  # As in Keras.
        if self.use_bias and self.bias_constraint:
            self.theta["bias"].constraint = AsKerasHolds(
                self.bias_constraint,
                lambda bias: tf.reshape(bias, self.output_sizes),
                lambda bias: tf.reshape(bias, [-1]),
            )

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        found = type(layer) is keras.layers.EinsumDense and Contraction.find(layer.equation)
        if not found or not layer.built:
            return False
        outputs = found.sizes(layer.kernel.shape)[1]
        return layer.bias is None or tuple(layer.bias.shape) == outputs

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Structures) -> Self:
        config = shared_config(layer, ["activation"], ["kernel", "bias"])
        config |= adapter_config(layer) | {"order": _contraction(layer).order}
        config["input_rank"] = layer.input_spec and layer.input_spec.ndim
        inputs, outputs = _contraction(layer).sizes(layer.kernel.shape)
        return cls(inputs, outputs, structure, use_bias=layer.bias is not None, **config)

    @classmethod
    def matrix_of(cls, layer: keras.layers.Layer, weight: np.ndarray) -> np.ndarray:
        contraction = _contraction(layer)
        return weight.transpose(contraction.order).reshape(
            [math.prod(sizes) for sizes in contraction.sizes(weight.shape)]
        )

    @property
    def keras_shape(self) -> tuple[int, ...]:
        sizes = self.input_sizes + self.output_sizes
        return tuple(sizes[axis] for axis in np.argsort(self.order))

    def as_keras_holds(self, matrix: tf.Tensor) -> tf.Tensor:
        ordered = tf.reshape(matrix, self.input_sizes + self.output_sizes)
        return tf.transpose(ordered, np.argsort(self.order))

    def as_matrix(self, weight: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.transpose(weight, self.order), [self.input_dim, self.output_dim])

    def adapted(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        change = tf.tensordot(*self.adapter(theta, x.dtype), 1)
        return einsum.matmul(x, self.as_matrix(change))

    def multiplied(self, x: tf.Tensor) -> tf.Tensor:
        return einsum.reshape_last(x, len(self.input_sizes), [math.prod(self.input_sizes)])

    def linear(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        x = self.multiplied(keras.ops.convert_to_tensor(x, sparse=False))
        return einsum.reshape_last(super().linear(theta, x), 1, self.output_sizes)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[: -len(self.input_sizes)], *self.output_sizes)

    def get_config(self) -> Config:
        config = super().get_config()
        del config["input_dim"], config["output_dim"]
        return config | {name: getattr(self, name) for name in _OPTIONS}


def _contraction(layer: keras.layers.Layer) -> Any:
    return Contraction.find(layer.equation)
