"""The compressed counterpart of `keras.layers.Dense`."""

from collections.abc import Callable
from typing import Any, Self

import keras
import tensorflow as tf

from compressproj.backend.einsum import dense_product
from compressproj.core.shapes import Shape
from compressproj.core.theta import TensorLike, Theta, cast
from compressproj.core.values import whole_number
from compressproj.layers import watching
from compressproj.layers.base import shared_config
from compressproj.layers.lora import AdaptableLayer, adapter_config
from compressproj.layers.options import (
    ActivationLike,
    Config,
    ConstraintLike,
    InitializerLike,
    RegularizerLike,
    WeightOptions,
)
from compressproj.structures import Dense
from compressproj.structures.matrices import Matrix, Structures


@keras.saving.register_keras_serializable("compressproj")
class ProjectionLayer(AdaptableLayer):
    """`y = activation(x W + bias)` on the last axis, with `W` in any structure.

    Arguments shared with `keras.layers.Dense` mean the same. With `input_dim` it builds at once.
    """

    def __init__(
        self,
        output_dim: int,
        structure: Structures = Dense(),
        *,
        input_dim: int | None = None,
        activation: ActivationLike = None,
        use_bias: bool = True,
        path: str = "auto",
        kernel_initializer: InitializerLike = "glorot_uniform",
        bias_initializer: InitializerLike = "zeros",
        kernel_regularizer: RegularizerLike = None,
        bias_regularizer: RegularizerLike = None,
        kernel_constraint: ConstraintLike = None,
        bias_constraint: ConstraintLike = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(structure, path=path, **kwargs)
        self.output_dim = whole_number("output_dim", output_dim)
        self.input_dim = input_dim
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        self._kernel = WeightOptions.get(kernel_initializer, kernel_regularizer, kernel_constraint)
        self._bias = WeightOptions.get(bias_initializer, bias_regularizer, bias_constraint)
        self.__dict__.update(self._kernel.attributes("kernel") | self._bias.attributes("bias"))
        if not use_bias:
            self.bias = None
        self.supports_masking = True
        if input_dim is not None:
            self.build((None, input_dim))

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        return type(layer) is keras.layers.Dense

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Structures) -> Self:
        config = shared_config(layer, ["activation", "use_bias"], ["kernel", "bias"])
        config |= adapter_config(layer)
        return cls(layer.units, structure, input_dim=layer.kernel.shape[0], **config)

    def resized_options(self, inputs: int, units: int) -> Config | None:
        sizes = {"input_dim": inputs, "output_dim": units}
        return sizes if type(self) is ProjectionLayer else None

    @property
    def units(self) -> int:
        return self.output_dim

    @property
    def matrices(self) -> dict[str, Matrix]:
        if self.input_dim is None:
            return {}
        return self.arrange({"kernel": Shape(self.input_dim, self.output_dim)})

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if self._theta:
            return
        self.input_dim = whole_number("input_dim", input_shape[-1])
        self.add_matrix("kernel", self._kernel)
        if self.use_bias:
            self.add_vector("bias", (self.output_dim,), self._bias)
        self.input_spec = keras.InputSpec(min_ndim=1, axes={-1: self.input_dim})
        self.add_adapter_if_asked()

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if watching.is_watched(self):
            x = inputs.flat_values if isinstance(inputs, tf.RaggedTensor) else inputs
            x = keras.ops.convert_to_tensor(x, self.compute_dtype, sparse=False)
            watching.show(self, "kernel", self.multiplied(x), getattr(inputs, "_keras_mask", None))
        return self.fprop(self.theta, inputs)

    def multiplied(self, x: tf.Tensor) -> tf.Tensor:
        """The `[..., input_dim]` that the matrix multiplies when the layer is given `x`."""
        return x

    def fprop(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        """The layer's output for the given `theta`; its own variables are not read."""
        if isinstance(x, tf.RaggedTensor):
            return x.with_flat_values(self.fprop(theta, x.flat_values))
        return self.activation(self.linear(theta, keras.ops.cast(x, self.compute_dtype)))

    def linear(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        structure, shape = self.matrices["kernel"]
        kernel = self.tapped(theta, "kernel")
        if isinstance(x, tf.SparseTensor):
            y = _sparse_times(x, lambda ids: structure.lookup(cast(kernel, x.dtype), ids, shape))
        else:
            y = structure.apply(kernel, x, shape, self.compute_path)
        if self.lora_enabled:
            y += self.adapted(theta, x)
        if self.use_bias:
            bias = tf.cast(tf.convert_to_tensor(theta["bias"]), y.dtype)
            y = tf.nn.bias_add(y, bias) if 2 <= y.shape.rank <= 5 else y + bias
        return y

    def to_dense(self) -> tf.Tensor:
        """The `[input_dim, output_dim]` matrix, with any LoRA adapter added."""
        return self.as_matrix(self.keras_weight("kernel"))

    def load_dense(self, kernel: TensorLike, bias: TensorLike | None = None) -> None:
        """Takes the closest weights that the structure can hold. Without `bias`, keeps its own."""
        if not self.built and len(getattr(kernel, "shape", ())) == 2:
            self.build((None, kernel.shape[0]))
        self.load_arrays({"kernel": kernel, "bias": bias})

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.output_dim)

    def get_config(self) -> Config:
        config = {
            "output_dim": self.output_dim,
            "input_dim": self.input_dim,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
        }
        options = self._kernel.config("kernel") | self._bias.config("bias")
        return super().get_config() | config | options

    def adapted(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        """What the LoRA adapter adds to the product."""
        a, b = self.adapter(theta, x.dtype)
        if isinstance(x, tf.SparseTensor):
            return dense_product(b, False)(_sparse_times(x, lambda ids: tf.gather(a, ids)))
        return dense_product(b, False)(dense_product(a, False)(x))


def _sparse_times(x: tf.SparseTensor, rows: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """`x W`, from only those `rows` of W for which `x` has an entry."""
    terms = rows(tf.cast(x.indices[:, -1], tf.int32)) * x.values[:, None]
    sizes = tf.concat([x.dense_shape[:-1], terms.shape[-1:]], 0)
    y = tf.scatter_nd(x.indices[:, :-1], terms, sizes)  # It adds up the terms of one row.
    y.set_shape([*x.shape[:-1], terms.shape[-1]])
    return y
