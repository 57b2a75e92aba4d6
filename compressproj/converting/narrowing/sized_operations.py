"""Reshapes, slices and `Attend`, which make no units, but spell out how many there are."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.converting.narrowing import multi_head
from compressproj.converting.narrowing.groups import Group
from compressproj.layers.attention import Attend
from compressproj.models import copying, tree
from compressproj.models.nodes import Node

Operation = Callable[..., keras.KerasTensor]


class Sized(NamedTuple):
    """A call whose output has the units of `group` on `axis`, which counts from the end."""

    node: Node
    group: Group
    axis: int

    def resized(self, kept: np.ndarray) -> Operation:
        """What takes the operation's place when the group has only the `kept` units."""
        old, width = self.node.operation, len(kept)
        if isinstance(old, Attend):
            return _with_heads(old, kept, multi_head.arguments(self.node)["query"].spec.shape[-1])
        if part := equal_part(self.node):
            start = part.start // len(part) * width
            return lambda x, key: x[(*key[:-1], slice(start, start + width))]
        target = list(old.target_shape if isinstance(old, Layer) else old.newshape)
        target[self.axis] = -1 if target[self.axis] == -1 else width
        if not isinstance(old, Layer):
            return lambda x: keras.ops.reshape(x, tuple(target))
        new = layers.Reshape.from_config(old.get_config() | {"target_shape": tuple(target)})
        copying.mark_resized(new)
        return new


def functions(model: Layer) -> list[keras.Operation]:
    """The calls of `keras.ops` that can be replaced, as those in a user's `call` cannot."""
    graphs = [lr for lr in tree.layers(model) if isinstance(lr, keras.Function)]
    plain = [graph for graph in graphs if tracking.is_plain_model(type(graph))]
    return [op for graph in plain for op in graph.operations if not isinstance(op, Layer)]


def into_heads(node: Node) -> tuple[int, int] | None:
    """The count and size of the heads, if the node reshapes its last axis into two or three."""
    if not _is_reshape(node):
        return None
    width, shape = node.inputs[0].spec.shape[-1], node.outputs.spec.shape.as_list()
    for last in shape[1:][-2:], shape[1:][-3:]:
        if len(last) > 1 and all(last) and math.prod(last) == width != last[-1]:
            return last[-2], last[-1]
    return None


def merges_heads(node: Node) -> bool:
    """Whether the node reshapes its last two axes into one."""
    if not _is_reshape(node):
        return False
    last = node.inputs[0].spec.shape.as_list()[-2:]
    return all(last) and math.prod(last) == node.outputs.spec.shape[-1]


def equal_part(node: Node) -> range | None:
    """The features that the node slices out, if they are one of several equal parts."""
    if not is_function(node, "GetItem") or len(node.inputs) > 1:
        return None
    x, key = node.arguments[0]
    if not isinstance(key, tuple) or not isinstance(key[-1], slice) or not x.spec.shape[-1]:
        return None
    if not any(k is Ellipsis for k in key) and sum(k is not None for k in key) < len(x.spec.shape):
        return None
    width = x.spec.shape[-1]
    part = range(width)[key[-1]]
    is_part = part.step == 1 and 1 < len(part) < width
    return part if is_part and width % len(part) == part.start % len(part) == 0 else None


def _with_heads(old: Attend, kept: np.ndarray, size: int) -> Attend:
    """A copy of the layer, with the relative positions of the `kept` heads alone."""
    new = Attend.from_config(old.get_config())
    new.build((None, None, len(kept), size), (None, None, 1, size))
    for variable, table in zip(new.weights, old.weights, strict=True):
        variable.assign(np.take(table, kept, 1))
        variable.trainable = table.trainable
    copying.mark_resized(new)
    return new


def _is_reshape(node: Node) -> bool:
    is_reshape = type(node.operation) is layers.Reshape or is_function(node, "Reshape")
    return is_reshape and min(len(node.inputs[0].spec.shape), len(node.outputs.spec.shape)) > 1


def is_function(node: Node, name: str) -> bool:
    """Whether the node calls that function of `keras.ops`, whose class is not public."""
    return type(node) is Node and type(node.operation).__name__ == name
