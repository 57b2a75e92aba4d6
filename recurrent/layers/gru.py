"""The compressed counterpart of `keras.layers.GRU`."""

import keras

from recurrent.cells.gru import GRUCell
from recurrent.layers.counterpart import GatedCounterpart


@keras.saving.register_keras_serializable("compressproj")
class GRU(GatedCounterpart):
    """`GRUCell` over `[batch, time, features]`."""

    CELL = GRUCell
    STOCK = (keras.layers.GRU, keras.layers.GRUCell)
    KERAS_OPTIONS = ("recurrent_activation", "reset_after", "implementation")

    def foreign_kind(self, system: str) -> str:
        if system == "pytorch" and not self.reset_after:
            raise ValueError("PyTorch's GRU is the form with reset_after=True; use that.")
        return "GRU"
