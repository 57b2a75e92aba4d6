"""Follows each layer's units through a model's graph, to all that reads them.

A layer with weights must be of a kind that `resized_layers` knows. Any other operation is run on
made-up inputs, to see whether it treats each unit alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.layers import Layer

from compressproj.converting.calibration import stacked_cells
from compressproj.converting.narrowing import resized_layers
from compressproj.converting.narrowing.groups import (
    Dependent,
    Features,
    Group,
    Reader,
    keep_whole,
    pair_up,
)
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.layers import Convolution
from compressproj.models import batches, isolation, recording, signatures, tree
from compressproj.models.graph import Graph
from compressproj.models.nodes import GraphTensor, LayerNode, Node, Opaque
from compressproj.models.recording import CallError

Sizes = tuple[int | None, ...]

# How the units of an operation's inputs reach its output. Under "paired", output i comes from unit
# i of each input. Under "joined", the inputs' units follow each other, once or several times.
Passage = Literal["paired", "joined"]

_UNKNOWN_SIZE = 12  # of an axis that is not fixed, in a made-up input


class Units:
    """The groups of a model's units, and the layers and matrices that depend on each."""

    def __init__(self, model: Layer, sample: Nest = None) -> None:
        self.dependents: dict[int, Dependent] = {}  # by the layer's `id`
        self.stacks: dict[int, Dependent] = {}  # the `RNN` layers whose cells are the dependents
        self._features: dict[int, Features] = {}  # by the tensor's index
        self._paths = tree.paths(model)  # of the layers that may still be narrowed
        self.graph = _traced(model, batches.first(model, sample))
        for node in self.graph.nodes:
            self._follow(node)
        for output in nests.leaves(self.graph.outputs, GraphTensor):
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
                is_convolution = isinstance(layer, layers.Conv1D | Convolution)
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
        with_matrices = {
            id(layer): path
            for path, layer in tree.walk(self.graph.model)
            if tree.matrices(layer) and id(layer) not in without_units
        }
        found: list[str] = []
        read: set[int] = set()  # the tensors that reach a layer with matrices
        for node in reversed(self.graph.nodes):
            paths = [with_matrices[id(lr)] for lr in _layers_in(node) if id(lr) in with_matrices]
            is_read = any(y.index in read for y in nests.leaves(node.outputs, GraphTensor))
            if is_read or paths or node.path in with_matrices.values():
                read |= {x.index for x in node.inputs}
            if is_read:
                found = paths + found
        return list(dict.fromkeys(found))

    def features(self, tensor: GraphTensor) -> Features:
        """A tensor that comes from no layer's units has one group, which must stay whole."""
        has_shape = isinstance(
            tensor.spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec
        )
        width = (tensor.spec.shape[-1] or 0) if has_shape and len(tensor.spec.shape) else 0
        fixed = Group(width, obstacle="its units are paired with a tensor of a fixed width")
        return self._features.setdefault(tensor.index, (fixed,))

    def _follow(self, node: Node) -> None:
        """Notes the features of the node's outputs, or else that it needs all its inputs' units."""
        if isinstance(node, Opaque):
            raise ValueError(
                f"Cannot narrow {node.path}: its call cannot be traced, at {node.source} "
                f"({node.reason}). Write it in keras.ops, or use cp.compress."
            )
        made = self._through_node(node) if isinstance(node, LayerNode) and node.inputs else None
        made = made or self._through_operation(node)
        outputs = nests.leaves(node.outputs, GraphTensor)
        if made and len(made) == len(outputs):
            self._features |= {y.index: own for y, own in zip(outputs, made, strict=True)}
            return
        name = f"{type(node.operation).__name__} in {node.path}"
        for features in [*map(self.features, node.inputs), *(made or ())]:
            keep_whole(features, f"{name} reads its units, and needs them all")
        for layer in _layers_in(node):
            if dependent := self.dependents.get(id(layer)):
                keep_whole(dependent.groups, f"{name} needs all its units")
            self._paths.pop(id(layer), None)  # A later call must not narrow it either.

    def _through_node(self, node: LayerNode) -> list[Features] | None:
        """The features of each output of a layer with weights. None if it is of no known kind."""
        layer, (first, *others) = node.operation, node.inputs
        _, named = node.arguments
        if not isinstance(first.spec, tf.TensorSpec) or named.get("reverse"):
            return None
        fixed = nests.leaves(node.arguments, np.ndarray | tf.Tensor | keras.Variable)
        if type(layer) in stacked_cells.CELLS or any(x.ndim and x.dtype != bool for x in fixed):
            return None  # A constant state has a width of its own, and so may a loop over a cell.
        shape, reads = tuple(first.spec.shape), self.features(first)
        mask = nests.leaves(named.get("mask"), GraphTensor)
        states = [self.features(x) for x in others if x.spec.dtype.is_floating and x not in mask]
        if type(layer) is layers.Bidirectional:
            return self._through_both_directions(layer, shape, reads, states)
        if type(layer) is layers.TimeDistributed:
            layer, shape = layer.layer, (shape[0], *shape[2:])
        return self._through_layer(layer, shape, reads, states)

    def _through_layer(
        self, layer: Layer, shape: Sizes, reads: Features, states: list[Features]
    ) -> list[Features] | None:
        """The features of the output, and of each tensor of any state that the layer returns."""
        cells, final_states = stacked_cells.cells(layer), list[Features]()
        if cells and id(layer) in self._paths:
            self.stacks[id(layer)] = Dependent(self._paths[id(layer)], layer, shape, reads, None)
            shape = (shape[0], shape[-1])
        for part in cells or [layer]:
            count, first = resized_layers.state_count(part), len(final_states)
            made = self._add_dependent(part, shape, reads, states[first : first + count])
            if not made:
                return None
            reads = made
            final_states += [made] * count
        return [reads, *final_states] if final_states and layer.return_state else [reads]

    def _add_dependent(
        self, layer: Layer, shape: Sizes, reads: Features, states: list[Features]
    ) -> Features | None:
        """Returns the features of the layer's output, or None if the layer cannot be resized."""
        width, path = resized_layers.width(layer), self._paths.get(id(layer))
        if path is None or not (width or resized_layers.acts_on_each_unit(layer, len(shape))):
            return None
        new = Dependent(path, layer, shape, reads, Group(width, [path]) if width else None)
        dependent = self.dependents.setdefault(id(layer), new)
        if not resized_layers.is_embedding(layer):
            pair_up([dependent.reads, reads], path)  # All calls of a layer read the same units.
        if dependent.makes is None:
            return reads
        if not all(map(_is_elementwise, resized_layers.activations(layer))):
            keep_whole((dependent.makes,), "its activation needs all its units")
        return pair_up([(dependent.makes,), *states], path)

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
        narrowable = [
            x
            for x in node.inputs
            if any(not group.root.obstacle for group in self._features.get(x.index, ()))
        ]
        if not narrowable or not _can_be_probed(node):
            return None
        tensors = [x for x in node.inputs if x.spec.dtype.is_floating or x in narrowable]
        tensors = [x for x in tensors if len(x.spec.shape) > 1 and x.spec.shape[-1]]
        wide = [x for x in tensors if x.spec.shape[-1] > 1]  # The others are broadcast.
        width = node.outputs.spec.shape[-1] if len(node.outputs.spec.shape) else None
        if _passage(node, wide) == "paired":
            return [pair_up([self.features(x) for x in wide], node.path)]
        if width and _passage(node, tensors) == "joined":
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


def _is_elementwise(activation: Callable[[tf.Tensor], tf.Tensor]) -> bool:
    x = tf.constant(np.linspace(-1, 1, 8)[None, None], tf.float32)
    try:
        return np.allclose(activation(x)[..., :5], activation(x[..., :5]), 1e-5, 1e-7)
    except (ValueError, TypeError, tf.errors.InvalidArgumentError):
        return False


def _layers_in(node: Node) -> list[Layer]:
    return [layer for _, layer in tree.walk(node.operation)] if isinstance(node, LayerNode) else []


def _can_be_probed(node: Node) -> bool:
    """Whether the output of one run in inference shows all that the node does with its units."""
    layer = node.operation
    if not isinstance(node.outputs, GraphTensor) or isinstance(layer, layers.Masking):
        return False
    if isinstance(layer, layers.Dropout | layers.AlphaDropout) and layer.noise_shape is not None:
        return layer.noise_shape[-1] in (None, 1)
    return not (isinstance(layer, Layer) and layer.weights)


def _passage(node: Node, inputs: Sequence[GraphTensor]) -> Passage | None:
    """How the last axes of those `inputs` reach the node's output, or None if in neither way.

    The node is run twice: on whole inputs, and on the second half of each in reverse order. Its
    output must change in just that way.
    """
    if not inputs:
        return None
    rng = np.random.default_rng(0)
    widths = [x.spec.shape[-1] for x in inputs]
    halves = [np.arange(width // 2, width)[::-1] for width in widths]
    try:
        given = {x.index: _made_up(x.spec, rng) for x in node.inputs}
        halved = given | {
            x.index: tf.gather(given[x.index], half, axis=-1)
            for x, half in zip(inputs, halves, strict=True)
        }
        with isolation.preserved(), keras.StatelessScope():
            whole, narrow = (
                np.asarray(node.run([tensors[x.index] for x in node.inputs]), np.float32)
                for tensors in (given, halved)
            )
    except Exception:  # The operation works at one width only.
        return None
    width = whole.shape[-1] if whole.ndim > 1 else 0
    guesses: dict[Passage, np.ndarray] = {}  # the indices in `whole` that `narrow` would hold
    if set(widths) == {width}:
        guesses["paired"] = halves[0]
    if width and width % sum(widths) == 0:
        starts = np.cumsum([0, *widths[:-1]])
        once = np.concatenate([start + half for start, half in zip(starts, halves, strict=True)])
        guesses["joined"] = (np.arange(0, width, sum(widths))[:, None] + once).ravel()
    for passage, indices in guesses.items():
        expected = whole[..., indices]
        if expected.shape == narrow.shape and np.allclose(expected, narrow, 1e-5, 1e-7):
            return passage
    return None


def _made_up(spec: tf.TensorSpec, rng: np.random.Generator) -> tf.Tensor:
    shape = [_UNKNOWN_SIZE if size is None else size for size in spec.shape]
    return tf.cast(
        rng.uniform(0.1, 0.9, shape) if spec.dtype.is_floating else np.ones(shape), spec.dtype
    )
