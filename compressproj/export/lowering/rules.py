"""The table of rules, and the walk over a model's graph that applies them."""

import dataclasses
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.export.formats import RULE_MODULES
from compressproj.export.lowering import precision
from compressproj.export.lowering.stages import stages_of
from compressproj.models.graph import Graph
from compressproj.models.nodes import GraphTensor, Node, Opaque, WeightNode
from compressproj.models.recording import CallError
from compressproj.program import operations as op
from compressproj.program.builder import Builder, Tensor, Unsupported
from compressproj.program.matrices import Stages

# A *rule* takes a layer or a function, and then the arguments of its call, with a `Tensor` or an
# array for each of Keras' tensors. It returns the outputs, with any new masks on them.
Rule = TypeVar("Rule", bound=Callable[..., Nest])

_RULES: dict[type, Callable[..., Nest]] = {}
MISSING: list[str] = []  # The private classes that a rule names, and that this Keras lacks.


class StructuredArray(np.ndarray):
    """A weight that a user's layer reads. A product with it can use its `stages` instead."""

    stages: Stages | None = None


def rule_for(*kinds: type | str) -> Callable[[Rule], Rule]:
    """A decorator: this rule lowers the calls of those classes, and of their subclasses.

    A class that Keras does not export is given by its path below `keras.src`, as "ops.nn.Gelu". If
    a release of Keras renames it, only the models that call it lose their export.
    """

    def decorate(rule: Rule) -> Rule:
        for kind in kinds:
            try:
                cls = pkgutil.resolve_name(f"keras.src.{kind}") if isinstance(kind, str) else kind
            except (ImportError, AttributeError):
                MISSING.append(str(kind))
            else:
                _RULES[cls] = rule
        return rule

    return decorate


def add_rules(rules: Mapping[type | str, Callable[..., Nest]]) -> None:
    """`rule_for`, for a table of short rules."""
    for kind, rule in rules.items():
        rule_for(kind)(rule)


def lower_call(operation: keras.Operation, *positional: Nest, **named: Nest) -> Nest:
    """The outputs of one call of a layer or a function, by the rule for its class."""
    rule = next((_RULES[cls] for cls in type(operation).__mro__ if cls in _RULES), None)
    if rule is None:
        raise Unsupported(f"this format has no {type(operation).__name__}")
    if isinstance(operation, keras.Layer) and operation.compute_dtype == "float64":
        raise precision.NeedsFloat64
    if isinstance(operation, keras.Layer) and operation.quantization_mode:
        raise Unsupported("Keras has quantized it")
    if named.pop("training", None):
        raise Unsupported("it is called with training=True")
    try:
        inspect.signature(rule).bind(operation, *positional, **named)
    except TypeError:  # A subclass may take other arguments than the class of its rule.
        raise Unsupported(f"this format has no {type(operation).__name__} called so") from None
    return rule(operation, *positional, **named)


def lower_traced(layer: keras.layers.Layer, x: Tensor) -> Nest:
    """Lowers a layer that the model's graph does not look into, from a graph of its own."""
    leading = [None, x.steps] if x.timed else [None]
    spec = tf.TensorSpec([*leading, *x.features], layer.input_dtype)
    try:
        return Lowering(Graph.of(layer, spec), [x.masked(None)], named=False).outputs
    except CallError as error:
        raise Unsupported(f"{error.layer.name} cannot be traced") from None


def input_tensor(builder: Builder, spec: tf.TypeSpec) -> Tensor:
    """An input's tensor, which is a sequence if the axis after the batch has no fixed size."""
    kinds = (spec.dtype.is_floating, spec.dtype.is_integer, spec.dtype.is_bool)
    if not isinstance(spec, tf.TensorSpec) or not any(kinds) or not spec.shape.rank:
        raise Unsupported(f"it takes {spec}, and not a dense batch of numbers")
    if spec.dtype == tf.float64:
        raise precision.NeedsFloat64
    timed = spec.shape.rank > 1 and spec.shape[1] is None
    features = spec.shape[1 + timed :]
    if not features.is_fully_defined():
        raise Unsupported(f"it takes the shape {spec.shape}, and only batch and steps may vary")
    return Tensor(builder, op.Value(features.num_elements(), timed), tuple(features), timed)


class Lowering:
    """Lowers all the nodes of a graph. If `named`, each operation gets the path of its node."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], named: bool = True) -> None:
        for module in RULE_MODULES:
            importlib.import_module(module)
        values = nests.leaves(graph.inputs, GraphTensor)
        self._known: dict[int, Tensor | np.ndarray] = {
            value.index: tensor for value, tensor in zip(values, inputs, strict=True)
        }
        for node in graph.nodes:
            if named:
                inputs[0].builder.name = node.path
            try:
                self._store(node, self._lowered(node))
            except Unsupported as fault:
                fault.path = node.path  # For a graph inside a layer, the outer graph's path wins.
                raise
        self.outputs = self.tensors(graph.outputs)

    def tensors(self, values: Nest) -> Nest:
        """`values` with tensors for the graph's values, and arrays for its weights."""
        return keras.tree.map_structure(self._tensor, values)

    def _tensor(self, leaf: object) -> object:
        if isinstance(leaf, keras.Variable | tf.Variable | tf.Tensor):
            return np.asarray(leaf)
        if not isinstance(leaf, GraphTensor):
            return leaf
        found = self._known[leaf.index]
        mask = leaf.mask and self._known[leaf.mask.index]
        if isinstance(found, Tensor):
            return found.masked(mask if isinstance(mask, Tensor) else None)
        return found

    def _lowered(self, node: Node) -> Nest:
        if isinstance(node, Opaque):
            raise Unsupported(f"its call cannot be traced at {node.source} ({node.reason})")
        if isinstance(node, WeightNode):
            held = node.operation.held(node.operation.name)
            weight = held.dense().reshape(node.operation.shape).view(StructuredArray)
            weight.stages = stages_of(held)
            return weight
        given = self.tensors(node.inputs)
        if not any(isinstance(x, Tensor) for x in given):  # It computes with weights alone.
            return keras.tree.map_structure(np.asarray, node.run([tf.constant(x) for x in given]))
        positional, named = self.tensors(node.arguments)
        builder = nests.leaves(given, Tensor)[0].builder
        before = len(builder.operations)
        results = lower_call(node.operation, *positional, **named)
        return precision.guarded(node, (positional, named), results, builder.operations[before:])

    def _store(self, node: Node, results: Nest) -> None:
        pairs = zip(keras.tree.flatten(node.outputs), keras.tree.flatten(results), strict=True)
        for value, result in pairs:
            if isinstance(result, Tensor) and result.timed:
                result = dataclasses.replace(result, steps=value.spec.shape[1])
            self._known[value.index] = result
            if value.mask and value.mask.index not in self._known:
                self._known[value.mask.index] = self._new_mask(node, result)

    def _new_mask(self, node: Node, result: Tensor) -> Tensor:
        """Unless its rule has made a mask, a layer hands on that of its first input."""
        mask = result.mask or self.tensors(node.inputs[0]).mask
        if mask is None:
            raise Unsupported("it makes a mask of its own")
        return mask
