"""A Keras model as a list of typed nodes, each after the nodes whose outputs it reads.

Nested models are inlined, and so are users' layers, whose `call` is traced on symbolic tensors.
A layer that cannot be traced becomes one `Opaque` node, which runs its `call` as it is.
"""

import dataclasses
import warnings
from collections.abc import Callable, Collection

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import symbolic, tracking
from compressproj.core.nests import Nest
from compressproj.models import equivalence, isolation, nodes, recording, tree
from compressproj.models.nodes import GraphTensor, Node
from compressproj.models.recording import Call, CallError
from compressproj.models.tracer import Tensors, Tracer, fetch


@dataclasses.dataclass(frozen=True)
class Graph:
    """`model` at inference. `inputs` and `outputs` are nested as the model's own.

    They hold `GraphTensor`s. The nodes call the model's own layers, so they follow its weights.
    """

    model: Layer
    inputs: Nest
    nodes: list[Node]
    outputs: Nest
    inlined: list[tuple[Layer, Nest]]  # each call of a layer that was traced, with its arguments

    @classmethod
    def of(
        cls, model: Layer, specs: Nest, sample: Nest = None, *, streaming: bool = False
    ) -> "Graph":
        """The graph for inputs of `specs`. With `streaming` they are chunks of a sequence.

        A user's `call` may act otherwise on symbolic tensors than on real ones. So a trace of one
        is kept only if it gives the model's outputs on `sample` and on seeded batches.
        Raises `CallError` if a layer cannot be called in any TensorFlow graph.
        """

        def traced(distrusted: Collection[type] = ()) -> Graph:
            with isolation.preserved(), warnings.catch_warnings(action="ignore"):
                return cls(model, *Tracer(model, streaming, distrusted).trace(specs))

        graph, suspects = traced(), _users_classes(model)
        if not suspects or any(node.operation is model for node in graph.nodes):
            return graph
        if answers := equivalence.Answer.at_several_lengths(model, sample, specs):
            if graph._gives(answers):
                return graph
            for suspect in suspects:
                if suspect is not type(model) and (graph := traced([suspect]))._gives(answers):
                    return graph
        return traced([type(model)])

    @property
    def specs(self) -> Nest:
        return keras.tree.map_structure(lambda value: value.spec, self.inputs)

    @property
    def calls(self) -> list[Node]:
        """The nodes, each after the calls of layers inside it."""
        return [call for node in self.nodes for call in node.calls]

    @property
    def layers(self) -> list[tuple[str, Layer]]:
        """The layers of the nodes and all layers inside those, each with its path."""
        paths = self.paths
        return [
            (paths.get(id(layer), node.path), layer)
            for node in self.nodes
            if isinstance(node, nodes.LayerNode)
            for _, layer in tree.walk(node.operation)
        ]

    @property
    def paths(self) -> dict[int, str]:
        """The path of each layer and function, by its `id`."""
        return tree.paths(self.model) | {id(node.operation): node.path for node in self.nodes}

    @property
    def state_sizes(self) -> list[int]:
        return [size for node in self.nodes for size in node.state_sizes]

    def run(self, inputs: Nest) -> Nest:
        """The outputs, with their masks."""
        return self._run(inputs, lambda node, given: node.run(given))

    def record(self, inputs: Nest) -> dict[Node, list[Call]]:
        """For one eager run, the calls inside each node and last its own. Raises `CallError`."""
        seen: dict[Node, list[Call]] = {}

        def runner(node: Node, inputs: list[tf.Tensor]) -> Nest:
            seen[node] = _recorded(node, inputs)
            return seen[node][-1].outputs

        self._run(inputs, runner)
        return seen

    def _run(self, inputs: Nest, runner: Callable[[Node, list[tf.Tensor]], Nest]) -> Nest:
        tensors: Tensors = {}
        _store(self.inputs, inputs, tensors)
        for node in self.nodes:
            results = runner(node, [fetch(value, tensors) for value in node.inputs])
            _store(node.outputs, results, tensors)
        return keras.tree.map_structure(
            lambda leaf: fetch(leaf, tensors) if isinstance(leaf, GraphTensor) else leaf,
            self.outputs,
        )

    def _gives(self, answers: list[equivalence.Answer]) -> bool:
        try:
            with isolation.isolated(self.model):
                found = [self.run(answer.inputs) for answer in answers]
        except Exception:  # The model took these batches, so any fault is the trace's.
            return False
        return all(a.deviation(y) is None for a, y in zip(answers, found, strict=True))


def _recorded(node: Node, inputs: list[tf.Tensor]) -> list[Call]:
    inner: list[Call] = []
    if isinstance(node, nodes.LayerNode):
        with recording.calls(node.operation) as calls:
            outputs = node.run(inputs)
        inner = [call for call in calls if call.layer is not node.operation]
    else:
        try:
            outputs = node.run(inputs)
        except Exception as error:
            raise CallError(node.operation, error) from None
    return [*inner, Call(node.operation, (tuple(inputs), {}), outputs)]


def _store(values: Nest, results: Nest, tensors: Tensors) -> None:
    for value, x in zip(keras.tree.flatten(values), keras.tree.flatten(results), strict=True):
        if isinstance(value, GraphTensor):
            tensors[value.index] = x
            if value.mask is not None:
                tensors.setdefault(value.mask.index, symbolic.mask_of(x))


def _users_classes(model: Layer) -> list[type]:
    """The classes of the layers that run a user's code, with the inner layers' first."""
    layers = [layer for _, layer in tree.walk(model) if nodes.kind_of(layer) is None]
    own = [type(layer) for layer in reversed(layers) if not tracking.is_plain_model(type(layer))]
    return list(dict.fromkeys(own))
