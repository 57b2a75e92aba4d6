"""Keras' initializer, regularizer and constraint of one weight, kept and saved together."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class WeightOptions:
    initializer: Any
    regularizer: Any = None
    constraint: Any = None

    @classmethod
    def get(cls, initializer: Any, regularizer: Any, constraint: Any) -> "WeightOptions":
        """Accepts what Keras does: names, configs and objects."""
        return cls(
            keras.initializers.get(initializer),
            keras.regularizers.get(regularizer),
            keras.constraints.get(constraint),
        )

    def attributes(self, prefix: str) -> dict[str, Any]:
        """Under the names that a Keras layer has for them, such as "bias_regularizer"."""
        return {f"{prefix}_{kind}": value for kind, value in vars(self).items()}

    def config(self, prefix: str) -> dict[str, Any]:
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
