"""The function that an export serves: its signature, and how it is saved and called."""

import os
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing
from compressproj.core.nests import Nest
from compressproj.export.formats import by_name, chunk_specs
from compressproj.export.traced.streaming import Stream
from compressproj.models import tree
from compressproj.models.graph import Graph

# An export's signature takes its inputs by name, and gives its outputs by name.
Signature = Callable[..., Mapping[str, tf.Tensor | np.ndarray]]


class Served:
    """`serve(input)`, which calls `function`. `model` owns all that this reads."""

    def __init__(self, model: Layer, function: Callable[..., Nest], specs: Nest) -> None:
        self.model, self.function, self.specs = model, function, specs

    def save(self, folder: str | os.PathLike[str], format: str) -> None:
        module, specs = self._module(), self._arguments()
        module.serve = module.__call__ = tf.function(
            self.function, input_signature=specs, autograph=False
        )

        def with_names(*arguments: Nest) -> dict[str, tf.Tensor]:
            return self._named_results(module.serve(*arguments))

        with tracing.exporting_to(format):
            signature = tf.function(with_names, input_signature=specs, autograph=False)
            tf.saved_model.save(module, os.fspath(folder), signature)

    def call(self, signature: Signature, inputs: Nest, like: Nest) -> list[tf.Tensor | np.ndarray]:
        """The outputs of a saved copy, in the order of the leaves of `like`."""
        named = zip(by_name(self.specs, "input"), keras.tree.flatten(inputs), strict=True)
        results = signature(**dict(named))
        return [results[name] for name in by_name(like, "output")]

    def _arguments(self) -> list[Nest]:
        return [_named_specs(self.specs, "input")]

    def _named_results(self, result: Nest) -> dict[str, tf.Tensor]:
        return by_name(result, "output")

    def _module(self) -> tf.Module:
        module = tf.Module()
        module.weights = [variable.value for variable in self.model.variables]
        module.resources = tree.resources(self.model)
        return module


class ServedStream(Served):
    """`serve(chunk, state)`, which gives `(output, state)`. `steps` fixes a chunk's length."""

    def __init__(self, graph: Graph, steps: int | None = None) -> None:
        stream = Stream(graph)
        super().__init__(graph.model, stream.__call__, chunk_specs(graph.specs, steps))
        self._state_size, self._steps = stream.state_size, steps

    def call(self, signature: Signature, inputs: Nest, like: Nest) -> list[tf.Tensor | np.ndarray]:
        """Feeds a sequence in two chunks or more, so that the state is tested too."""
        leaves, names = keras.tree.flatten(inputs), by_name(self.specs, "chunk")
        state, pieces = tf.zeros([len(leaves[0]), self._state_size]), []
        length = leaves[0].shape[1]
        size = self._steps or -(-length // 2)
        for first in range(0, length, size):
            chunk = {
                name: x[:, first : first + size] for name, x in zip(names, leaves, strict=True)
            }
            pieces.append(signature(**chunk, state=state))
            state = pieces[-1]["state"]
        return [
            pieces[-1][name]
            if np.shape(pieces[-1][name]) == tuple(whole.shape)
            else np.concatenate([piece[name] for piece in pieces], 1)
            for name, whole in by_name(like, "output").items()
        ]

    def _arguments(self) -> list[Nest]:
        state = tf.TensorSpec([None, self._state_size], name="state")
        return [_named_specs(self.specs, "chunk"), state]

    def _named_results(self, result: Nest) -> dict[str, tf.Tensor]:
        return by_name(result[0], "output") | {"state": result[1]}

    def _module(self) -> tf.Module:
        module = super()._module()
        module.state_size = tf.Variable(self._state_size, trainable=False)
        return module


def _named_specs(specs: Nest, name: str) -> Nest:
    named = [tf.TensorSpec(s.shape, s.dtype, key) for key, s in by_name(specs, name).items()]
    return keras.tree.pack_sequence_as(specs, named)
