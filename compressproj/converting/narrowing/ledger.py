"""What is known so far of a model's units, while they are followed through its graph."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.converting.narrowing import resized_layers, sized_operations
from compressproj.converting.narrowing.groups import (
    Dependent,
    Features,
    Group,
    Heads,
    keep_whole,
    pair_up,
)
from compressproj.converting.narrowing.sized_operations import Sized
from compressproj.models import tree
from compressproj.models.nodes import GraphTensor, LayerNode, Node

Sizes = tuple[int | None, ...]


class Ledger:
    """The units of each tensor, and the layers and functions that depend on them."""

    def __init__(self, model: Layer) -> None:
        self.dependents: dict[int, Dependent] = {}  # by the layer's `id`
        self.stacks: dict[int, Dependent] = {}  # the `RNN` layers whose cells are the dependents
        self.attentions: dict[int, tuple[Layer, Group]] = {}  # Keras' own, each with its heads
        self.parts: dict[str, str] = {}  # for the path of each of their projections, the layer's
        self.sized: dict[int, Sized] = {}  # by the operation's `id`
        self.untraced: dict[str, str] = {}  # by a layer's path, why its calls are not known
        self.heads: dict[int, Heads] = {}  # by the tensor's index
        self._features: dict[int, Features] = {}  # by the tensor's index
        self.paths = tree.paths(model)  # of the layers and functions that may still be narrowed
        self.paths |= {id(own): own.name for own in sized_operations.functions(model)}

    def features(self, tensor: GraphTensor) -> Features:
        """A tensor that comes from no layer's units has one group, which must stay whole."""
        has_shape = isinstance(
            tensor.spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec
        )
        width = (tensor.spec.shape[-1] or 0) if has_shape and len(tensor.spec.shape) else 0
        fixed = Group(width, obstacle="its units are paired with a tensor of a fixed width")
        return self._features.setdefault(tensor.index, (fixed,))

    def keep_heads(self, tensors: Sequence[GraphTensor], obstacle: str) -> None:
        heads = [self.heads[x.index].group for x in tensors if x.index in self.heads]
        keep_whole(tuple(heads), obstacle)

    def keep_sizes(self, node: Node, obstacle: str) -> None:
        """Makes the node's layers or function stay as they are, in earlier and later calls too."""
        for key in map(id, layers_in(node) or [node.operation]):
            if dependent := self.dependents.get(key):
                keep_whole(dependent.groups, obstacle)
            if sized := self.sized.get(key):
                keep_whole((sized.group,), obstacle)
            self.paths.pop(key, None)

    def add_dependent(
        self, layer: Layer, shape: Sizes, reads: Features, states: list[Features]
    ) -> Features | None:
        """Returns the features of the layer's output, or None if the layer cannot be resized."""
        width, path = resized_layers.width(layer), self.paths.get(id(layer))
        if path is None or not (width or resized_layers.acts_on_each_unit(layer, len(shape))):
            return None
        new = Dependent(path, layer, shape, reads, Group(width, [path]) if width else None)
        dependent = self.dependents.setdefault(id(layer), new)
        if not resized_layers.is_embedding(layer):
            pair_up([dependent.reads, reads], path)  # All calls of a layer read the same units.
        if dependent.makes is None:
            return reads
        activations = resized_layers.activations(layer)
        if activations == [keras.activations.glu]:
            return (dependent.makes.coarser(dependent.makes.width // 2, 1, path),)
        if not all(map(_is_elementwise, activations)):
            keep_whole((dependent.makes,), "its activation needs all its units")
        return pair_up([(dependent.makes,), *states], path)

    def add_sized(self, node: Node, group: Group, axis: int) -> bool:
        """Returns whether the operation can be rewritten. All its calls get the same size."""
        if id(node.operation) not in self.paths:
            return False
        sized = self.sized.setdefault(id(node.operation), Sized(node, group, axis))
        pair_up([(sized.group,), (group,)], node.path)
        return True

    def note(self, tensor: GraphTensor, units: Features | Heads) -> None:
        if isinstance(units, Heads):
            self.heads[tensor.index] = units
        else:
            self._features[tensor.index] = units

    def can_lose_units(self, tensor: GraphTensor) -> bool:
        return any(not group.root.obstacle for group in self._features.get(tensor.index, ()))


def _is_elementwise(activation: Callable[[tf.Tensor], tf.Tensor]) -> bool:
    x = tf.constant(np.linspace(-1, 1, 8)[None, None], tf.float32)
    try:
        return np.allclose(activation(x)[..., :5], activation(x[..., :5]), 1e-5, 1e-7)
    except (ValueError, TypeError, tf.errors.InvalidArgumentError):
        return False


def layers_in(node: Node) -> list[Layer]:
    return [layer for _, layer in tree.walk(node.operation)] if isinstance(node, LayerNode) else []
