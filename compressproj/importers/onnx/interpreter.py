"""Goes through the nodes of a graph, folds those that it can, and applies a rule to each other."""

import collections
import dataclasses
import graphlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from compressproj.importers.onnx.trace import (
    NeedsLength,
    Refusal,
    Size,
    Trace,
    Value,
    Varying,
    View,
    check_size,
    size_of,
)
from compressproj.models.recording import one_line
from compressproj.program.builder import MOST_WIDTH

Rule = TypeVar("Rule", bound=Callable[["Node"], Any])
RULES: dict[str, Callable[["Node"], Any]] = {}  # Each gives its node's value, or a list of them.

_NOT_INFERRED = ("If", "Loop", "Scan", "SplitToSequence", "SequenceAt")  # Their rules do all.
_RANDOM = re.compile("Random|Bernoulli|Multinomial")
_MOST_SHOWN = 4096  # Shape inference is shown the constants of up to so many numbers.
_MOST_FOLDED = 2**28  # numbers in all folded constants, beyond a few times those of the file
_MOST_NODES = 2**17  # with those of all bodies, each time that they are read


def rule_for(*operators: str) -> Callable[[Rule], Rule]:
    def decorate(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return decorate


class UnknownOperator(Refusal):
    pass


class Failure(Exception):
    """Stands for the outputs of nodes that could not be read. It counts if those are needed."""

    def __init__(self, causes: Sequence[Refusal]) -> None:
        self.causes = list(dict.fromkeys(causes))


Scope = MutableMapping[str, Value | Failure]


@dataclasses.dataclass
class Node:
    """A node with its inputs' values, and the shapes and types that ONNX gives its outputs."""

    interpreter: "Interpreter"
    proto: onnx.NodeProto
    inputs: list[Any]  # An input that is left out is None.
    options: dict[str, Any]
    scope: Scope
    shapes: list[tuple[Size, ...]] = dataclasses.field(default_factory=list)
    dtypes: list[np.dtype] = dataclasses.field(default_factory=list)

    @property
    def trace(self) -> Trace:
        return self.interpreter.trace

    @property
    def kind(self) -> str:
        return self.proto.op_type

    @property
    def x(self) -> View:
        return self.trace.view(self.inputs[0])

    def given(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def constant(self, index: int, option: str = "", default: Any = None) -> Any:
        """That input, which in older opsets was that `option`."""
        found = self.given(index)
        if isinstance(found, View | Varying):
            fault = NeedsLength if isinstance(found, Varying) else Refusal
            raise fault(f"its input {self.proto.input[index]!r} is not constant")
        found = self.options.get(option, default) if found is None else found
        return None if found is None else np.asarray(found)

    def evaluated(self, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        """The outputs for those inputs, by ONNX's own definition."""
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        proto.domain = ""
        proto.input[:] = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        proto.output[:] = [f"y{i}" for i in range(len(proto.output))]
        feed = {name: x for name, x in zip(proto.input, inputs, strict=True) if name}
        ins, outs = (map(helper.make_empty_tensor_value_info, x) for x in (feed, proto.output))
        graph = helper.make_graph([proto], "node", list(ins), list(outs))
        opsets = {"": self.interpreter.opset}
        with np.errstate(all="ignore"):
            return list(map(np.asarray, ReferenceEvaluator(graph, opsets).run(None, feed)))


class Interpreter:
    """Reads one file, with so many `trials` for the lengths of its free axes."""

    def __init__(self, opset: int, trials: int) -> None:
        self.trace, self.opset, self.trials = Trace(), opset, trials
        self._room, self._nodes = _MOST_FOLDED, 0

    def run(self, graph: onnx.GraphProto, given: Mapping[str, Value], outer: Any = None) -> Scope:
        """All the graph's values by name. A body also sees those of the `outer` scope."""
        scope: Scope = collections.ChainMap(dict(given), outer or {})
        for tensor in graph.initializer:
            if tensor.name not in given:
                array = scope[tensor.name] = numpy_helper.to_array(tensor)
                self._room += 8 * array.size
        for proto in _in_order(graph):
            inputs = [scope[name] if name else None for name in proto.input]
            causes = [cause for x in inputs if isinstance(x, Failure) for cause in x.causes]
            try:
                if causes and _operator(proto) in RULES:
                    raise Failure(causes)
                results = self._read(proto, inputs, scope)
            except Failure as failure:
                results = [failure] * len(proto.output)
            except Exception as error:  # An odd or damaged node may fail in any way.
                fault = error if isinstance(error, Refusal) else _misread(error, inputs)
                fault.node = label(proto)
                results = [Failure([*causes, fault])] * len(proto.output)
            scope.update((name, y) for name, y in zip(proto.output, results, strict=False) if name)
        return scope

    def _read(self, proto: onnx.NodeProto, inputs: list[Any], scope: Scope) -> list[Any]:
        operator, self._nodes = _operator(proto), self._nodes + 1
        is_known = not any(isinstance(x, View | Failure | tuple) for x in inputs)
        may_fold = is_known and onnx.defs.has(operator) and not _RANDOM.match(operator)
        if operator not in RULES and not may_fold:
            raise UnknownOperator("")
        if self._nodes > _MOST_NODES:
            raise Refusal(f"the file has over {_MOST_NODES:,} nodes, with its loops written out")
        if operator != "SequenceAt" and any(isinstance(x, tuple) for x in inputs):
            raise Refusal("it takes a list of tensors, which only SequenceAt may")
        schema = onnx.defs.get_schema(operator, self.opset)
        defaults = [each.default_value for each in schema.attributes.values()]
        options = {a.name: _decoded(a) for a in [*defaults, *proto.attribute] if a.type}
        node = Node(self, proto, inputs, options, scope)
        self.trace.name = _layer_name(proto)
        if operator not in _NOT_INFERRED:
            self._infer(node, schema)
            if may_fold and all(isinstance(n, int) for shape in node.shapes for n in shape):
                return self._folded(node)
            if operator not in RULES:
                raise NeedsLength("it makes a constant as long as the free axis")
            for shape in node.shapes:
                check_size([n for n in shape if isinstance(n, int)])
                if sum(not isinstance(n, int) for n in shape) > 1:
                    raise NeedsLength("it makes a tensor with two free axes")
        results = RULES[operator](node)
        results = results if isinstance(results, list) else [results]
        for y, shape in zip(results, node.shapes, strict=False):
            if not isinstance(y, Failure) and tuple(y.shape) != shape:
                fault = Refusal if all(isinstance(n, int) for n in shape) else NeedsLength
                raise fault("no Keras layer gives an output of its shape")
        for place, (y, dtype) in enumerate(zip(results, node.dtypes, strict=False)):
            if isinstance(y, View) and y.dtype != dtype:  # The model has float32 for float64.
                results[place] = View(self.trace, y.ids, dtype, y.timing)
        return [self._simplest(y) for y in results]

    def _simplest(self, y: Any) -> Any:
        """A view of constants is a constant."""
        found = self.trace.values(y.ids) if isinstance(y, View) and not y.timing else None
        return y if found is None else found.astype(y.dtype)

    def _infer(self, node: Node, schema: onnx.defs.OpSchema) -> None:
        """ONNX checks the node, and finds its outputs' sizes before any memory is taken."""
        named = {name: x for name, x in zip(node.proto.input, node.inputs, strict=True) if name}
        varies = any(map(_varies, node.inputs))
        proto, found = node.proto, []
        if proto.domain:
            proto = helper.make_node(node.kind, proto.input, proto.output)
            proto.attribute.extend(node.proto.attribute)
        for trial in range(self.trials if varies else 1):
            types, data = {"": onnx.TypeProto()}, {}
            for name, x in named.items():
                shape = [n if isinstance(n, int) else n[trial] for n in x.shape]
                types[name] = helper.make_tensor_type_proto(
                    helper.np_dtype_to_tensor_dtype(x.dtype), shape
                )
                if not isinstance(x, View) and math.prod(shape) <= _MOST_SHOWN:
                    data[name] = numpy_helper.from_array(_at(x, trial))
            opsets = [helper.make_opsetid("", self.opset)]
            made = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
            found.append([made.get(name, onnx.TypeProto()).tensor_type for name in proto.output])
        for trials in zip(*found, strict=True):
            dims = [
                [d.dim_value if d.HasField("dim_value") else -1 for d in t.shape.dim]
                for t in trials
            ]
            if not trials[0].HasField("shape") or np.min(dims, initial=0) < 0:
                break
            node.shapes.append(tuple(map(size_of, zip(*dims, strict=True))))
            node.dtypes.append(helper.tensor_dtype_to_np_dtype(trials[0].elem_type))

    def _folded(self, node: Node) -> list[Value]:
        largest = max((math.prod(x.shape) for x in node.inputs if x is not None), default=0)
        if len(node.shapes) < len(node.proto.output) and node.kind in ("Range", "Expand", "Tile"):
            raise Refusal("the size of its output is not known")
        for shape in node.shapes:
            count = math.prod(n for n in shape if isinstance(n, int))
            self._room -= count
            if node.kind != "Constant" and (count > MOST_WIDTH + 4 * largest or self._room < 0):
                raise Refusal(f"it makes a constant of {count:,} numbers, which is too large")
        count = self.trials if any(isinstance(x, Varying) for x in node.inputs) else 1
        trials = [node.evaluated([_at(x, trial) for x in node.inputs]) for trial in range(count)]
        return [known(each) for each in zip(*trials, strict=True)]


def known(trials: Sequence[np.ndarray]) -> Varying | np.ndarray:
    is_fixed = all(np.array_equal(each, trials[0]) for each in trials[1:])
    return np.asarray(trials[0]) if is_fixed else Varying(np.stack(trials))


def values(scope: Scope, names: Sequence[str]) -> list[Any]:
    """Raises the `Failure` of any of them."""
    found = [scope[name] for name in names]
    if causes := [cause for x in found if isinstance(x, Failure) for cause in x.causes]:
        raise Failure(causes)
    return found


def nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """With those of all bodies."""
    for node in graph.node:
        yield node
        yield from (
            inner for each in node.attribute if each.HasField("g") for inner in nodes(each.g)
        )


def label(proto: onnx.NodeProto) -> str:
    """How an error names the node."""
    return f"{proto.name or next(filter(None, proto.output))} ({_operator(proto)})"


def _at(x: Varying | np.ndarray, trial: int) -> np.ndarray:
    return np.asarray(x.trials[trial]) if isinstance(x, Varying) else x


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Some exporters do not sort their nodes."""
    makers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    needs = {}
    for i, node in enumerate(graph.node):
        inner = [each for a in node.attribute if a.HasField("g") for each in nodes(a.g)]
        own = {name for each in inner for name in each.output}
        needs[i] = {
            makers[x] for each in [node, *inner] for x in each.input if x in makers and x not in own
        }
    is_sorted = all(max(before, default=-1) < i for i, before in needs.items())
    order = needs if is_sorted else graphlib.TopologicalSorter(needs).static_order()
    return [graph.node[i] for i in order]


def _operator(proto: onnx.NodeProto) -> str:
    return proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"


def _decoded(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [each.decode() for each in value]
    return value.decode() if isinstance(value, bytes) else value


def _layer_name(proto: onnx.NodeProto) -> str:
    """PyTorch's name for the module if a weight still has that, and else the node's."""
    modules = [match[1] for x in proto.input[1:] if (match := re.fullmatch(r"(.+)\.weight\w*", x))]
    name = modules[0] if modules else proto.name or proto.op_type.lower()
    return re.sub(r"[^A-Za-z0-9_.-]+", ".", name).strip("._-") or proto.op_type.lower()


def _varies(x: object) -> bool:
    return isinstance(x, Varying) or (isinstance(x, View) and bool(x.timing))


def _misread(error: Exception, inputs: Sequence[object]) -> Refusal:
    kind = NeedsLength if any(map(_varies, inputs)) else Refusal
    remedy = "Check the shapes, or export the file again with a batch of 1"
    return kind(f"it does not fit its inputs ({one_line(error)})", remedy)
