"""The compressed counterpart of `keras.layers.Embedding`."""

from typing import Any

import keras
import tensorflow as tf

from compressproj.layers.base import StructuredLayer, shared_config
from compressproj.layers.options import WeightOptions
from compressproj.matrices import Matrix
from compressproj.structures import Dense, Shape
from compressproj.structures.base import cast


@keras.saving.register_keras_serializable("compressproj")
class EmbeddingLayer(StructuredLayer):
    """Rows of a matrix by index. With `reverse=True`, the logits of a softmax tied to it."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        structure: Any = Dense(),
        *,
        mask_zero: bool = False,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(structure, **kwargs)
        self.input_dim, self.output_dim, self.mask_zero = input_dim, output_dim, mask_zero
        self._options = WeightOptions.get(
            embeddings_initializer, embeddings_regularizer, embeddings_constraint
        )
        self.supports_masking, self.autocast = mask_zero, False
        self.add_matrix("embeddings", self._options)
        self.built = True

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        if type(layer) is getattr(keras.layers, "ReversibleEmbedding", None):
            return layer.tie_weights and not (layer.reverse_dtype or layer.logit_soft_cap)
        return type(layer) is keras.layers.Embedding

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Any) -> Any:
        config = shared_config(layer, ["input_dim", "output_dim", "mask_zero"], ["embeddings"])
        return cls(structure=structure, **config)

    @property
    def matrices(self) -> dict[str, Matrix]:
        return self.arrange({"embeddings": Shape(self.input_dim, self.output_dim)})

    def call(self, inputs: tf.Tensor, reverse: bool = False) -> tf.Tensor:
        structure, shape = self.matrices["embeddings"]
        theta = self.tapped(self.theta, "embeddings")
        if reverse:
            x = tf.cast(inputs, self.compute_dtype)
            return structure.input_gradient(theta, x, shape, self.compute_path)
        rows = structure.lookup(cast(theta, self.variable_dtype), tf.cast(inputs, tf.int32), shape)
        return tf.cast(rows, self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return keras.ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_spec(self, inputs: Any, reverse: bool = False) -> keras.KerasTensor:
        shape = (
            (*inputs.shape[:-1], self.input_dim) if reverse else (*inputs.shape, self.output_dim)
        )
        return keras.KerasTensor(shape, self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape, self.output_dim)

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in ("input_dim", "output_dim", "mask_zero")}
        return super().get_config() | config | self._options.config("embeddings")
