"""What a traced `call` computes from its weights and the batch size, such as a learned state.

Keras notes only the calls that take a symbolic tensor. All others run in TensorFlow at once.
"""

from collections.abc import Callable

import keras
import tensorflow as tf


class FromWeights(keras.Operation):
    """A function that follows some `weights`, and reads only the batch size of its arguments."""

    def __init__(self, function: Callable[..., tf.Tensor], weights: list[tf.Variable]) -> None:
        super().__init__()
        self.function, self.weights = function, weights

    def call(self, *batches: tf.Tensor) -> tf.Tensor:
        return self.function(*(tf.shape(x)[0] for x in batches))


class Scratch:
    """`graph` takes what one `call` runs in TensorFlow. The call read the sizes of `batches`."""

    def __init__(self) -> None:
        with tf.init_scope():
            self._function = tf.compat.v1.wrap_function(lambda: None, [])
        self.graph: tf.Graph = self._function.graph
        self.batches: list[keras.KerasTensor] = []
        self._sizes: list[tf.Tensor] = []

    def batch_size(self, x: keras.KerasTensor) -> tf.Tensor:
        self.batches.append(x)
        self._sizes.append(tf.compat.v1.placeholder(tf.int32, []))
        return self._sizes[-1]

    def operation(self, result: tf.Tensor) -> FromWeights:
        """The part of the graph that leads to `result`. It takes the `batches` so far."""
        return FromWeights(self._function.prune(self._sizes, result), list(self.graph.variables))
