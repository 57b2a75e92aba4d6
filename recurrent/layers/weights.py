"""The half of a recurrent layer that holds a cell's options and weights."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from compressproj.core.checks import one_of, whole_number
from compressproj.core.theta import Theta, prefixed
from compressproj.layers import StructuredLayer
from compressproj.layers.options import WeightOptions
from compressproj.structures.matrices import Matrix, Structures
from recurrent.cells.base import Cell, TensorLike, Vector
from recurrent.cells.elman import ElmanCell
from recurrent.cells.gru import GRUCell
from recurrent.cells.lstm import LSTMCell

_INITIALIZERS = {
    "kernel": keras.initializers.GlorotUniform,
    "recurrent": keras.initializers.Orthogonal,
    "bias": keras.initializers.Zeros,
}


class IdleOptions(ValueError):
    """A layer was given options that have nothing to act on."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


class CellWeights(StructuredLayer):
    """Owns the variables of a `CELL`, whose options become attributes. It has no `call`."""

    CELL: ClassVar[type[Cell]]
    DEFAULTS: ClassVar[dict[str, object]] = {}  # where they are not the cell's
    stateful: bool

    def __init__(self, units: int, structure: Structures, **kwargs: Any) -> None:
        defaults = cell_options(self.CELL) | self.DEFAULTS
        chosen = {name: kwargs.pop(name, default) for name, default in defaults.items()}
        super().__init__(structure, **kwargs)
        for name, value in chosen.items():
            setattr(self, name, keras.activations.get(value) if _is_activation(name) else value)
        self.units = whole_number("units", units)
        self.input_dim: int | None = None

    def _set_weight_options(
        self, cell: Cell, kernel: WeightOptions, recurrent: WeightOptions, bias: WeightOptions
    ) -> None:
        """A subclass calls this once, before `add_weights`."""
        self._kernel, self._recurrent, self._bias = kernel, recurrent, bias
        self.__dict__.update(kernel.attributes("kernel") | bias.attributes("bias"))
        self.__dict__.update(recurrent.attributes("recurrent"))
        used = {_option_prefix(cell, name) for name in cell.shapes}
        used |= {"bias"} if cell.BIAS in cell.vectors or not cell.use_bias else set()  # as in Keras
        for prefix, given in {"kernel": kernel, "recurrent": recurrent, "bias": bias}.items():
            names = _chosen(given, prefix)
            if prefix not in used and names:
                raise IdleOptions(
                    f"{' and '.join(names)} would have no effect, since {type(cell).__name__} has "
                    f"no such weight among {[*cell.shapes, *cell.vectors]}; leave that out.",
                    names,
                )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """A stored layer may name options that have no effect, and is the same without them."""
        try:
            return super().from_config(config)
        except TypeError as error:  # Keras raises this for any error of `__init__`.
            idle = error.__context__
            if not isinstance(idle, IdleOptions):
                raise
            return cls.from_config({k: v for k, v in config.items() if k not in idle.names})

    def make_cell(self) -> Cell:
        """The cell of the built layer, which takes its `theta`."""
        return self._cell(self.input_dim, self.structure)

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {} if self.input_dim is None else self.make_cell().matrices

    def gate_titles(self) -> tuple[str, ...]:
        return self.make_cell().gate_titles

    def add_weights(self, input_dim: int | None) -> None:
        """Creates `theta`, once."""
        if self._theta or input_dim is None:
            return
        cell, self.input_dim = self._cell(input_dim, self.structure), int(input_dim)
        for name in cell.matrices:
            like_kernel = _option_prefix(cell, name) == "kernel"
            self.add_matrix(name, self._kernel if like_kernel else self._recurrent)
        for name, vector in cell.vectors.items():
            self.add_vector(
                name, vector.shape, self.bias_options() if name == cell.BIAS else _plain(vector)
            )
        self.built = not self.stateful  # A carried state has to wait for the batch size.

    def resized_options(self, inputs: int, units: int) -> dict[str, Any] | None:
        """Only these cells are known to treat each unit alone, unless they have further weights."""
        plain = set(self.dense_names()) <= {"kernel", "recurrent_kernel", "bias"}
        known = self.CELL in (ElmanCell, GRUCell, LSTMCell)
        return {"input_dim": inputs, "units": units} if plain and known else None

    def dense_names(self) -> list[str]:
        """The order of `to_dense`: Keras' three weights, and then any others."""
        names = dict.fromkeys(key.partition("/")[0] for key in self.theta)
        first = [name for name in ("kernel", "recurrent_kernel", "bias") if name in names]
        return [*first, *(name for name in names if name not in first)]

    def to_dense(self) -> list[tf.Tensor]:
        """Returns the weights as the matching Keras layer holds them, with every matrix dense.

        Returns:
            A list of `kernel`, `recurrent_kernel` and `bias`, where the layer has them, and then
                any other weights, such as a projection. A matrix is `[inputs, outputs]`.

        Raises:
            ValueError: If the layer has no weights yet.
        """
        theta = self.theta
        return [
            tf.convert_to_tensor(theta[name]) if name in theta else self.dense_matrix(name)
            for name in self.dense_names()
        ]

    def load_dense(self, *weights: TensorLike | None, **named: TensorLike | None) -> None:
        """Sets the layer to the closest weights that its structures can hold.

        A weight that is left out, or None, stays as it is. A layer that has no weights yet takes
        its input size from the kernel.

        Args:
            *weights: Dense weights in the order of `to_dense`, such as those from `get_weights()`
                of the matching Keras layer.
            **named: Dense weights by name, such as `recurrent_kernel`.

        Raises:
            ValueError: If a weight has the wrong shape or an unknown name, or there are too many.
        """
        first = weights[0] if weights else named.get("kernel")
        self.add_weights(None if first is None else np.shape(first)[0])
        names = self.dense_names()
        if any(extra is not None for extra in weights[len(names) :]):
            raise ValueError(f"{self.name!r} has only the weights {names}, got {len(weights)}.")
        named = {one_of("weight", k, names): v for k, v in named.items() if v is not None}
        self.load_arrays(dict(zip(names, weights, strict=False)) | named)

    def tapped_theta(self) -> Theta:
        """The `theta` that a call multiplies by."""
        theta = self.theta
        for name in self.matrices:
            theta |= prefixed(name, self.tapped(theta, name))
        return theta

    def get_config(self) -> dict[str, Any]:
        config = {"units": self.units, "input_dim": self.input_dim}
        for name in cell_options(self.CELL):
            value = getattr(self, name)
            config[name] = keras.activations.serialize(value) if _is_activation(name) else value
        config |= self._kernel.config("kernel") | self._recurrent.config("recurrent")
        return super().get_config() | config | self._bias.config("bias")

    def bias_options(self) -> WeightOptions:
        return self._bias

    def _cell(self, input_dim: int | None, structure: Structures) -> Cell:
        options = {name: getattr(self, name) for name in cell_options(self.CELL)}
        sizes = (input_dim, self.units) if self.CELL.HOISTED else (self.units,)
        kind: Callable[..., Cell] = self.CELL
        return kind(*sizes, structure, **options)


def cell_options(cell: type[Cell]) -> dict[str, Any]:
    """The arguments of a cell's class that follow the structure, with their defaults."""
    return {field.name: field.default for field in dataclasses.fields(cell)[3:] if field.init}


def _option_prefix(cell: Cell, matrix: str) -> str:
    return "kernel" if matrix in (*cell.HOISTED, "projection") else "recurrent"


def _chosen(given: WeightOptions, prefix: str) -> list[str]:
    """The names of the options that are not at their defaults."""
    initializer, regularizer, constraint = given.attributes(prefix)
    is_set = {regularizer: given.regularizer is not None, constraint: given.constraint is not None}
    is_set[initializer] = type(given.initializer) is not _INITIALIZERS[prefix]
    return [name for name in is_set if is_set[name]]


def _is_activation(name: str) -> bool:
    return name in ("activation", "recurrent_activation")


def _plain(vector: Vector) -> WeightOptions:
    _, initial, spread = vector
    if spread:
        return WeightOptions(keras.initializers.RandomUniform(initial - spread, initial + spread))
    return WeightOptions(keras.initializers.Constant(initial))
