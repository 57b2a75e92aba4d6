"""The compressed counterpart of `keras.layers.GRU`."""

import keras

from recurrent.cells.gru import GRUCell
from recurrent.layers.counterpart import GatedCounterpart


@keras.saving.register_keras_serializable("compressproj")
class GRU(GatedCounterpart):
    """`GRU` is the counterpart of `keras.layers.GRU` whose matrices can be compressed.

    The layer maps `[batch, time, features]` to `[batch, units]`, or with `return_sequences` to
    `[batch, time, units]`. It runs `GRUCell`, and its state is `[h]`. The arguments that it shares
    with Keras' layer mean the same in both.

    Args:
        units: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure.
            `GRUCell` lists the names.
        use_cudnn: `"auto"` or False, which are accepted as in Keras. The layer never uses cuDNN, so
            True is an error at the first call.
        implementation: With 1, each gate has dropout masks of its own, as it has whenever there is
            `recurrent_dropout`. With 2, the gates otherwise share a mask.
        **options: The options of `GRUCell`, such as `reset_after`, and those of `RecurrentLayer`,
            such as `return_sequences`.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> layer = rc.GRU(8, {"recurrent_kernel": cp.Pruned(0.75)})
        >>> print(layer(tf.ones([2, 5, 4])).shape)
        (2, 8)
        >>> print(np.mean(layer.to_dense()[1] == 0))
        0.75
    """

    CELL = GRUCell
    STOCK = (keras.layers.GRU, keras.layers.GRUCell)
    KERAS_OPTIONS = ("recurrent_activation", "reset_after", "implementation")

    def foreign_kind(self, system: str) -> str:
        if system == "pytorch" and not self.reset_after:
            raise ValueError("PyTorch's GRU is the form with reset_after=True; use that.")
        return "GRU"
