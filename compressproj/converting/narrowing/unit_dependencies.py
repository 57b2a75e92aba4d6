"""Follows each layer's units through a model's graph, to all that reads them.

A layer with weights must be of a kind that `resized_layers` knows. Any other operation is run on
made-up inputs, to see whether it treats each unit alone. A tensor has its units on its last axis,
unless they are heads of attention.
"""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.layers import Layer

from compressproj.converting.calibration import stacked_cells
from compressproj.converting.narrowing import (
    head_dependencies,
    multi_head,
    passages,
    resized_layers,
)
from compressproj.converting.narrowing.groups import (
    Dependent,
    Features,
    Group,
    Heads,
    Reader,
    keep_whole,
    pair_up,
)
from compressproj.converting.narrowing.ledger import Ledger, Sizes, layers_in
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.layers import Convolution
from compressproj.layers.frames import Framewise
from compressproj.models import batches, recording, signatures, tree
from compressproj.models.graph import Graph
from compressproj.models.nodes import GraphTensor, LayerNode, Node, Opaque
from compressproj.models.recording import CallError


class Units(Ledger):
    """The groups of a model's units, and the layers and matrices that depend on each."""

    def __init__(self, model: Layer, sample: Nest = None) -> None:
        super().__init__(model)
        self.graph = _traced(model, batches.first(model, sample))
        for node in self.graph.nodes:
            self._follow(node)
        for layer, given in self.graph.inlined:
            if isinstance(layer, keras.Function | keras.Sequential):
                obstacle = f"{layer.name} declares the heads of its inputs"
                self.keep_heads(nests.leaves(given, GraphTensor), obstacle)
        for output in nests.leaves(self.graph.outputs, GraphTensor):
            self.keep_heads([output], "its units are outputs of the model")
            keep_whole(self.features(output), "its units are outputs of the model")

    @property
    def groups(self) -> list[Group]:
        """The roots of the groups that layers make, in the order of the graph."""
        made = [dependent.makes for dependent in self.dependents.values()]
        return list(dict.fromkeys(group.root for group in made if group))

    @property
    def readers(self) -> dict[str, Reader]:
        """The matrices that multiply units, by "layer/matrix"."""
        found = []
        for path, layer, _, reads, makes in self.dependents.values():
            if makes and "kernel" in tree.matrices(layer):
                is_convolution = isinstance(layer, (*resized_layers.CONVOLUTIONS, Convolution))
                taps = math.prod(layer.kernel_size) if is_convolution else 1
                found.append(Reader(f"{path}/kernel", reads, taps))
            if makes and resized_layers.is_recurrent(layer):
                found.append(Reader(f"{path}/recurrent_kernel", (makes,), 1))
        return {reader.name: reader for reader in found}

    @property
    def normalised(self) -> dict[Group, str]:
        """The roots whose units are normalised together, each with the layer that does so."""
        return {
            group.root: dependent.path
            for dependent in self.dependents.values()
            if resized_layers.mixes_units(dependent.layer)
            for group in dependent.reads
        }

    @property
    def hidden(self) -> list[str]:
        """The paths of the layers with matrices whose outputs reach another such layer."""
        without_units = {key for key, dependent in self.dependents.items() if not dependent.makes}
        without_units |= self.sized.keys()
        with_matrices = {
            id(layer): path
            for path, layer in tree.walk(self.graph.model)
            if tree.matrices(layer) and id(layer) not in without_units
        }
        found: list[str] = []
        read: set[int] = set()  # the tensors that reach a layer with matrices
        for node in reversed(self.graph.nodes):
            paths = [with_matrices[id(lr)] for lr in layers_in(node) if id(lr) in with_matrices]
            is_read = any(y.index in read for y in nests.leaves(node.outputs, GraphTensor))
            if is_read or paths or node.path in with_matrices.values():
                read |= {x.index for x in node.inputs}
            if is_read or isinstance(node, Opaque):
                found = paths + found
        found = [path for path in found if path not in self.parts]
        return list(dict.fromkeys([*found, *self.parts.values()]))

    def _follow(self, node: Node) -> None:
        """Notes the units of the node's outputs, or else that it needs all its inputs' units."""
        name = f"{type(node.operation).__name__} in {node.path}"
        obstacle = f"{name} reads its units, and needs them all"
        made: Sequence[Features | Heads] | None = None
        if isinstance(node, Opaque):
            obstacle = f"{name} cannot be traced, at {node.source} ({node.reason})"
            self.untraced |= {self.paths.get(id(lr), ""): obstacle for lr in layers_in(node)}
        elif not (made := head_dependencies.through_heads(self, node)):
            self.keep_heads(node.inputs, obstacle)
            made = self._through_node(node) or head_dependencies.through_sized(self, node)
            made = made or self._through_operation(node)
        outputs = nests.leaves(node.outputs, GraphTensor)
        if made and len(made) == len(outputs):
            for y, own in zip(outputs, made, strict=True):
                self.note(y, own)
            return
        self.keep_heads(node.inputs, obstacle)
        for own in [*map(self.features, node.inputs), *(made or ())]:
            keep_whole((own.group,) if isinstance(own, Heads) else own, obstacle)
        self.keep_sizes(node, obstacle)

    def _through_node(self, node: Node) -> Sequence[Features | Heads] | None:
        """The units of each output of a layer with weights. None if it is of no known kind."""
        if not isinstance(node, LayerNode) or not node.inputs:
            return None
        if multi_head.projections(node.operation):
            return head_dependencies.through_multi_head(self, node)
        layer, (first, *others) = node.operation, node.inputs
        _, named = node.arguments
        if not isinstance(first.spec, tf.TensorSpec) or named.get("reverse"):
            return None
        fixed = nests.leaves(node.arguments, np.ndarray | tf.Tensor | keras.Variable)
        if type(layer) in stacked_cells.CELLS or any(x.ndim and x.dtype != bool for x in fixed):
            return None  # A constant state has a width of its own, and so may a loop over a cell.
        shape, reads = tuple(first.spec.shape), self.features(first)
        if summed := resized_layers.einsum_sizes(layer)[0]:
            return head_dependencies.through_einsum(self, node, reads) if len(summed) == 1 else None
        mask = nests.leaves(named.get("mask"), GraphTensor)
        states = [self.features(x) for x in others if x.spec.dtype.is_floating and x not in mask]
        while type(layer) in (layers.TimeDistributed, Framewise):
            layer, shape = layer.layer, (shape[0], *shape[2:])
            if resized_layers.einsum_sizes(layer)[0]:
                return None
        if type(layer) is layers.Bidirectional:
            return self._through_both_directions(layer, shape, reads, states)
        return self._through_layer(layer, shape, reads, states)

    def _through_layer(
        self, layer: Layer, shape: Sizes, reads: Features, states: list[Features]
    ) -> list[Features] | None:
        """The features of the output, and of each tensor of any state that the layer returns."""
        cells, final_states = stacked_cells.cells(layer), list[Features]()
        if cells and id(layer) in self.paths:
            self.stacks[id(layer)] = Dependent(self.paths[id(layer)], layer, shape, reads, None)
            shape = (shape[0], shape[-1])
        for part in cells or [layer]:
            count, first = resized_layers.state_count(part), len(final_states)
            made = self.add_dependent(part, shape, reads, states[first : first + count])
            if not made:
                return None
            reads = made
            final_states += [made] * count
        return [reads, *final_states] if final_states and layer.return_state else [reads]

    def _through_both_directions(
        self, layer: layers.Bidirectional, shape: Sizes, reads: Features, states: list[Features]
    ) -> list[Features] | None:
        half = len(states) // 2
        forward = self._through_layer(layer.forward_layer, shape, reads, states[:half])
        backward = self._through_layer(layer.backward_layer, shape, reads, states[half:])
        if not forward or not backward:
            return None
        if layer.merge_mode == "concat":
            outputs = [forward[0] + backward[0]]
        elif layer.merge_mode is None:
            outputs = [forward[0], backward[0]]
        else:
            outputs = [pair_up([forward[0], backward[0]], layer.name)]
        return outputs + forward[1:] + backward[1:]

    def _through_operation(self, node: Node) -> list[Features] | None:
        """The features of the output of an operation without weights, if its units pass through."""
        narrowable = [x for x in node.inputs if self.can_lose_units(x)]
        if not narrowable or not passages.can_be_probed(node):
            return None
        reads = self.features(narrowable[0])
        if len(reads) == 1 and (part := passages.equal_parts(node)):
            return [(reads[0].coarser(part, 1, node.path),)] * len(keras.tree.flatten(node.outputs))
        if not isinstance(node.outputs, GraphTensor):
            return None
        tensors = [x for x in node.inputs if x.spec.dtype.is_floating or x in narrowable]
        tensors = [x for x in tensors if len(x.spec.shape) > 1 and x.spec.shape[-1]]
        wide = [x for x in tensors if x.spec.shape[-1] > 1]  # The others are broadcast.
        width = node.outputs.spec.shape[-1] if len(node.outputs.spec.shape) else None
        if passages.of_last_axes(node, wide) == "paired":
            return [pair_up([self.features(x) for x in wide], node.path)]
        if width and passages.of_last_axes(node, tensors) == "joined":
            joined = tuple(group for x in tensors for group in self.features(x))
            return [joined * (width // sum(group.width for group in joined))]
        return None


def _traced(model: Layer, sample: Nest) -> Graph:
    try:
        return Graph.of(model, signatures.input_specs(model, sample), sample)
    except CallError as error:
        raise ValueError(
            f"Cannot narrow {error.layer.name}: it cannot be traced "
            f"({recording.one_line(error.cause)}). Replace that layer, or use cp.compress."
        ) from None
