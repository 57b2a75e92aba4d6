"""The compressed counterpart of `keras.layers.Embedding`."""

from typing import Any, Self

import keras
import tensorflow as tf

from compressproj.backend import einsum
from compressproj.compat import symbolic
from compressproj.core.shapes import Shape
from compressproj.core.theta import cast
from compressproj.layers import watching
from compressproj.layers.counterparts import shared_config
from compressproj.layers.lora import AdaptableLayer, adapter_config
from compressproj.layers.options import (
    Config,
    ConstraintLike,
    InitializerLike,
    RegularizerLike,
    WeightOptions,
)
from compressproj.structures import Dense
from compressproj.structures.matrices import Held, Matrix, Structures

_OPTIONS = ("input_dim", "output_dim", "mask_zero", "reversible")


@keras.saving.register_keras_serializable("compressproj")
class EmbeddingLayer(AdaptableLayer):
    """Rows of a matrix by index. With `reverse=True`, the logits of a softmax tied to it.

    A `reversible` one hands on the mask of `mask_zero` as Keras' `ReversibleEmbedding` does: with
    the rows, and never with the logits.
    """

    MATRIX = "embeddings"

    # The options of a ReversibleEmbedding for which this layer stands in.
    tie_weights, reverse_dtype, logit_soft_cap = True, None, None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        structure: Structures = Dense(),
        *,
        mask_zero: bool = False,
        reversible: bool = False,
        embeddings_initializer: InitializerLike = "uniform",
        embeddings_regularizer: RegularizerLike = None,
        embeddings_constraint: ConstraintLike = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(structure, **kwargs)
        self.input_dim, self.output_dim, self.mask_zero = input_dim, output_dim, mask_zero
        self._options = WeightOptions.get(
            embeddings_initializer, embeddings_regularizer, embeddings_constraint
        )
        self.__dict__.update(self._options.attributes("embeddings"))
        self.reversible, self.supports_masking, self.autocast = reversible, mask_zero, False
        self.add_matrix("embeddings", self._options)
        self.add_adapter_if_asked()
        self.built = True

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        if type(layer) is keras.layers.ReversibleEmbedding:
            return layer.tie_weights and not (layer.reverse_dtype or layer.logit_soft_cap)
        return type(layer) is keras.layers.Embedding

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Structures) -> Self:
        config = shared_config(layer, ["input_dim", "output_dim", "mask_zero"], ["embeddings"])
        reversible = type(layer) is keras.layers.ReversibleEmbedding
        return cls(structure=structure, reversible=reversible, **config, **adapter_config(layer))

    def resized_options(self, inputs: int, units: int) -> Config | None:
        return None if self.reversible else {"output_dim": units}

    @property
    def matrices(self) -> dict[str, Matrix]:
        return self.arrange({"embeddings": Shape(self.input_dim, self.output_dim)})

    def call(self, inputs: tf.Tensor, reverse: bool = False) -> tf.Tensor:
        if reverse:
            return self._logits(keras.ops.cast(inputs, self.compute_dtype))
        if isinstance(inputs, tf.RaggedTensor):
            rows = inputs.with_flat_values(self._rows(inputs.flat_values))
        else:
            rows = self._rows(keras.ops.convert_to_tensor(inputs, sparse=False))
        if self.reversible and self.mask_zero:
            return symbolic.with_mask(rows, keras.ops.not_equal(inputs, 0))
        return rows

    def compute_mask(self, inputs: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor | None:
        return keras.ops.not_equal(inputs, 0) if self.mask_zero and not self.reversible else None

    def compute_output_spec(self, inputs: tf.Tensor, reverse: bool = False) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape, reverse)
        ragged = isinstance(inputs, keras.KerasTensor) and inputs.ragged
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ragged)

    def compute_output_shape(
        self, input_shape: tuple[int | None, ...], reverse: bool = False
    ) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.input_dim) if reverse else (*input_shape, self.output_dim)

    def get_config(self) -> Config:
        config = {name: getattr(self, name) for name in _OPTIONS}
        return super().get_config() | config | self._options.config("embeddings")

    def _rows(self, ids: tf.Tensor) -> tf.Tensor:
        """As in Keras, a negative id counts from the end, and one outside the table is an error."""
        ids = ids if ids.dtype in (tf.int32, tf.int64) else tf.cast(ids, tf.int32)
        ids = tf.where(ids < 0, ids + self.input_dim, ids)
        if ids.dtype == tf.int64:  # A plain cast could wrap round into the table.
            ids = tf.saturate_cast(ids, tf.int32)
        if watching.is_watched(self):
            watching.show(self, "embeddings", ids[..., None], ids != 0 if self.mask_zero else None)
        theta = cast(self.tapped(self.theta, "embeddings"), self.variable_dtype)
        rows = Held(*self.matrices["embeddings"], theta).rows(ids, self.compute_path)
        if self.lora_enabled:
            a, b = self.adapter(self.theta, rows.dtype)
            rows += einsum.matmul(tf.gather(a, ids), b)
        return tf.cast(rows, self.compute_dtype)

    def _logits(self, x: tf.Tensor) -> tf.Tensor:
        if watching.is_watched(self):
            watching.show(self, "embeddings", x, None)
        structure, shape = self.matrices["embeddings"]
        theta = self.tapped(self.theta, "embeddings")
        logits = structure.input_gradient(theta, x, shape, self.compute_path)
        if self.lora_enabled:
            a, b = self.adapter(self.theta, x.dtype)
            logits += einsum.matmul(einsum.matmul(x, b, transposed=True), a, transposed=True)
        return logits
