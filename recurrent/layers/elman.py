"""The compressed counterpart of `keras.layers.SimpleRNN`."""

import keras

from recurrent.cells.elman import ElmanCell
from recurrent.layers.counterpart import Counterpart


@keras.saving.register_keras_serializable("compressproj")
class Elman(Counterpart):
    """`Elman` is the counterpart of `keras.layers.SimpleRNN` whose matrices can be compressed.

    The layer maps `[batch, time, features]` to `[batch, units]`, or with `return_sequences` to
    `[batch, time, units]`. It runs `ElmanCell`, and its state is `[h]`. The default activation is
    tanh, as in `SimpleRNN`, and not the cell's sigmoid.

    Args:
        units: The number of units.
        structure: The structure of all matrices, or a dict from a matrix's name to its structure.
            `ElmanCell` lists the names.
        **options: The options of `ElmanCell`, such as `activation`, and those of `RecurrentLayer`,
            such as `return_sequences`.

    Raises:
        ValueError: If a size or an option is out of range, or a structure does not fit its matrix.

    Examples:
        >>> x, stock, layer = tf.ones([2, 5, 4]), keras.layers.SimpleRNN(8), rc.Elman(8)
        >>> expected = stock(x)
        >>> layer.load_dense(*stock.get_weights())
        >>> np.allclose(layer(x), expected, atol=1e-2)
        True
    """

    CELL = ElmanCell
    DEFAULTS = {"activation": "tanh"}
    STOCK = (keras.layers.SimpleRNN, keras.layers.SimpleRNNCell)
