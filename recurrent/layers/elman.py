"""The compressed counterpart of `keras.layers.SimpleRNN`."""

import keras

from recurrent.cells.elman import ElmanCell
from recurrent.layers.counterpart import Counterpart


@keras.saving.register_keras_serializable("compressproj")
class Elman(Counterpart):
    """`ElmanCell` over `[batch, time, features]`, with tanh by default, as `SimpleRNN` has."""

    CELL = ElmanCell
    DEFAULTS = {"activation": "tanh"}
    STOCK = (keras.layers.SimpleRNN, keras.layers.SimpleRNNCell)
