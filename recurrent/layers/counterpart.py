"""A recurrent layer that Keras and other systems have too."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import keras
import numpy as np
from numpy.typing import ArrayLike

from compressproj.core.theta import Arrays
from compressproj.layers.counterparts import shared_config
from compressproj.structures import Dense
from compressproj.structures.matrices import Structures
from recurrent.layers import foreign
from recurrent.layers.base import SEQUENCE_OPTIONS, Outputs, RecurrentLayer
from recurrent.layers.weights import cell_options

_KERAS_OPTIONS = ("units", "activation", "use_bias", "dropout", "recurrent_dropout", "seed")
_ONLY_IN_LINGVO = {"cell_value_cap": None, "zoneout": 0, "output_nonlinearity": True}  # when off


class Counterpart(RecurrentLayer):
    """The arguments that a counterpart shares with Keras' layer mean the same in both."""

    STOCK: ClassVar[tuple[type, ...]] = ()  # Keras' layer, and its cell
    KERAS_OPTIONS: ClassVar[tuple[str, ...]] = ()  # those of that cell which not all cells have

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        if not cls.STOCK:
            return False
        return type(layer) in (cls.STOCK[0], keras.layers.RNN) and type(layer.cell) is cls.STOCK[1]

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Structures) -> Self:
        weights = ["kernel", "recurrent", "bias"]
        config = shared_config(layer.cell, [*_KERAS_OPTIONS, *cls.KERAS_OPTIONS], weights)
        config |= shared_config(layer, SEQUENCE_OPTIONS, [])
        return cls(structure=structure, input_dim=layer.cell.kernel.shape[0], **config)

    def export_weights(self, system: str) -> Arrays:
        """Returns the dense weights under the names, and in the gate order, of another system.

        Lingvo's LSTM must be given the same options as this layer. The other systems lack those
        options, so `forget_gate_bias` is added to their bias, and a warning names any option that
        the weights cannot express.

        Args:
            system: `"keras"` or `"pytorch"`. An LSTM also takes `"lingvo"`, `"quagga"` or
                `"caffe2"`.

        Returns:
            A dict of NumPy arrays, in that system's layout.

        Raises:
            ValueError: If the layer has no weights yet, the system is unknown, or the system lacks
                this form of the cell, as PyTorch lacks a GRU with `reset_after=False`. No system
                has an LSTM with `layer_norm`.
        """
        kind, weights = self.foreign_kind(system), self._by_name()
        offsets = self.bias_offsets(system)
        if offsets is not None:
            weights["bias"] = weights.get("bias", 0) + offsets
        self._warn_of_lost_options(system)
        return foreign.export(kind, system, weights)

    def import_weights(self, system: str, weights: Mapping[str, ArrayLike]) -> None:
        """Loads the weights of another system, and fits them to the layer's structures.

        This method is the inverse of `export_weights`. The layer must be built. For a system other
        than Lingvo, an LSTM's `forget_gate_bias` is subtracted from the bias.

        Args:
            system: The system that the weights come from, as for `export_weights`.
            weights: The arrays by that system's names, with the shapes that `export_weights` gives.
                PyTorch's may be those of a cell, or of any one layer and direction.

        Raises:
            ValueError: If the names or shapes are not those expected, or `export_weights` would
                refuse the system.
        """
        own = foreign.read(self.foreign_kind(system), system, weights, self._by_name())
        offsets = self.bias_offsets(system)
        if offsets is not None and "bias" in own:
            own["bias"] = own["bias"] - offsets
        self.load_arrays(own)

    def bias_offsets(self, system: str) -> np.ndarray | None:
        """What this layer's options add to its bias, where `system` has no such options."""
        return None

    def foreign_kind(self, system: str) -> str:
        return "Elman"

    def _warn_of_lost_options(self, system: str) -> None:
        options = cell_options(self.CELL)
        possible: dict[str, list[object]] = {}  # the values that the system has for an option
        if system != "lingvo":
            possible = {name: [off] for name, off in _ONLY_IN_LINGVO.items()}
        if system != "keras":  # Only an Elman cell has a choice there, and only of these two.
            tanh, relu, sigmoid = map(keras.activations.get, ("tanh", "relu", "sigmoid"))
            possible["activation"] = [tanh] if "recurrent_activation" in options else [tanh, relu]
            possible["recurrent_activation"] = [sigmoid]
        names = [n for n in possible if n in options and getattr(self, n) not in possible[n]]
        if names:
            warnings.warn(
                f"The {type(self).__name__} of {system} has no {' or '.join(names)} like that of "
                f"{self.name!r}, so it will give other outputs; use cp.export to keep them.",
                stacklevel=3,
            )

    def _by_name(self) -> Arrays:
        return dict(zip(self.dense_names(), map(np.asarray, self.to_dense()), strict=True))


class GatedCounterpart(Counterpart):
    """The LSTM and the GRU, to which Keras gives two more arguments.

    With `recurrent_dropout`, or with `implementation=1`, each gate has dropout masks of its own.
    cuDNN is never used, so `use_cudnn=True` is an error at the first call.
    """

    def __init__(
        self,
        units: int,
        structure: Structures = Dense(),
        *,
        use_cudnn: bool | str = "auto",
        implementation: int = 2,
        **options: Any,
    ) -> None:
        if use_cudnn not in ("auto", True, False):
            raise ValueError(f"use_cudnn must be 'auto', True or False, got {use_cudnn!r}.")
        super().__init__(units, structure, **options)
        self.use_cudnn, self.implementation = use_cudnn, implementation

    @property
    def drops_by_gate(self) -> bool:
        return self.implementation == 1 or self.recurrent_dropout > 0

    def run(self, *arguments: Any, **named: Any) -> Outputs:
        if self.use_cudnn is True:
            raise ValueError(f"{self.name!r} cannot run on cuDNN; pass use_cudnn='auto'.")
        return super().run(*arguments, **named)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"implementation": self.implementation}
