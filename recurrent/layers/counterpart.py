"""A recurrent layer that Keras and other systems have too."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import numpy as np

from compressproj.layers.base import shared_config
from recurrent.layers import foreign
from recurrent.layers.base import SEQUENCE_OPTIONS, RecurrentLayer

_KERAS_OPTIONS = ("units", "activation", "use_bias", "dropout", "recurrent_dropout", "seed")


class Counterpart(RecurrentLayer):
    """Arguments that it shares with Keras' layer mean the same."""

    STOCK: ClassVar[tuple[type, ...]] = ()  # Keras' layer, and its cell
    KERAS_OPTIONS: ClassVar[tuple[str, ...]] = ()  # those of that cell which not all cells have

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        if not cls.STOCK:
            return False
        return type(layer) in (cls.STOCK[0], keras.layers.RNN) and type(layer.cell) is cls.STOCK[1]

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Any) -> Any:
        weights = ["kernel", "recurrent", "bias"]
        config = shared_config(layer.cell, [*_KERAS_OPTIONS, *cls.KERAS_OPTIONS], weights)
        config |= shared_config(layer, SEQUENCE_OPTIONS, [])
        return cls(structure=structure, input_dim=layer.cell.kernel.shape[0], **config)

    def export_weights(self, system: str) -> dict[str, np.ndarray]:
        """The dense weights under the names, and in the gate order, of another system.

        `system` is "keras" or "pytorch", and for an LSTM also "lingvo", "quagga" or "caffe2".
        """
        return foreign.export(self.foreign_kind(system), system, self._by_name())

    def import_weights(self, system: str, weights: Mapping[str, Any]) -> None:
        """The inverse of `export_weights`, for a built layer. Takes the closest that fit."""
        self.load_arrays(foreign.read(self.foreign_kind(system), system, weights, self._by_name()))

    def foreign_kind(self, system: str) -> str:
        return "Elman"

    def _by_name(self) -> dict[str, np.ndarray]:
        return dict(zip(self.dense_names(), map(np.asarray, self.to_dense()), strict=True))
