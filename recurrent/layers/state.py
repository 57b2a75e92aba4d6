"""What a stateful layer carries from one call to the next."""

from collections.abc import MutableMapping

import keras
import numpy as np
from numpy.typing import ArrayLike

from compressproj.compat.weights import add_checkpointed_weight


class CarriedState(keras.layers.Layer):
    """One variable for each field of the state. They are saved with the model.

    As in Keras they are no `weights`, so weights can move between models of any batch size.
    """

    def __init__(self, batch: int, sizes: list[int], dtype: str) -> None:
        super().__init__(name="state", dtype=dtype)
        for index, size in enumerate(sizes):
            options = {"shape": (batch, size), "initializer": "zeros", "trainable": False}
            add_checkpointed_weight(self, str(index), **options)
        self.built = True

    @property
    def weights(self) -> list[keras.Variable]:
        return []

    def save_own_variables(self, store: MutableMapping[str, ArrayLike]) -> None:
        for index, field in enumerate(self.variables):
            store[str(index)] = field

    def load_own_variables(self, store: MutableMapping[str, ArrayLike]) -> None:
        """A state that was saved for another batch size cannot go on, so this one starts anew."""
        for index, field in enumerate(self.variables):
            stored = np.asarray(store[str(index)]) if str(index) in store.keys() else None  # noqa: SIM118
            fits = stored is not None and stored.shape == tuple(field.shape)
            field.assign(stored if fits else np.zeros(field.shape))
