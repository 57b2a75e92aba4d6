"""The compressed counterpart of `keras.layers.LSTM`, and the LSTM that has no input."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from compressproj.core.values import whole_number
from compressproj.structures import Dense
from recurrent.cells.lstm import InputlessLSTMCell, LSTMCell
from recurrent.drivers.loop import Nest
from recurrent.layers.base import Outputs, Sizes
from recurrent.layers.counterpart import GatedCounterpart
from recurrent.layers.gated import GatedLayer
from recurrent.layers.weights import Structures


@keras.saving.register_keras_serializable("compressproj")
class LSTM(GatedLayer, GatedCounterpart):
    """`LSTMCell` over `[batch, time, features]`. Its state is `[h, c]`.

    With `projection`, h and the outputs have that size; the matrix has the layer's structure, and
    the kernel's initializer, regularizer and constraint.
    """

    CELL = LSTMCell
    STOCK = (keras.layers.LSTM, keras.layers.LSTMCell)
    KERAS_OPTIONS = ("recurrent_activation", "unit_forget_bias", "implementation")

    def foreign_kind(self, system: str) -> str:
        if self.layer_norm:
            raise ValueError(f"The LSTM of {system} has no layer_norm; use to_dense.")
        return "coupled LSTM" if self.coupled_gates else "LSTM"


@keras.saving.register_keras_serializable("compressproj")
class InputlessLSTM(GatedLayer):
    """Runs `InputlessLSTMCell` for `steps` steps from the state `[h, c]`, which is its input."""

    CELL = InputlessLSTMCell

    def __init__(
        self, units: int, structure: Structures = Dense(), *, steps: int, **options: Any
    ) -> None:
        if options.get("stateful") or options.get("dropout") or options.pop("input_dim", 0):
            raise ValueError("InputlessLSTM takes no stateful, dropout or input_dim; remove it.")
        super().__init__(units, structure, input_dim=0, **options)
        self.steps = whole_number("steps", steps, minimum=0)

    def build(self, state_shape: Sequence[Sizes]) -> None:  # type: ignore[override]
        pass

    def call(self, state: Sequence[tf.Tensor], training: bool = False) -> Outputs:  # type: ignore[override]
        nothing = tf.zeros([tf.shape(state[0])[0], self.steps, 0])
        return super().call(nothing, state, None, training)

    def compute_output_shape(self, state_shape: Sequence[Sizes]) -> Nest:  # type: ignore[override]
        return super().compute_output_shape((state_shape[0][0], self.steps, 0))

    def compute_mask(self, *_: Nest) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"steps": self.steps}
