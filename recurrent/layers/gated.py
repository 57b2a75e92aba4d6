"""What the layers with an LSTM's gates share."""

import dataclasses
from typing import Any

import tensorflow as tf

from compressproj.layers.options import WeightOptions
from recurrent.layers.base import RecurrentLayer, Sizes


class GatedLayer(RecurrentLayer):
    """With `unit_forget_bias`, as in Keras, the forget gate's bias starts at 1."""

    def __init__(self, *arguments: Any, unit_forget_bias: bool = True, **options: Any) -> None:
        self.__dict__["unit_forget_bias"] = unit_forget_bias  # The base may build at once.
        super().__init__(*arguments, **options)

    def bias_options(self) -> WeightOptions:
        if not self.unit_forget_bias:
            return self._bias

        def open_forget_gate(_: Sizes, dtype: str | None = None) -> tf.Tensor:
            before = [] if self.coupled_gates else [self._bias.initializer((self.units,), dtype)]
            after = self._bias.initializer((2 * self.units,), dtype)
            return tf.concat([*before, tf.ones([self.units], after.dtype), after], 0)

        return dataclasses.replace(self._bias, initializer=open_forget_gate)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"unit_forget_bias": self.unit_forget_bias}
