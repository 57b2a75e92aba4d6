"""One weight of another layer, held in a structure."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from compressproj.core.shapes import Patch, Shape
from compressproj.layers.base import StructuredLayer
from compressproj.layers.options import (
    Config,
    ConstraintLike,
    InitializerLike,
    RegularizerLike,
    WeightOptions,
)
from compressproj.structures import Structure
from compressproj.structures.matrices import Matrix


@keras.saving.register_keras_serializable("compressproj")
class Weight(StructuredLayer):
    """Stands in for the variable `name`, as a matrix whose outputs are the last axis.

    Its holder reads it as a dense tensor, so it saves bytes but no time.
    """

    def __init__(
        self,
        shape: Sequence[int],
        structure: Structure | str,
        *,
        groups: int = 1,
        patch: Sequence[Any] | None = None,
        kernel_initializer: InitializerLike = "glorot_uniform",
        kernel_regularizer: RegularizerLike = None,
        kernel_constraint: ConstraintLike = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(structure, **kwargs)
        self.shape, self.groups = tuple(shape), groups
        self.patch = None if patch is None else Patch(tuple(patch[0]), patch[1])
        self._kernel = WeightOptions.get(kernel_initializer, kernel_regularizer, kernel_constraint)
        self.add_matrix(self.name, self._kernel)
        self.built = True

    @classmethod
    def of(cls, variable: keras.Variable, structure: Structure, shape: Shape) -> "Weight":
        return cls(
            variable.shape,
            structure,
            groups=shape.groups,
            patch=shape.patch,
            kernel_regularizer=variable.regularizer,
            kernel_constraint=variable.constraint,
            name=variable.name,
            dtype=variable.dtype,
            trainable=variable.trainable,
        )

    @property
    def matrices(self) -> dict[str, Matrix]:
        shape = Shape(math.prod(self.shape[:-1]), self.shape[-1], self.groups, patch=self.patch)
        return self.arrange({self.name: shape})

    def call(self) -> tf.Tensor:
        structure, shape = self.matrices[self.name]
        theta = self.autocast_theta(self.tapped(self.theta, self.name), self.name)
        return self.as_keras_holds(structure.to_dense(theta, shape))

    def as_keras_holds(self, matrix: tf.Tensor) -> tf.Tensor:
        return tf.reshape(matrix, self.shape)

    def as_matrix(self, weight: tf.Tensor) -> tf.Tensor:
        return tf.reshape(weight, [-1, self.shape[-1]])

    def get_config(self) -> Config:
        config = {"shape": self.shape, "groups": self.groups}
        config |= {"patch": [list(self.patch.size), self.patch.layout]} if self.patch else {}
        return super().get_config() | config | self._kernel.config("kernel")
