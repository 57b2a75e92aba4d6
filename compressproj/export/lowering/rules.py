"""The table of rules, and the walk over a model's graph that applies them."""

import dataclasses
import importlib
import inspect
import math
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.export.formats import RULE_MODULES
from compressproj.export.lowering import precision
from compressproj.export.lowering.displaced import Displaced, for_each_example, plain
from compressproj.export.lowering.lengths import ByLength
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
_EXPRESSIONS: dict[type, Collection[str]] = {}  # See `rule_for`.
_TAKING_DISPLACED: set[Callable[..., Nest]] = set()
MISSING: list[str] = []  # The private classes that a rule names, and that this Keras lacks.


class StructuredArray(np.ndarray):
    """A weight that a user's layer reads. A product with it can use its `stages` instead."""

    stages: Stages | None = None


def rule_for(*kinds: type | str, expressions: Collection[str] = ()) -> Callable[[Rule], Rule]:
    """A decorator: this rule lowers the calls of those classes, and of their subclasses.

    A class that Keras does not export is given by its path below `keras.src`, as "ops.nn.Gelu". If
    a release of Keras renames it, only the models that call it lose their export.

    The arguments named in `expressions` reach the rule as an `Expression`, unless they are None.
    """

    def decorate(rule: Rule) -> Rule:
        for kind in kinds:
            try:
                cls = pkgutil.resolve_name(f"keras.src.{kind}") if isinstance(kind, str) else kind
            except (ImportError, AttributeError):
                MISSING.append(str(kind))
            else:
                _RULES[cls] = rule
                _EXPRESSIONS.update({cls: expressions} if expressions else {})
        return rule

    return decorate


def takes_displaced(rule: Rule) -> Rule:
    """A decorator: this rule gets a `Displaced` as it is."""
    _TAKING_DISPLACED.add(rule)
    return rule


def add_rules(rules: Mapping[type | str, Callable[..., Nest]]) -> None:
    """`rule_for`, for a table of short rules."""
    for kind, rule in rules.items():
        rule_for(kind)(rule)


def lower_call(operation: keras.Operation, *positional: Nest, **named: Nest) -> Nest:
    """The outputs of one call of a layer or a function, by the rule for its class."""
    rule = _rule_of(operation)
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


def _rule_of(operation: keras.Operation) -> Callable[..., Nest]:
    for cls in type(operation).__mro__:
        if cls in _RULES:
            return _RULES[cls]
    raise Unsupported(f"this format has no {type(operation).__name__}")


def _expressions_of(operation: keras.Operation) -> Collection[str]:
    return next((names for cls, names in _EXPRESSIONS.items() if isinstance(operation, cls)), ())


def lower_traced(layer: keras.layers.Layer, x: Tensor) -> Nest:
    """Lowers a layer that the model's graph does not look into, from a graph of its own."""
    leading = [None, x.steps] if x.timed else [None]
    spec = tf.TensorSpec([*leading, *x.features], layer.input_dtype)
    try:
        return Lowering(Graph.of(layer, spec), [x.masked(None)], named=False).outputs
    except CallError as error:
        raise Unsupported(f"{error.layer.name} cannot be traced") from None


def input_tensor(builder: Builder, spec: tf.TypeSpec, timed: bool = False) -> Tensor | Displaced:
    """An input's tensor: a sequence if `timed`, or if an axis after the batch has no fixed size."""
    kinds = (spec.dtype.is_floating, spec.dtype.is_integer, spec.dtype.is_bool)
    if not isinstance(spec, tf.TensorSpec) or not any(kinds) or not spec.shape.rank:
        raise Unsupported(f"it takes {spec}, and not a dense batch of numbers")
    if spec.dtype == tf.float64:
        raise precision.NeedsFloat64
    features = spec.shape.as_list()[1:]
    axis = 1 if timed else 1 + features.index(None) if None in features else 0
    steps = features.pop(axis - 1) if axis else None
    if None in features:
        raise Unsupported(f"it takes the shape {spec.shape}, and only batch and steps may vary")
    x = Tensor(builder, op.Value(math.prod(features), axis > 0), tuple(features), axis > 0, steps)
    return Displaced(x, axis, "") if axis > 1 else x


# What a tensor of the graph has become. The fault of a node is raised only once its output is
# needed, since a rule that reads an `Expression` may do without.
Lowered: TypeAlias = Tensor | np.ndarray | ByLength | Displaced | Unsupported


class Lowering:
    """Lowers all the nodes of a graph. If `named`, each operation gets the path of its node."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Tensor | Displaced], named: bool = True
    ) -> None:
        for module in RULE_MODULES:
            importlib.import_module(module)
        values = nests.leaves(graph.inputs, GraphTensor)
        self.known: dict[int, Lowered] = {
            value.index: tensor for value, tensor in zip(values, inputs, strict=True)
        }
        self.makers: dict[int, Node] = {}
        for node in graph.nodes:
            if named:
                plain(inputs[0]).builder.name = node.path
            results: Nest
            try:
                results = self._lowered(node)
            except Unsupported as fault:
                given = [self.known[value.index] for value in node.inputs]
                moved_by = [x.path for x in given if isinstance(x, Displaced) and x.path]
                if not any(fault is x for x in given) and fault.path not in moved_by:
                    fault.path = node.path  # For a graph inside a layer, the outer path wins.
                results = [fault] * len(keras.tree.flatten(node.outputs))
            self._store(node, results)
        self.outputs = self.tensors(graph.outputs, displaced=named)

    def tensors(self, values: Nest, rank: int | None = None, displaced: bool = False) -> Nest:
        """`values` with tensors for the graph's values, and arrays for its weights.

        What follows from lengths alone becomes a sequence, beside tensors of that `rank`. With
        `displaced`, a `Displaced` stays one.
        """

        def tensor(leaf: object) -> object:
            found = self._tensor(leaf, rank)
            return found.tensor() if isinstance(found, Displaced) and not displaced else found

        return keras.tree.map_structure(tensor, values)

    def _tensor(self, leaf: object, rank: int | None) -> object:
        if isinstance(leaf, keras.Variable | tf.Variable | tf.Tensor):
            return np.asarray(leaf)
        if not isinstance(leaf, GraphTensor):
            return leaf
        found = self.known[leaf.index]
        if isinstance(found, Unsupported):
            raise found
        if isinstance(found, ByLength):
            found = found.tensor(rank)
        if isinstance(found, Tensor):
            mask = leaf.mask and self._tensor(leaf.mask, None)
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
        given = [self.known[value.index] for value in node.inputs]
        faults = nests.leaves(given, Unsupported)
        if faults and not _expressions_of(node.operation):
            raise faults[0]
        if not faults:
            if by_length := ByLength.of(node, given):
                return by_length
            if not any(
                isinstance(x, Tensor | ByLength | Displaced) for x in given
            ):  # Only weights.
                results = node.run([tf.constant(x) for x in given])
                return keras.tree.map_structure(np.asarray, results)
        orders = {x.order for x in given if isinstance(x, Displaced)}
        if orders and _rule_of(node.operation) in _TAKING_DISPLACED:
            positional, named = self._arguments(node, displaced=True)
            return lower_call(node.operation, *positional, **named)
        if any(isinstance(order, str) for order in orders):
            arguments = self._arguments(node, displaced=True)
            return for_each_example(lambda a: lower_call(node.operation, *a[0], **a[1]), arguments)
        positional, named = arguments = self._arguments(node)
        if not (tensors := nests.leaves(arguments, Tensor)):
            raise Unsupported("only its mask or its bias comes from the inputs")
        operations = tensors[0].builder.operations
        before = len(operations)
        results = lower_call(node.operation, *positional, **named)
        return precision.guarded(node, arguments, results, operations[before:])

    def _arguments(self, node: Node, displaced: bool = False) -> tuple[list[Nest], dict[str, Nest]]:
        rule, (positional, named) = _rule_of(node.operation), node.arguments
        unlowered = _expressions_of(node.operation)
        rank = max(len(value.spec.shape) for value in node.inputs)

        def argument(name: str, given: Nest) -> Nest:
            if given is not None and name in unlowered:
                return Expression(self, given)
            return self.tensors(given, rank, displaced)

        names = [*list(inspect.signature(rule).parameters)[1:], *[""] * len(positional)]
        pairs = zip(names, positional, strict=False)
        return [argument(*pair) for pair in pairs], {k: argument(k, v) for k, v in named.items()}

    def _store(self, node: Node, results: Nest) -> None:
        pairs = zip(keras.tree.flatten(node.outputs), keras.tree.flatten(results), strict=True)
        for value, result in pairs:
            if not isinstance(value, GraphTensor):
                continue
            if isinstance(result, Tensor) and result.timed:
                result = dataclasses.replace(result, steps=value.spec.shape[1])
            if isinstance(result, Unsupported):
                result.path = result.path or node.path
            self.known[value.index], self.makers[value.index] = result, node
            if value.mask and value.mask.index not in self.known:
                self.known[value.mask.index] = self._new_mask(node, result)

    def _new_mask(self, node: Node, result: Lowered) -> Lowered:
        """Unless its rule has made a mask, a layer hands on that of its first input."""
        if isinstance(result, Unsupported):
            return result
        if isinstance(result, Tensor) and result.mask:
            return result.mask
        if first := node.inputs[0].mask:
            return self.known[first.index]
        return Unsupported("it makes a mask of its own", node.path)


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """An argument with the calls that have made it, for a rule that takes those apart."""

    lowering: Lowering
    given: Nest

    @property
    def lowered(self) -> Lowered:
        if isinstance(self.given, GraphTensor):
            return self.lowering.known[self.given.index]
        return np.asarray(self.given)

    @property
    def constant(self) -> np.ndarray | None:
        """The argument as an array for one example, if the inputs do not change it."""
        if isinstance(found := self.lowered, np.ndarray):
            return found
        if isinstance(found, Tensor):
            for each in found.builder.operations:
                if isinstance(each, op.Constant) and each.results[0] is found.value:
                    return each.row.reshape(1, *found.features)
        return None

    @property
    def shape(self) -> tuple[int | None, ...]:
        is_tensor = isinstance(self.given, GraphTensor)
        return tuple(self.given.spec.shape) if is_tensor else np.shape(self.given)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def node(self) -> Node:
        return self.lowering.makers[self.given.index]

    @property
    def kind(self) -> str | None:
        """The class name of the call that has made the argument, if one of Keras' or ours has."""
        is_made = isinstance(self.given, GraphTensor) and self.given.index in self.lowering.makers
        if not is_made or isinstance(self.node, Opaque):
            return None
        return type(self.node.operation).__name__

    @property
    def operands(self) -> list["Expression"]:
        """The positional arguments of that call."""
        return [Expression(self.lowering, x) for x in keras.tree.flatten(self.node.arguments[0])]

    def lowered_with(self, operands: Sequence[object]) -> Nest:
        """Lowers that call again, for other operands."""
        positional = keras.tree.pack_sequence_as(self.node.arguments[0], operands)
        return lower_call(self.node.operation, *positional)
