"""`LocallyConnected1D` and `LocallyConnected2D`, which tfmot prunes and Keras 3 has dropped."""

import functools
import math
from typing import Any

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf

from compressproj.importers.tf_keras.layers.functions import Activation, register
from compressproj.importers.tf_keras.layers.tensors import Sizes
from compressproj.layers.options import WeightOptions

_OPTIONS = ("filters", "kernel_size", "strides", "padding", "data_format", "implementation")


@register
class LocallyConnected(keras.layers.Layer):
    """A convolution with other weights at each place. `kernel_size` gives the rank.

    `implementation` says how the kernel is held: 1 as `[places, patch, filters]`, 2 as the whole
    matrix from the input to the output, and 3 as the entries of that matrix that are in use.
    """

    def __init__(self, *, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _OPTIONS}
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
        config = {name: getattr(self, name) for name in (*_OPTIONS, "use_bias")}
        config["activation"] = keras.activations.serialize(self.activation)
        weights = self._kernel.config("kernel") | self._bias.config("bias")
        return super().get_config() | config | weights

    def _reach(self, size: int, kernel: int, stride: int) -> np.ndarray:
        """Says which inputs each output reads along one axis, as flags `[outputs, inputs]`."""
        valid = self.padding == "valid"
        starts = np.arange(0, size - kernel + 1 if valid else size, stride)
        offsets = np.arange(size) - starts[:, None] + (0 if valid else kernel // 2)
        return (offsets >= 0) & (offsets < kernel)
