"""Follows each layer's units through a model's graph, to all that reads them."""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.layers import Layer

from compressproj.converting.calibration import stacks
from compressproj.converting.narrowing import probing, resizing
from compressproj.converting.narrowing.groups import Group, Layout, Reader, Use, align, hold
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.models import batches, recording, signatures, tree
from compressproj.models.graph import Graph
from compressproj.models.nodes import GraphTensor, LayerNode, Node, Opaque
from compressproj.models.recording import CallError

Sizes = tuple[int | None, ...]


class Units:
    """The groups of a model's units, and the layers and matrices that depend on each."""

    def __init__(self, model: Layer, sample: Nest = None) -> None:
        self.uses: dict[int, Use] = {}  # by the layer's `id`
        self.stacks: dict[int, Use] = {}  # the same for the layers whose cells have the uses
        self._layouts: dict[int, Layout] = {}  # by the value's index
        self._paths = tree.paths(model)
        self.graph = _traced(model, batches.first(model, sample))
        for node in self.graph.nodes:
            self._follow(node)
        for value in nests.leaves(self.graph.outputs, GraphTensor):
            hold(self.layout(value), "its units are outputs of the model")

    @property
    def groups(self) -> list[Group]:
        """The roots that layers own, in the order of the graph."""
        return list(dict.fromkeys(use.makes.root for use in self.uses.values() if use.makes))

    @property
    def readers(self) -> list[Reader]:
        found = []
        for path, layer, _, reads, makes in self.uses.values():
            names = tree.matrices(layer) if makes else {}
            if "kernel" in names:
                taps = math.prod(getattr(layer, "kernel_size", ()))
                found.append(Reader(f"{path}/kernel", reads, taps))
            if makes and "recurrent_kernel" in names:
                found.append(Reader(f"{path}/recurrent_kernel", (makes,), 1))
        return found

    @property
    def normalised(self) -> dict[Group, str]:
        """The roots whose units are normalised together, each with the layer that does so."""
        mixing = [use for use in self.uses.values() if resizing.mixes_units(use.layer)]
        return {group.root: use.path for use in mixing for group in use.reads}

    @property
    def hidden(self) -> list[str]:
        """The paths of the layers with matrices whose outputs reach another such layer."""
        passive = {key for key, use in self.uses.items() if not use.makes}
        every = tree.walk(self.graph.model)
        own = {id(lr): path for path, lr in every if tree.matrices(lr) and id(lr) not in passive}
        found, read = list[str](), set[int]()
        for node in reversed(self.graph.nodes):
            inside = tree.walk(node.operation) if isinstance(node, LayerNode) else ()
            paths = [own[id(layer)] for _, layer in inside if id(layer) in own]
            is_read = any(value.index in read for value in nests.leaves(node.outputs, GraphTensor))
            if is_read or paths or node.path in own.values():
                read |= {value.index for value in node.inputs}
            found[:0] = paths * is_read
        return list(dict.fromkeys(found))

    def layout(self, value: GraphTensor) -> Layout:
        """A tensor that comes from no layer's units has one group, which must stay whole."""
        shape = list(getattr(value.spec, "shape", ()))
        width = (shape[-1] or 0) if len(shape) else 0
        fixed = Group(width, obstacle="its units are paired with a tensor of a fixed width")
        return self._layouts.setdefault(value.index, (fixed,))

    def _follow(self, node: Node) -> None:
        if isinstance(node, Opaque):
            raise ValueError(
                f"Cannot narrow {node.path}: its call cannot be traced, at {node.source} "
                f"({node.reason}). Write it in keras.ops, or use cp.compress."
            )
        made = self._of_layer(node) if isinstance(node, LayerNode) and node.inputs else None
        made = made or self._probed(node)
        outputs = nests.leaves(node.outputs, GraphTensor)
        if made and len(made) == len(outputs):
            self._layouts |= {value.index: own for value, own in zip(outputs, made, strict=True)}
            return
        name = f"{type(node.operation).__name__} in {node.path}"
        for layout in [*map(self.layout, node.inputs), *(made or ())]:
            hold(layout, f"{name} reads its units, and needs them all")
        inside = tree.walk(node.operation) if isinstance(node, LayerNode) else ()
        for use in filter(None, (self.uses.get(id(layer)) for _, layer in inside)):
            hold((*use.reads, *filter(None, [use.makes])), f"{name} needs all its units")
        for _, layer in tree.walk(node.operation) if isinstance(node, LayerNode) else ():
            self._paths.pop(id(layer), None)  # A later call must not narrow it either.

    def _of_layer(self, node: LayerNode) -> list[Layout] | None:
        """The layouts of the outputs of a layer with weights, or None if it is of no known kind."""
        layer, (first, *others) = node.operation, node.inputs
        if not isinstance(first.spec, tf.TensorSpec) or node.arguments[1].get("reverse"):
            return None
        fixed = nests.leaves(node.arguments, np.ndarray | tf.Tensor | keras.Variable)
        if type(layer) in stacks.CELLS or any(x.ndim and x.dtype != bool for x in fixed):
            return None  # A constant state has a width of its own, and so may a loop over a cell.
        shape, reads = tuple(first.spec.shape), self.layout(first)
        floats = [value for value in others if value.spec.dtype.is_floating]
        mask = nests.leaves(node.arguments[1].get("mask"), GraphTensor)
        states = [self.layout(value) for value in floats if value not in mask]
        if type(layer) is layers.Bidirectional:
            return self._both_ways(layer, shape, reads, states)
        if type(layer) is layers.TimeDistributed:
            layer, shape = layer.layer, (shape[0], *shape[2:])
        return self._through(layer, shape, reads, states)

    def _through(
        self, layer: Layer, shape: Sizes, reads: Layout, states: list[Layout]
    ) -> list[Layout] | None:
        """The layout of the output, and of each field of any state that the layer returns."""
        cells, fields = stacks.cells(layer), list[Layout]()
        if cells and id(layer) in self._paths:
            self.stacks[id(layer)] = Use(self._paths[id(layer)], layer, shape, reads, None)
            shape = (shape[0], shape[-1])
        for part in cells or [layer]:
            count = len(keras.tree.flatten(getattr(part, "state_size", ())))
            if not (made := self._use(part, shape, reads, states[len(fields) :][:count])):
                return None
            reads, fields = made, fields + [made] * count
        return [reads, *fields] if getattr(layer, "return_state", False) else [reads]

    def _use(
        self, layer: Layer, shape: Sizes, reads: Layout, states: list[Layout]
    ) -> Layout | None:
        width, path = resizing.width(layer), self._paths.get(id(layer))
        if path is None or not (width or resizing.acts_on_each_unit(layer, len(shape))):
            return None
        makes = Group(width, [path]) if width else None
        use = self.uses.setdefault(id(layer), Use(path, layer, shape, reads, makes))
        if not resizing.is_table(layer):
            align([use.reads, reads], path)
        if use.makes is None:
            return reads
        cell, names = getattr(layer, "cell", layer), ("activation", "recurrent_activation")
        if not all(_is_elementwise(getattr(cell, name, None)) for name in names):
            hold((use.makes,), "its activation needs all its units")
        return align([(use.makes,), *states], path)

    def _both_ways(
        self, layer: layers.Bidirectional, shape: Sizes, reads: Layout, states: list[Layout]
    ) -> list[Layout] | None:
        half = len(states) // 2
        forward = self._through(layer.forward_layer, shape, reads, states[:half])
        backward = self._through(layer.backward_layer, shape, reads, states[half:])
        if not forward or not backward:
            return None
        if layer.merge_mode in ("concat", None):
            outputs = [forward[0] + backward[0]] if layer.merge_mode else [forward[0], backward[0]]
        else:
            outputs = [align([forward[0], backward[0]], layer.name)]
        return outputs + forward[1:] + backward[1:]

    def _probed(self, node: Node) -> list[Layout] | None:
        layer = node.operation
        free = [
            value
            for value in node.inputs
            if any(not group.root.obstacle for group in self._layouts.get(value.index, ()))
        ]
        noise = getattr(layer, "noise_shape", None)
        fixed_noise = noise is not None and noise[-1] not in (None, 1)
        if not free or getattr(layer, "weights", None) or fixed_noise:
            return None
        if isinstance(layer, layers.Masking) or not isinstance(node.outputs, GraphTensor):
            return None
        tensors = [v for v in node.inputs if v.spec.dtype.is_floating or v in free]
        tensors = [v for v in tensors if len(v.spec.shape) > 1 and v.spec.shape[-1]]
        wide = [value for value in tensors if value.spec.shape[-1] > 1]
        width = node.outputs.spec.shape[-1] if len(node.outputs.spec.shape) else None
        if probing.passage(node, wide) == "paired":
            return [align([self.layout(value) for value in wide], node.path)]
        if width and probing.passage(node, tensors) == "joined":
            joined = tuple(group for value in tensors for group in self.layout(value))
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


def _is_elementwise(activation: object) -> bool:
    if not callable(activation):
        return True
    x = tf.constant(np.linspace(-1, 1, 8)[None, None], tf.float32)
    try:
        return np.allclose(activation(x)[..., :5], activation(x[..., :5]), 1e-5, 1e-7)
    except (ValueError, TypeError, tf.errors.InvalidArgumentError):
        return False
