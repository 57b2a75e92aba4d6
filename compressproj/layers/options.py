"""Keras' initializer, regularizer and constraint of one weight, kept and saved together."""

import dataclasses
from typing import Any

import keras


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

    def config(self, prefix: str) -> dict[str, Any]:
        return {
            f"{prefix}_initializer": keras.initializers.serialize(self.initializer),
            f"{prefix}_regularizer": keras.regularizers.serialize(self.regularizer),
            f"{prefix}_constraint": keras.constraints.serialize(self.constraint),
        }
