"""Keras' initializer, regularizer and constraint of one weight, kept and saved together."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import tensorflow as tf

Config = dict[str, Any]  # what `get_config` gives

# As in Keras, each may be given by its name, by its config or as itself.
InitializerLike: TypeAlias = str | Config | keras.initializers.Initializer
RegularizerLike: TypeAlias = str | Config | keras.regularizers.Regularizer | None
ConstraintLike: TypeAlias = str | Config | keras.constraints.Constraint | None
ActivationLike: TypeAlias = str | Config | Callable[[tf.Tensor], tf.Tensor] | None


@dataclasses.dataclass(frozen=True)
class WeightOptions:
    initializer: keras.initializers.Initializer
    regularizer: keras.regularizers.Regularizer = None
    constraint: keras.constraints.Constraint = None

    @classmethod
    def get(
        cls, initializer: InitializerLike, regularizer: RegularizerLike, constraint: ConstraintLike
    ) -> "WeightOptions":
        return cls(
            keras.initializers.get(initializer),
            keras.regularizers.get(regularizer),
            keras.constraints.get(constraint),
        )

    def attributes(self, prefix: str) -> dict[str, Any]:
        """Under the names that a Keras layer has for them, such as "bias_regularizer"."""
        return {f"{prefix}_{kind}": value for kind, value in vars(self).items()}

    def config(self, prefix: str) -> Config:
        return {
            f"{prefix}_initializer": keras.initializers.serialize(self.initializer),
            f"{prefix}_regularizer": keras.regularizers.serialize(self.regularizer),
            f"{prefix}_constraint": keras.constraints.serialize(self.constraint),
        }


class OnMatrix(keras.regularizers.Regularizer):
    """Hangs on one variable, but penalises the matrix that the structure stands for."""

    def __init__(self, penalty: Callable[[], tf.Tensor]) -> None:
        self.penalty = penalty

    def __call__(self, _: tf.Tensor) -> tf.Tensor:
        return self.penalty()


class AsKerasHolds(keras.constraints.Constraint):
    """Shows a user's constraint the weight that it was written for, and not our variable."""

    def __init__(
        self,
        constraint: Callable[[tf.Tensor], tf.Tensor],
        there: Callable[[tf.Tensor], tf.Tensor],
        back: Callable[[tf.Tensor], tf.Tensor],
    ) -> None:
        self.constraint, self.there, self.back = constraint, there, back

    def __call__(self, w: tf.Tensor) -> tf.Tensor:
        return self.back(self.constraint(self.there(tf.convert_to_tensor(w))))
