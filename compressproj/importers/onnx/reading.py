"""From a file and the arguments of `from_onnx` to a checked Keras model."""

import collections
import graphlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import onnx

from compressproj.importers.onnx import (  # noqa: F401 (These have the rules.)
    arithmetic,
    convolutions,
    file,
    fourier,
    loops,
    products,
    rearranging,
    recurrent,
    slicing,
    state,
    steps,
)
from compressproj.importers.onnx.arguments import Arguments
from compressproj.importers.onnx.checking import Check
from compressproj.importers.onnx.interpreter import (
    Failure,
    Interpreter,
    UnknownOperator,
    label,
    values,
)
from compressproj.importers.onnx.original import Original
from compressproj.importers.onnx.ports import Port, Ports
from compressproj.importers.onnx.raising import Raiser
from compressproj.importers.onnx.trace import STEP_CLOCK, Clock, NeedsLength, Refusal, Timing, View

# The lengths that a free axis is followed through. Some files take only multiples of their strides.
_ANY_LENGTHS = (40_320, 40_321, 50_402, 50_403, 60_487, 70_573)
_MULTIPLES = tuple(n * 2**9 * 3**2 * 5**2 for n in (7, 11, 13, 17, 19, 23))
_MOST_ID = 100  # bounds the check's whole numbers, where no table does
_MOST_NAMED = 5  # nodes for each unknown operator


def model_of(arguments: Arguments, check: bool) -> keras.Model:
    proto = file.read(arguments.path)
    ports = Ports(proto.graph, arguments)
    ports.relax()
    causes: Sequence[Refusal] = []
    for clocks in _clocks(ports):
        try:
            reading = _Reading(proto, ports, clocks)
            original = _original(proto, ports, reading.squeezed)
            if check:
                reading.check(original)
            original.attach(reading.model)
            return reading.model
        except Failure as failure:
            causes = failure.causes
        except Refusal as fault:  # An earlier attempt says better why the length matters.
            causes = causes if causes and isinstance(fault, NeedsLength) else [fault]
        if not any(isinstance(cause, NeedsLength) for cause in causes):
            break
    raise ValueError(_explained(causes, ports))


def _original(proto: onnx.ModelProto, ports: Ports, squeezed: set[str]) -> Original:
    return Original(
        name=ports.arguments.path.name,
        content=proto.SerializeToString(),
        inputs={port.name: port.dtype for port in ports.inputs},
        outputs=ports.outputs,
        constants=ports.constants,
        state=dict(ports.arguments.state),
        zeros={port.name: np.zeros(port.sizes(), port.dtype) for port in ports.states},
        squeezed=squeezed,
    )


def _clocks(ports: Ports) -> Iterator[dict[Any, Clock]]:
    """Ways to read the free axes, by their names: as lengths of their own, as one, as multiples."""
    names = list(dict.fromkeys(port.shape[port.time] for port in ports.inputs if port.time))
    if len(names) > 1:
        yield {
            name: tuple(n + 5040 * i * (1 + k) for k, n in enumerate(_ANY_LENGTHS))
            for i, name in enumerate(names)
        }
    yield dict.fromkeys(names, _ANY_LENGTHS)
    if names:
        yield dict.fromkeys(names, _MULTIPLES)


class _Reading:
    """One attempt to make the `model`."""

    def __init__(self, proto: onnx.ModelProto, ports: Ports, clocks: dict[Any, Clock]) -> None:
        interpreter = Interpreter(file.opset(proto), len(_ANY_LENGTHS))
        self._graph, self._ports, self._trace = proto.graph, ports, interpreter.trace
        self._clock = STEP_CLOCK if ports.states else None
        self._raiser, given = Raiser(self._trace), dict[str, Any](ports.constants)
        inputs = [self._input(port, clocks, given) for port in ports.inputs]
        states = {}
        for port in ports.states:
            self._trace.name = port.name
            states[port.name] = self._trace.state(port.sizes(), STEP_CLOCK)
            given[port.name] = View(self._trace, states[port.name].ids, port.dtype)
        try:
            self._scope = interpreter.run(proto.graph, given)
            pairs = ports.arguments.state
            results = values(self._scope, [*ports.outputs, *pairs.values()])
        except (KeyError, graphlib.CycleError) as error:
            raise file.damaged(
                ports.arguments.path, f"no earlier node makes {error.args[-1]!r}"
            ) from None
        if any(isinstance(y, tuple) for y in results):
            raise Refusal("one of its outputs is a list of tensors", "Leave that out of `outputs`")
        views = list(map(self._trace.view, results))
        kept = len(ports.outputs)
        for (name, output), y in zip(pairs.items(), views[kept:], strict=True):
            if y.shape != states[name].shape:
                raise Refusal(
                    f"the state {name!r} has the shape {states[name].shape}, and {output!r} has "
                    f"{y.shape}",
                    "Pair each input with the output that it gets back, and give any free size in "
                    "shapes",
                )
            states[name].next = y.ids
        named = dict(zip(ports.outputs, views, strict=False))
        self.squeezed = self._without_batch(named)
        for name in self.squeezed:
            named[name] = (y := named[name]).aligned(range(y.ndim), range(-1, y.ndim))
        views = [steps.stepwise(named[name]) for name in ports.outputs]
        state.resolve(self._trace)
        outputs = list(map(self._output, views))
        name = _plain(ports.arguments.path.stem)
        self.model = keras.Model(*(x if len(x) > 1 else x[0] for x in (inputs, outputs)), name=name)

    def check(self, original: Original) -> None:
        calls = [source.call for source in self._trace.sources if source.call]
        tables = [len(call.options["rows"]) for call in calls if "rows" in call.options]
        ids = min(tables, default=_MOST_ID)
        check = Check(original, self._ports.inputs, ids)
        if not (found := check.differing(self.model)):
            return check.require_batch_first(self._graph, self._ports)
        inputs, how = found
        makers = {name: node for node in self._graph.node for name in node.output if name}
        views = {
            name: y
            for name in makers
            if isinstance(y := self._scope.get(name), View) and y.ids.size
        }
        kind = NeedsLength if any(port.time for port in self._ports.inputs) else Refusal
        fault = kind(
            f"against ONNX Runtime, {how}",
            "Please report this; check=False skips the comparison",
        )
        if name := check.first_difference(self.model, inputs, views, self._raiser.output):
            fault.node = label(makers[name])
        raise fault

    def _input(
        self, port: Port, clocks: dict[Any, Clock], given: dict[str, Any]
    ) -> keras.KerasTensor:
        time, sizes = port.time, [None if isinstance(n, str) else n for n in port.shape[1:]]
        clock = clocks[port.shape[time]] if time else self._clock
        self._trace.name = self._raiser.new.name = name = self._raiser.new.unique(_plain(port.name))
        source = self._trace.source([n for n in sizes if n and n > 1] or [1], port.dtype, clock)
        x = keras.Input([*[None] * bool(self._clock), *sizes], dtype=port.dtype.name, name=name)
        self._raiser.add_input(source, keras.ops.moveaxis(x, time, 1) if time and time > 1 else x)
        ids = source.ids.reshape(1, *(n or 1 for n in sizes))
        given[port.name] = View(
            self._trace, ids, port.dtype, Timing(time, clock) if time and clock else None
        )
        return x

    def _output(self, y: View) -> keras.KerasTensor:
        ids = y.ids if y.time is None else y.ids.take(0, y.time)
        tensor = self._raiser.output(ids[0, ...], y.clock or self._clock)
        return keras.ops.moveaxis(tensor, 1, y.time) if y.time and y.time > 1 else tensor

    def _without_batch(self, outputs: dict[str, View]) -> set[str]:
        """The outputs that gain a batch. One beside others that have theirs may be a state."""
        for name, y in outputs.items():
            if y.dtype.name not in arithmetic.TYPES or not y.ids.size:
                reason = f"its output {name!r} is empty or holds {y.dtype}"
                raise Refusal(reason, "Export the model in float32")
        others = [name for name, y in outputs.items() if y.shape[:1] == (1,)]
        odd = [name for name, y in outputs.items() if name not in others and y.ndim]
        if odd and others:
            call = self._ports.arguments.call(outputs=others)
            raise Refusal(
                f"for one example its output {odd[0]!r} has no first axis of size 1, which would "
                "be the batch",
                f"Pair it with an input in `state`, or leave it out: {call}",
            )
        return set(outputs) - set(others)


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("._-") or "model"


def _explained(causes: Sequence[Refusal], ports: Ports) -> str:
    unknown, others = collections.defaultdict(list), []
    for cause in causes:
        if isinstance(cause, UnknownOperator):
            node, _, operator = cause.node[:-1].rpartition(" (")
            unknown[operator].append(node)
            continue
        remedy = cause.remedy or "Replace that part of the model"
        if isinstance(cause, NeedsLength) and any(port.time for port in ports.inputs):
            remedy = f"Give the free axis a size: {ports.with_fixed_lengths()}"
        reason = f"at {cause.node}, {cause.reason}" if cause.node else cause.reason
        others.append(f"{reason[0].upper()}{reason[1:]}. {remedy}.")
    lines = []
    for operator, nodes in unknown.items():
        more = " and more" if len(nodes) > _MOST_NAMED else ""
        lines.append(f"{operator} is not supported, at {', '.join(nodes[:_MOST_NAMED])}{more}.")
    lines += others
    if unknown:
        lines.append("Replace those operators, or cut them off with onnx.utils.extract_model.")
    separator = "\n- " if len(lines) > 1 else " "
    return separator.join([f"Cannot read {ports.arguments.path}.", *lines])
