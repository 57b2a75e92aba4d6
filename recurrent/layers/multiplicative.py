"""The layers of the multiplicative cells."""

import keras

from recurrent.cells.multiplicative import MultiplicativeLSTMCell, MultiplicativeRNNCell
from recurrent.layers.base import RecurrentLayer
from recurrent.layers.gated import GatedLayer


@keras.saving.register_keras_serializable("compressproj")
class MultiplicativeRNN(RecurrentLayer):
    """`MultiplicativeRNN` is the Keras layer that runs `MultiplicativeRNNCell` over a sequence.

    The layer maps `[batch, time, features]` to `[batch, units]`, or with `return_sequences` to
    `[batch, time, units]`. Its state is `[h]`. `bias_initializer`, `bias_regularizer` and
    `bias_constraint` apply to `a_bias`. `m_bias` is a factor, which starts at 1.

    Args:
        units: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure.
            `MultiplicativeRNNCell` lists the names.
        **options: The options of `MultiplicativeRNNCell`, such as `internal_steps`, and those of
            `RecurrentLayer`, such as `return_sequences`.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.
            Also if `recurrent_dropout` is set, since the cell has no `recurrent_kernel`.

    Examples:
        >>> layer = rc.MultiplicativeRNN(8, cp.BlockDiagonal(2), internal_steps=3)
        >>> print(layer(tf.ones([2, 5, 4])).shape)
        (2, 8)
    """

    CELL = MultiplicativeRNNCell


@keras.saving.register_keras_serializable("compressproj")
class MultiplicativeLSTM(GatedLayer):
    """`MultiplicativeLSTM` is the Keras layer that runs `MultiplicativeLSTMCell` over a sequence.

    The layer maps `[batch, time, features]` to `[batch, units]`, or with `return_sequences` to
    `[batch, time, units]`. Its state is `[h, c]`.

    Args:
        units: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure.
            `MultiplicativeLSTMCell` lists the names.
        unit_forget_bias: Whether the forget gate's bias starts at 1, as in Keras.
        **options: The options of `MultiplicativeLSTMCell`, such as `internal_steps`, and those of
            `RecurrentLayer`, such as `return_sequences`.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> layer = rc.MultiplicativeLSTM(8, cp.Pruned(0.5), return_sequences=True)
        >>> print(layer(tf.ones([2, 5, 4])).shape)
        (2, 5, 8)
    """

    CELL = MultiplicativeLSTMCell
