"""Makes a graph's nodes, one call at a time.

Each call is made on TensorFlow's placeholders, in a graph that is never run. So the shapes, dtypes
and masks of its outputs are those that an export will meet, whatever the layer declares.
"""

import dataclasses
import itertools
from collections.abc import Callable

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import symbolic
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.models import nodes, recording, tree
from compressproj.models.nodes import GraphTensor, LayerNode, Node

Tensors = dict[int, tf.Tensor]  # The key is the index of the tensor's value.

_map = keras.tree.map_structure


def fetch(value: GraphTensor, tensors: Tensors) -> tf.Tensor:
    """The tensor of `value`, with its mask on it."""
    mask = None if value.mask is None else tensors[value.mask.index]
    return symbolic.with_mask(tensors[value.index], mask)


class Assembler:
    """With `streaming`, a layer that carries state is called as a stream would call it."""

    def __init__(self, model: Layer, streaming: bool) -> None:
        self.nodes: list[Node] = []
        self.paths = tree.paths(model)
        self._streaming, self._indices = streaming, itertools.count()
        self._scratch = symbolic.scratch_graph()
        self._tensors: Tensors = {}

    def add_input(self, spec: tf.TensorSpec) -> GraphTensor:
        with self._scratch.as_default():
            return self._new(tf.compat.v1.placeholder(spec.dtype, spec.shape))

    def add(self, node: Node) -> Nest:
        """Appends `node`, whose outputs and inner calls are still to be found. Gives the outputs.

        A function that gives back its input, such as a cast to the same dtype, is left out.
        """
        inputs = [fetch(value, self._tensors) for value in node.inputs]
        with self._scratch.as_default():
            if isinstance(node, LayerNode):
                results, node = self._watched(node, inputs)
            else:
                results = node.run(inputs)
                for value, x in zip(node.inputs, inputs, strict=True):
                    if results is x:
                        return value
        given = [value for each in node.inputs for value in (each, each.mask) if value]
        masks = {id(self._tensors[value.index]): value for value in given}
        outputs = _map(lambda x: self._output(x, masks) if tf.is_tensor(x) else x, results)
        self.nodes.append(dataclasses.replace(node, outputs=outputs))
        return outputs

    def _output(self, x: tf.Tensor, masks: dict[int, GraphTensor]) -> GraphTensor:
        """The graph's tensor for the output `x`. `masks` has the node's known masks, by `id`."""
        mask = symbolic.mask_of(x)
        if mask is not None and id(mask) not in masks:
            masks[id(mask)] = self._new(mask)
        return dataclasses.replace(self._new(x), mask=None if mask is None else masks[id(mask)])

    def _new(self, x: tf.Tensor) -> GraphTensor:
        value = GraphTensor(next(self._indices), tf.type_spec_from_value(x))
        self._tensors[value.index] = x
        return value

    def _watched(self, node: LayerNode, inputs: list[tf.Tensor]) -> tuple[Nest, LayerNode]:
        """Runs the node. Gives its results, and the node with the calls that it has made."""
        calls: list[LayerNode] = []

        def watch(
            layer: Layer, call: Callable[..., Nest], *positional: Nest, **named: Nest
        ) -> Nest:
            kind, path = nodes.kind_of(layer) or LayerNode, self.paths.get(id(layer), node.path)
            made = kind(path, layer, self._values((positional, named)), None)
            if self._streaming and made.own_state_sizes:
                results, _ = made.stream(call, _zero_state(made, positional), *positional, **named)
            else:
                results = call(*positional, **named)
            calls.append(dataclasses.replace(made, outputs=self._values(results)))
            return results

        with recording.watching(node.operation, watch):
            results = node.run(inputs)
        inner = tuple(call for call in calls if call.operation is not node.operation)
        return results, dataclasses.replace(node, inner=inner)

    def _values(self, nest: Nest) -> Nest:
        return _map(lambda x: self._new(x) if tf.is_tensor(x) else x, nest)


def _zero_state(node: LayerNode, arguments: Nest) -> list[tf.Tensor]:
    """The state before the first step, for the batch in the `arguments` of a call."""
    batch = tf.shape(nests.leaves(arguments, tf.Tensor)[0])[0]
    return [tf.zeros([batch, size]) for size in node.own_state_sizes]
