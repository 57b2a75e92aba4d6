"""Finds the matrices that rounding would ruin, from their weights alone.

This serves the formats that have no program, and so cannot tell which values a model bounds.
"""

from collections.abc import Iterator

import keras
import numpy as np

from compressproj.core import nests
from compressproj.models import tree
from compressproj.models.graph import Graph
from compressproj.models.nodes import GraphTensor, LayerNode, Node
from compressproj.structures.matrices import Held

REASON = "its weights show that it reads raw inputs that are of unlike sizes or far from 0"

_UNLIKE = 8  # The weights of one input are so many times those of another.
_LARGE_BIAS = 20  # No activation needs more, so such a bias cancels the inputs' means.
_STANDARDISING = keras.layers.Normalization, keras.layers.BatchNormalization


def fragile(graph: Graph) -> Iterator[tuple[str, keras.Layer, str, Held]]:
    """Each such matrix, after its layer's path, that layer, and its own name."""
    raw = set(keras.tree.flatten(graph.inputs))
    for node in graph.nodes:
        if raw.isdisjoint(node.inputs):
            continue
        own = _matrices(node)
        if not own and not isinstance(node.operation, _STANDARDISING):
            raw.update(nests.leaves(node.outputs, GraphTensor))
        for layer, name, held in own:
            if name == "kernel" and _shows_raw_inputs(layer, held):
                yield node.path, layer, name, held


def _matrices(node: Node) -> list[tuple[keras.Layer, str, Held]]:
    layers = tree.walk(node.operation) if isinstance(node, LayerNode) else ()
    return [(layer, *named) for _, layer in layers for named in tree.matrices(layer).items()]


def _shows_raw_inputs(layer: keras.Layer, held: Held) -> bool:
    largest = np.abs(held.dense()).max(1)
    unlike = largest.max() > _UNLIKE * largest.min(where=largest > 0, initial=np.inf)
    biases = [variable for variable in tree.variables(layer) if variable.name == "bias"]
    return unlike or any(np.abs(np.asarray(bias)).max() > _LARGE_BIAS for bias in biases)
