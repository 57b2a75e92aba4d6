"""The compressed counterpart of `keras.layers.LSTM`, and the LSTM that has no input."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.core.checks import whole_number
from compressproj.core.nests import Nest
from compressproj.structures import Dense
from compressproj.structures.matrices import Structures
from recurrent.cells.lstm import InputlessLSTMCell, LSTMCell
from recurrent.layers.base import Outputs, Sizes
from recurrent.layers.counterpart import GatedCounterpart
from recurrent.layers.gated import GatedLayer
from recurrent.layers.weights import IdleOptions

_FOR_SEQUENCES = ("stateful", "dropout", "input_dim", "go_backwards", "zero_output_for_mask")


@keras.saving.register_keras_serializable("compressproj")
class LSTM(GatedLayer, GatedCounterpart):
    """`LSTM` is the counterpart of `keras.layers.LSTM` whose matrices can be compressed.

    The layer maps `[batch, time, features]` to `[batch, units]`, or with `return_sequences` to
    `[batch, time, units]`. It runs `LSTMCell`, and its state is `[h, c]`. The arguments that it
    shares with Keras' layer mean the same in both.

    With `projection`, h and the outputs have that size in place of `units`. The projection's matrix
    has the layer's structure, and the kernel's initialiser, regulariser and constraint.

    Args:
        units: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure.
            `LSTMCell` lists the names.
        unit_forget_bias: Whether the forget gate's bias starts at 1, as in Keras.
        use_cudnn: `"auto"` or False, which are accepted as in Keras. The layer never uses cuDNN, so
            True is an error at the first call.
        implementation: With 1, each gate has dropout masks of its own, as it has whenever there is
            `recurrent_dropout`. With 2, the gates otherwise share a mask.
        **options: The options of `LSTMCell`, such as `projection` and `layer_norm`, and those of
            `RecurrentLayer`, such as `return_sequences`.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> layer = rc.LSTM(8, cp.BlockDiagonal(2), return_sequences=True)
        >>> print(layer(tf.ones([2, 5, 4])).shape)
        (2, 5, 8)
        >>> sorted(layer.export_weights("pytorch"))
        ['bias_hh_l0', 'bias_ih_l0', 'weight_hh_l0', 'weight_ih_l0']
    """

    CELL = LSTMCell
    STOCK = (keras.layers.LSTM, keras.layers.LSTMCell)
    KERAS_OPTIONS = ("recurrent_activation", "unit_forget_bias", "implementation")

    def bias_offsets(self, system: str) -> np.ndarray | None:
        if system == "lingvo" or not self.forget_gate_bias:
            return None
        gates = "fgo" if self.coupled_gates else "ifgo"
        offsets = [self.forget_gate_bias * (gate == "f") for gate in gates]
        return np.repeat(np.array(offsets, np.float32), self.units)

    def foreign_kind(self, system: str) -> str:
        if self.layer_norm:
            raise ValueError(f"The LSTM of {system} has no layer_norm; use to_dense.")
        return "coupled LSTM" if self.coupled_gates else "LSTM"


@keras.saving.register_keras_serializable("compressproj")
class InputlessLSTM(GatedLayer):
    """`InputlessLSTM` is an LSTM layer that runs on from a state for a fixed number of steps.

    The layer's input is the state `[h, c]`, a list of two `[batch, units]` tensors. The result is
    `[batch, units]`, or with `return_sequences` `[batch, steps, units]`. With `projection`, h and
    the outputs have that size in place of `units`.

    Args:
        units: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure.
            `InputlessLSTMCell` lists the names.
        steps: The number of steps to run.
        unit_forget_bias: Whether the forget gate's bias starts at 1, as in Keras.
        **options: The options of `InputlessLSTMCell`, such as `projection`, and those of
            `RecurrentLayer`, such as `return_sequences`.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.
            Also if an option for the input sequence is set, such as `dropout` or `go_backwards`.

    Examples:
        >>> layer = rc.InputlessLSTM(8, steps=5, return_sequences=True)
        >>> print(layer([tf.ones([2, 8]), tf.zeros([2, 8])]).shape)
        (2, 5, 8)
    """

    CELL = InputlessLSTMCell

    def __init__(
        self, units: int, structure: Structures = Dense(), *, steps: int, **options: Any
    ) -> None:
        if names := [name for name in _FOR_SEQUENCES if options.get(name)]:
            message = (
                f"InputlessLSTM reads no sequence, so takes no {' or '.join(names)}; remove it."
            )
            raise IdleOptions(message, names)
        options["input_dim"] = 0
        super().__init__(units, structure, **options)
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
