"""The layers of the multiplicative cells."""

import keras

from recurrent.cells.multiplicative import MultiplicativeLSTMCell, MultiplicativeRNNCell
from recurrent.layers.base import RecurrentLayer
from recurrent.layers.gated import GatedLayer


@keras.saving.register_keras_serializable("compressproj")
class MultiplicativeRNN(RecurrentLayer):
    """`MultiplicativeRNNCell` over `[batch, time, features]`."""

    CELL = MultiplicativeRNNCell


@keras.saving.register_keras_serializable("compressproj")
class MultiplicativeLSTM(GatedLayer):
    """`MultiplicativeLSTMCell` over `[batch, time, features]`. Its state is `[h, c]`."""

    CELL = MultiplicativeLSTMCell
