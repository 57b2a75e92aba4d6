"""The layer for a user's own cell."""

from typing import Any

import keras

from compressproj.core import plugins
from compressproj.core.checks import one_of
from recurrent.cells.attention import AttentionLSTMCell
from recurrent.cells.base import Cell
from recurrent.layers.base import RecurrentLayer
from recurrent.layers.weights import cell_options


@keras.saving.register_keras_serializable("compressproj")
class RNN(RecurrentLayer):
    """`RNN` makes a Keras layer of a `Cell`, such as one of your own.

    The layer maps `[batch, time, features]` to `[batch, size]`, or with `return_sequences` to
    `[batch, time, size]`, where size is that of the state's first field. A saved model names the
    cell's class, so import that class before loading the model.

    Args:
        cell: The cell, whose sizes, structure and options the layer takes. The name of an imported
            cell class serves too, with `units` among the options.
        **options: The arguments of `RecurrentLayer`, and the cell's options. Both take precedence
            over the values in `cell`.

    Raises:
        ValueError: If `cell` is neither a `Cell` nor the name of an imported cell class, if it
            attends over a memory, for which there is `AttentionLSTM`, or if `RecurrentLayer`
            refuses an option.

    Examples:
        >>> layer = rc.RNN(rc.GRUCell(4, 8, cp.LowRank(2)), return_sequences=True)
        >>> print(layer(tf.ones([2, 5, 4])).shape)
        (2, 5, 8)
    """

    def __init__(self, cell: Cell | str, **options: Any) -> None:
        if isinstance(cell, str):
            known = {kind.__name__: kind for kind in plugins.subclasses(Cell)}  # type: ignore[type-abstract]
            kind = known[one_of("cell (is its module imported?)", cell, known)]
        elif isinstance(cell, Cell):
            kind = type(cell)
            own = {
                name: getattr(cell, name)
                for name in ["input_dim", "structure", *cell_options(kind)]
            }
            options = own | {"units": cell.hidden_dim} | options
        else:
            raise ValueError(f"RNN needs an rc.Cell, got {cell!r}.")
        if issubclass(kind, AttentionLSTMCell) and type(self).call is RNN.call:
            raise ValueError(
                f"RNN has no memory for {kind.__name__} to attend over; use rc.AttentionLSTM, or "
                "rc.unroll with constants=cell.attend(theta, memory)."
            )
        self.__dict__["CELL"] = kind
        super().__init__(**options)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"cell": self.CELL.__name__}
