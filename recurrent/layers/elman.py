"""The compressed counterpart of `keras.layers.SimpleRNN`."""

from typing import Any

import keras

from compressproj.structures import Dense
from recurrent.cells.elman import ElmanCell
from recurrent.layers.base import RecurrentLayer, runs_cell


@keras.saving.register_keras_serializable("compressproj")
class Elman(RecurrentLayer):
    """`ElmanCell` over `[batch, time, features]`, with tanh by default.

    Arguments shared with `keras.layers.SimpleRNN` mean the same. With `input_dim` it builds at
    once.
    """

    def __init__(
        self, units: int, structure: Any = Dense(), *, input_dim: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(units, structure, **kwargs)
        self.add_weights(input_dim)

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        return runs_cell(layer, keras.layers.SimpleRNN, keras.layers.SimpleRNNCell)

    @property
    def state_size(self) -> list[int]:
        return [self.units]

    def make_cell(self, input_dim: int) -> ElmanCell:
        return ElmanCell(
            input_dim,
            self.units,
            self.structure,
            activation=self.activation,
            use_bias=self.use_bias,
        )

    def _foreign_kind(self) -> str:
        return "Elman"
