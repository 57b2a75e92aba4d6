"""Calls a model on Keras' symbolic tensors, and makes a node of each call that it leads to.

`Tracer` finds the calls. `_Assembler` repeats each on TensorFlow's placeholders, in a graph that is
never run. So the shapes, dtypes and masks of its outputs are those that an export will meet,
whatever the layer declares.
"""

import dataclasses
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Collection

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import attention, symbolic
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.layers.weight import Weight
from compressproj.models import nodes, recording, tree
from compressproj.models.nodes import GraphTensor, LayerNode, Node, Opaque

Tensors = dict[int, tf.Tensor]  # The key is the index of the tensor's value.

_UNCONFIRMED = "no test batch shows that its trace computes what it does"
_map = keras.tree.map_structure


def fetch(value: GraphTensor, tensors: Tensors) -> tf.Tensor:
    """The tensor of `value`, with its mask on it."""
    mask = None if value.mask is None else tensors[value.mask.index]
    return symbolic.with_mask(tensors[value.index], mask)


class _Assembler:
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

    def has_lost_mask(self, value: GraphTensor) -> bool:
        """After a node that reads `value`. Keras' attention takes the masks off its inputs."""
        return symbolic.mask_of(self._tensors[value.index]) is None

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


class _Frame:
    """A layer whose `call` is being traced.

    Keras notes only the calls that take a symbolic tensor. All others run in TensorFlow at once,
    such as those that make a learned state from weights and the batch size, or positions from the
    number of steps. `graph` takes them.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        with tf.init_scope():
            self._function = tf.compat.v1.wrap_function(lambda: None, [])
        self.graph: tf.Graph = self._function.graph
        # For the op of each size that the `call` has read, the tensor and the axis that have it.
        self.sizes: dict[tf.Operation, tuple[keras.KerasTensor, int]] = {}

    def size_of(self, x: keras.KerasTensor, axis: int) -> tf.Tensor:
        size = tf.compat.v1.placeholder(tf.int32, [])
        self.sizes[size.op] = x, axis
        return size

    def operation(self, result: tf.Tensor) -> tuple[nodes.FromWeights, list[keras.KerasTensor]]:
        """The part of the graph that leads to `result`, and the tensors whose sizes that takes."""
        pending, seen = [result.op], {result.op}
        while pending:
            new = {x.op for x in pending.pop().inputs} - seen
            pending, seen = pending + list(new), seen | new
        read = {size: source for size, source in self.sizes.items() if size in seen}
        function = self._function.prune([size.outputs[0] for size in read], result)
        axes = [axis for _, axis in read.values()]
        operation = nodes.FromWeights(function, list(self.graph.variables), axes)
        return operation, [x for x, _ in read.values()]


class Tracer:
    """Serves for one trace. The layers of the `distrusted` classes become opaque untried."""

    def __init__(self, model: Layer, streaming: bool, distrusted: Collection[type] = ()) -> None:
        self._model, self._distrusted = model, distrusted
        self._assembler = _Assembler(model, streaming)
        self._frames: list[_Frame] = []
        self._inlined: list[tuple[Layer, Nest]] = []
        # The symbolic tensor is kept beside its value, so that no other object takes its id.
        self._known: dict[int, tuple[keras.KerasTensor, GraphTensor]] = {}

    def trace(self, specs: Nest) -> tuple[Nest, list[Node], Nest, list[tuple[Layer, Nest]]]:
        """The fields of a `Graph` that follow its model."""
        inputs = _map(self._assembler.add_input, specs)
        try:
            outputs = self._trace_model(inputs)
        except Exception as error:  # The model takes or gives what no symbolic tensor stands for.
            self._assembler.nodes.clear()
            arguments = (inputs,), {"training": False}
            outputs = self._assembler.add(self._opaque(self._model, arguments, error))
        return inputs, self._assembler.nodes, outputs, self._inlined

    def _trace_model(self, inputs: Nest) -> Nest:
        model = self._model
        if type(model) in self._distrusted:
            raise ValueError(_UNCONFIRMED)
        layers = tree.layers(model)
        weights = [layer for layer in layers if isinstance(layer, Weight)]
        readers = {id(weight): functools.partial(self._read, weight) for weight in weights}
        with (
            symbolic.intercepting(layers, self._call),
            symbolic.marking_unknown_sizes(lambda x, axis: self._frames[-1].size_of(x, axis)),
            attention.taking_symbolic_tensors(),
            recording.replacing_calls(model, readers),
            symbolic.scratch_graph().as_default(),
        ):
            return self._values(model(self._symbolic(inputs), training=False))

    def _call(self, layer: Layer, /, *positional: Nest, **named: Nest) -> Nest:
        """Stands in for the symbolic call of `layer`."""
        positional, named = _map(self._noted, (positional, named))
        training = {"training": symbolic.inherited_training(layer)}
        arguments = self._values((positional, training | named))
        if kind := nodes.kind_of(layer):
            outputs = self._add(kind(self._path(layer), layer, arguments, None))
            for x in nests.leaves((positional, named), keras.KerasTensor):
                if self._assembler.has_lost_mask(self._known[id(x)][1]):
                    symbolic.with_mask(x, None)
            return outputs
        before = len(self._assembler.nodes)
        try:
            outputs = self._inline(layer, positional, named)
        except Exception as error:
            del self._assembler.nodes[before:]
            return self._add(self._opaque(layer, arguments, error))
        self._inlined.append((layer, arguments))
        return outputs

    def _inline(self, layer: Layer, positional: tuple[Nest, ...], named: dict[str, Nest]) -> Nest:
        if type(layer) in self._distrusted:
            raise ValueError(_UNCONFIRMED)
        reads_weights = tree.variables(layer) or tree.structured_matrices(layer)
        if reads_weights and layer.compute_dtype != layer.variable_dtype:
            raise ValueError("Keras casts its weights as it reads them")
        frame = _Frame(layer)
        self._frames.append(frame)
        try:
            with frame.graph.as_default():
                outputs = _map(self._noted, layer.call(*positional, **named))
                self._values(outputs)  # This adds the functions' nodes, under this layer's path.
        finally:
            self._frames.pop()
        if not all(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(outputs)):
            raise ValueError("one of its outputs does not come from its inputs")
        if effect := symbolic.first_effect(frame.graph):
            raise ValueError(f"it runs {effect}, which has an effect or draws random numbers")
        return outputs

    def _read(self, weight: Weight, call: Callable[[], tf.Tensor]) -> symbolic.Tensor:
        """Stands in for the `call` of a weight, so that a traced layer keeps it compressed."""
        graph = tf.compat.v1.get_default_graph()
        if not self._frames or graph is not self._frames[-1].graph:
            return call()
        return self._add(nodes.WeightNode(self._path(weight), weight, ((), {}), None))

    def _noted(self, x: object) -> object:
        """`x`, or a symbolic tensor for it if it comes from weights and sizes alone."""
        if not _is_unknown(x):
            return x
        operation, measured = self._frames[-1].operation(x)
        inputs = self._values(tuple(measured))
        return self._add(Node(self._path(operation), operation, (inputs, {}), None))

    def _add(self, node: Node) -> Nest:
        return self._symbolic(self._assembler.add(node))

    def _symbolic(self, values: Nest) -> Nest:
        def new(value: GraphTensor) -> keras.KerasTensor:
            x = symbolic.like(value.spec)
            self._known[id(x)] = x, dataclasses.replace(value, mask=None)
            return symbolic.with_mask(x, value.mask and new(value.mask))

        return _map(lambda leaf: new(leaf) if isinstance(leaf, GraphTensor) else leaf, values)

    def _values(self, nest: Nest) -> Nest:
        """`nest` with values for its symbolic tensors, and arrays for its constant ones."""
        return _map(self._value, nest)

    def _value(self, x: object) -> object:
        x = self._noted(x)
        if isinstance(x, keras.KerasTensor):
            self._add_functions(x)
            value, mask = self._known[id(x)][1], symbolic.mask_of(x)
            return value if mask is None else dataclasses.replace(value, mask=self._mask(mask))
        if isinstance(x, slice) and any(map(tf.is_symbolic_tensor, (x.start, x.stop, x.step))):
            raise ValueError("it slices by a size that is not fixed")
        return np.asarray(tf.get_static_value(x)) if tf.is_symbolic_tensor(x) else x

    def _mask(self, mask: symbolic.Tensor) -> GraphTensor:
        if not isinstance(value := self._value(mask), GraphTensor):
            raise ValueError("it makes a mask that does not come from its inputs")
        return value

    def _add_functions(self, last: keras.KerasTensor) -> None:
        """Adds the calls of `keras.ops` that lead to `last`. Keras has only noted them so far."""
        pending = [last]  # A chain of them can be longer than Python's stack.
        while pending:
            if id(pending[-1]) in self._known:
                pending.pop()
                continue
            operation, arguments, outputs = symbolic.origin(pending[-1])
            inputs = nests.leaves(arguments, keras.KerasTensor)
            if missing := [x for x in inputs if id(x) not in self._known]:
                pending += reversed(missing)
                continue
            if isinstance(operation, Layer):
                raise ValueError(f"it calls {operation.name}, a layer that the model does not hold")
            operation, arguments = self._with_sizes(operation, arguments)
            node = Node(self._path(operation), operation, self._values(arguments), None)
            values = keras.tree.flatten(self._assembler.add(node))
            self._known |= {id(x): (x, value) for x, value in zip(outputs, values, strict=True)}

    def _with_sizes(
        self, function: keras.Operation, arguments: Nest
    ) -> tuple[keras.Operation, Nest]:
        """The same call, in which any sizes among the options come from further arguments."""
        varying = {
            name: found
            for name, option in vars(function).items()
            if (found := list(filter(_is_unknown, keras.tree.flatten(option))))
        }
        if not varying:
            return function, arguments
        (name, sizes), (positional, named) = varying.popitem(), arguments
        read = [self._frames[-1].sizes.get(size.op) for size in sizes]
        # A reshape can work out one size, such as the batch times the frequencies, by itself.
        may_infer = name == "newshape" and not any(
            isinstance(size, int) and size == -1
            for size in keras.tree.flatten(vars(function)[name])
        )
        if varying or read.count(None) > may_infer or len(positional) != 1 or named:
            raise ValueError("it computes with a size that is not fixed")
        marks = iter(None if source else -1 for source in read)
        option = vars(function)[name]
        pattern = _map(lambda x: next(marks) if _is_unknown(x) else self._value(x), option)
        measured, axes = ([source[i] for source in read if source] for i in (0, 1))
        return nodes.WithSizes(function, name, pattern, axes), ((*positional, *measured), {})

    def _path(self, operation: keras.Operation) -> str:
        paths = self._assembler.paths
        if id(operation) in paths:
            return paths[id(operation)]
        owner = self._frames[-1].layer if self._frames else self._model
        path = paths.get(id(owner), owner.name)
        if isinstance(operation, Weight) or not isinstance(owner, keras.Function):
            return path
        return operation.name if owner is self._model else f"{path}/{operation.name}"

    def _opaque(self, layer: Layer, arguments: Nest, error: Exception) -> Opaque:
        source, reason = _source(layer, error), recording.one_line(error)
        return Opaque(self._path(layer), layer, arguments, None, source=source, reason=reason)


def _is_unknown(x: object) -> bool:
    return tf.is_symbolic_tensor(x) and tf.get_static_value(x) is None


def _source(layer: Layer, error: Exception) -> str:
    """The line of the layer's `call` at which `error` came, or else the line where that begins."""
    function = layer.function if isinstance(layer, keras.layers.Lambda) else type(layer).call
    code = getattr(inspect.unwrap(function), "__code__", type(layer).__call__.__code__)
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
    return f"{code.co_filename}:{lines[0] if lines else code.co_firstlineno}"
