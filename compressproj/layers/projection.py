"""The compressed counterpart of `keras.layers.Dense`."""

from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from compressproj.backend import einsum
from compressproj.compat import symbolic
from compressproj.core.checks import whole_number
from compressproj.core.shapes import Shape
from compressproj.core.theta import TensorLike, Theta, cast
from compressproj.layers import watching
from compressproj.layers.counterparts import shared_config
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
    """This layer is a `keras.layers.Dense` whose matrix can have any structure.

    The layer computes `y = activation(x W + bias)` on the last axis, so that an input of shape
    `[..., input_dim]` gives an output of shape `[..., output_dim]`. The input may also be ragged or
    sparse. Arguments shared with `keras.layers.Dense` mean the same here.

    Args:
        output_dim: The size of the output's last axis, which Keras calls `units`.
        structure: The structure of `W`, or its text such as `"LowRank(8)"`.
        input_dim: The size of the input's last axis. If it is given, the layer makes its weights
            at once, and otherwise at its first call.
        activation: The activation, as a name or a function. None applies none.
        use_bias: Whether the layer has a bias.
        path: How the product is computed. `"native"` uses compressproj's compiled CPU kernels,
            `"einsum"` uses TensorFlow's built-in ops, and `"reference"` multiplies by the dense
            matrix. `"auto"` takes the native path on a CPU where it can run, and else the einsum
            path.
        kernel_initializer: The initializer of `W`. A random one with a mean of zero sets the
            scale of the structure's weights. Any other gives a matrix that the structure is
            fitted to.
        bias_initializer: The initializer of the bias.
        kernel_regularizer: A regularizer, which penalises the dense matrix `W`.
        bias_regularizer: A regularizer for the bias.
        kernel_constraint: A constraint on `W`. It needs a structure that stores the whole matrix
            as one variable, such as `Dense` or `Pruned`.
        bias_constraint: A constraint on the bias.
        **kwargs: Arguments of every Keras layer, such as `name` and `dtype`, and `lora_rank` and
            `lora_alpha` for a low-rank adapter (LoRA).

    Raises:
        ValueError: If a size is not a positive whole number, or `path` is unknown. Also, when the
            weights are made, if the structure does not fit the sizes or the constraint.
        RuntimeError: If Keras' backend is not TensorFlow.

    Examples:
        >>> layer = cp.ProjectionLayer(8, cp.LowRank(2), input_dim=6, activation="relu")
        >>> layer(np.ones((3, 5, 6), "float32")).shape
        TensorShape([3, 5, 8])
        >>> {key: tuple(variable.shape) for key, variable in layer.theta.items()}
        {'kernel/u': (6, 2), 'kernel/v': (2, 8), 'bias': (8,)}
        >>> layer.to_dense().shape
        TensorShape([6, 8])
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
            watching.show(self, "kernel", self.multiplied(x), symbolic.mask_of(inputs))
        return self.fprop(self.theta, inputs)

    def multiplied(self, x: tf.Tensor) -> tf.Tensor:
        """The `[..., input_dim]` that the matrix multiplies when the layer is given `x`."""
        return x

    def fprop(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        """Computes the layer's output from the given weights, without reading its own variables.

        Args:
            theta: The weights, as a dict with the keys and shapes of the layer's own `theta`.
            x: The input, of shape `[..., input_dim]`.

        Returns:
            The output, of shape `[..., output_dim]`.
        """
        if isinstance(x, tf.RaggedTensor):
            return x.with_flat_values(self.fprop(theta, x.flat_values))
        return self.activation(self.linear(theta, keras.ops.cast(x, self.compute_dtype)))

    def linear(self, theta: Theta, x: tf.Tensor) -> tf.Tensor:
        """The output before its activation."""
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
        """Returns the dense matrix `W` that the layer's weights stand for.

        Returns:
            A tensor of shape `[input_dim, output_dim]`, with any LoRA adapter added to it.

        Raises:
            ValueError: If the layer has no weights yet.
        """
        return self.as_matrix(self.keras_weight("kernel"))

    def load_dense(self, kernel: TensorLike, bias: TensorLike | None = None) -> None:
        """Sets the layer's weights to the closest to a dense matrix that its structure can hold.

        A layer that has no weights yet is built first, for the size of `kernel`.

        Args:
            kernel: The matrix, of shape `[input_dim, output_dim]`.
            bias: The bias, of shape `[output_dim]`. With None, the layer keeps its own bias.

        Raises:
            ValueError: If a shape does not fit, or a bias is given to a layer without one. No
                weight is then set.
        """
        if not self.built and len(np.shape(kernel)) == 2:
            self.build((None, np.shape(kernel)[0]))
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
            return einsum.matmul(_sparse_times(x, lambda ids: tf.gather(a, ids)), b)
        return einsum.matmul(einsum.matmul(x, a), b)


def _sparse_times(x: tf.SparseTensor, rows: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """`x W`, from only those `rows` of W for which `x` has an entry."""
    terms = rows(tf.cast(x.indices[:, -1], tf.int32)) * x.values[:, None]
    sizes = tf.concat([x.dense_shape[:-1], terms.shape[-1:]], 0)
    y = tf.scatter_nd(x.indices[:, :-1], terms, sizes)  # It adds up the terms of one row.
    y.set_shape([*x.shape[:-1], terms.shape[-1]])
    return y
