"""The compressed counterpart of `keras.layers.LSTM`."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.layers.options import WeightOptions
from compressproj.structures import Dense
from compressproj.values import whole_number
from recurrent.cells.lstm import LSTMCell
from recurrent.layers.base import RecurrentLayer, runs_cell


@keras.saving.register_keras_serializable("compressproj")
class LSTM(RecurrentLayer):
    """`LSTMCell` over `[batch, time, features]`. Its state is `[h, c]`.

    Arguments shared with `keras.layers.LSTM` mean the same. With `input_dim` it builds at once.
    With `projection`, h and the outputs have that size; the matrix has the layer's structure, and
    the kernel's initializer, regularizer and constraint.
    """

    KERAS_OPTIONS = ("recurrent_activation", "unit_forget_bias")

    def __init__(
        self,
        units: int,
        structure: Any = Dense(),
        *,
        input_dim: int | None = None,
        projection: int | None = None,
        recurrent_activation: Any = "sigmoid",
        unit_forget_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, structure, **kwargs)
        self.projection = None if projection is None else whole_number("projection", projection)
        self.recurrent_activation = keras.activations.get(recurrent_activation)
        self.unit_forget_bias = unit_forget_bias
        self.add_weights(input_dim)

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        return runs_cell(layer, keras.layers.LSTM, keras.layers.LSTMCell)

    @property
    def state_size(self) -> list[int]:
        return [self.projection or self.units, self.units]

    def make_cell(self, input_dim: int) -> LSTMCell:
        return LSTMCell(
            input_dim,
            self.units,
            self.structure,
            projection=self.projection,
            activation=self.activation,
            recurrent_activation=self.recurrent_activation,
            use_bias=self.use_bias,
        )

    def load_dense(
        self, kernel: Any, recurrent_kernel: Any, bias: Any = None, projection: Any = None
    ) -> None:
        """Takes the closest weights that the structure can hold, in the order of `to_dense`."""
        if self.projection and not self.use_bias and projection is None:
            bias, projection = None, bias
        self.add_weights(np.shape(kernel)[0])
        matrices = {
            "kernel": kernel,
            "recurrent_kernel": recurrent_kernel,
            "projection": projection,
        }
        self.load_arrays(matrices | {"bias": bias})

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "projection": self.projection,
            "recurrent_activation": keras.activations.serialize(self.recurrent_activation),
            "unit_forget_bias": self.unit_forget_bias,
        }

    def _bias_options(self) -> WeightOptions:
        if not self.unit_forget_bias:
            return self._bias

        def open_forget_gate(_: Any, dtype: str | None = None) -> tf.Tensor:
            before, after = (self._bias.initializer((n * self.units,), dtype) for n in (1, 2))
            return tf.concat([before, tf.ones_like(before), after], 0)

        return dataclasses.replace(self._bias, initializer=open_forget_gate)

    def _foreign_kind(self) -> str:
        return "LSTM"
