"""The layer for a user's own cell."""

from typing import Any

import keras

from compressproj.core import plugins
from compressproj.core.values import one_of
from recurrent.cells.base import Cell
from recurrent.layers.base import RecurrentLayer
from recurrent.layers.weights import cell_options


@keras.saving.register_keras_serializable("compressproj")
class RNN(RecurrentLayer):
    """Runs any `Cell` over `[batch, time, features]`.

    A saved model names the cell's class, so import that before loading.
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
        self.__dict__["CELL"] = kind
        super().__init__(**options)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"cell": self.CELL.__name__}
