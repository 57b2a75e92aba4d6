"""The compressed counterpart of `keras.layers.LSTM`, and the LSTM that has no input."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from compressproj.core.theta import Arrays
from compressproj.core.values import whole_number
from compressproj.structures import Dense
from recurrent.cells.lstm import InputlessLSTMCell, LSTMCell
from recurrent.drivers.loop import Nest
from recurrent.layers import foreign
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

    def export_weights(self, system: str) -> Arrays:
        """The dense weights under the names, and in the gate order, of another system.

        `system` is "keras", "pytorch", "lingvo", "quagga" or "caffe2". Lingvo's cell must be given
        the same options as this layer. The others lack those, so `forget_gate_bias` is added to
        their bias, and a warning names any option that the weights cannot express.
        """
        kind, weights = self.foreign_kind(system), self._by_name()
        if system != "lingvo" and self.forget_gate_bias:
            weights["bias"] = weights.get("bias", 0) + self._forget_offsets()
        lost = {"cell_value_cap": None, "zoneout": 0, "output_nonlinearity": True}
        names = [name for name in lost if getattr(self, name) != lost[name]]
        if system != "lingvo" and names:
            warnings.warn(
                f"The LSTM of {system} has no {' or '.join(names)}, so it will give other outputs "
                f"than {self.name!r}; use cp.export to keep them.",
                stacklevel=2,
            )
        return foreign.export(kind, system, weights)

    def import_weights(self, system: str, weights: Mapping[str, ArrayLike]) -> None:
        """The inverse of `export_weights`, which fits the weights to a built layer's structure."""
        own = foreign.read(self.foreign_kind(system), system, weights, self._by_name())
        if system != "lingvo" and "bias" in own:
            own["bias"] = own["bias"] - self._forget_offsets()
        self.load_arrays(own)

    def _forget_offsets(self) -> np.ndarray:
        cell = self.make_cell()
        assert isinstance(cell, LSTMCell)
        offsets = [self.forget_gate_bias * (gate == "f") for gate in cell.gate_names]
        return np.repeat(np.array(offsets, np.float32), self.units)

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
