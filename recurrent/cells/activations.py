"""Activations and their gradients."""

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf

from compressproj.layers.options import ActivationLike

# Each gradient is a function of the result y, and of dy.
_GRADIENTS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "linear": lambda y, dy: dy,
    "tanh": lambda y, dy: dy * (1 - y * y),
    "sigmoid": lambda y, dy: dy * y * (1 - y),
    "relu": lambda y, dy: tf.where(y > 0, dy, tf.zeros_like(dy)),
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """Any activation that Keras accepts. The common ones have a `name` and a closed gradient."""

    function: Callable[[tf.Tensor], tf.Tensor]
    name: str | None

    @classmethod
    def get(cls, activation: ActivationLike) -> "Activation":
        function = keras.activations.get(activation)
        name = next((n for n in _GRADIENTS if function is keras.activations.get(n)), None)
        return cls(function, name)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.function(x)

    def refusal(self, option: str, *supported: str) -> str | None:
        """Why the native loop cannot take this activation as a cell's `option`, if it cannot.

        The loop takes those that are `supported`, and by default all that have a name.
        """
        supported = supported or tuple(_GRADIENTS)
        if self.name in supported:
            return None
        given = getattr(self.function, "__name__", type(self.function).__name__)
        return f"The native loop has no {option}={given}; use {' or '.join(supported)}."

    def saved(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """The one of its input and result that `restore` and `gradient` need."""
        return y if self.name else x

    def restore(self, saved: tf.Tensor) -> tf.Tensor:
        """The result, from what `saved` returned."""
        return saved if self.name else self.function(saved)

    def gradient(self, saved: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        if self.name:
            return _GRADIENTS[self.name](saved, dy)
        with tf.GradientTape() as tape:
            tape.watch(saved)
            y = self.function(saved)
        return tape.gradient(y, saved, dy, unconnected_gradients="zero")
