"""Puts the nodes of all operations together, between the graph's inputs and outputs."""

import numpy as np
import onnx
from onnx import helper

from compressproj.export.onnx import operations, recurrent
from compressproj.export.onnx.nodes import Name, Nodes
from compressproj.program import operations as op
from compressproj.program.builder import MOST_WIDTH, Unsupported
from compressproj.program.operations import Operation, Port, Program, Value

OPSET, IR_VERSION = 18, 8  # ONNX Runtime has read these since its version 1.14.

_LARGEST_FILE = 2**31 - 1


def content(program: Program, streaming: bool) -> bytes:
    """With `streaming`, the graph also takes `state` and gives `next_state`."""
    graph = _Writer(recurrent.with_fused_cells(program), streaming).graph()
    if (size := sum(len(constant.raw_data) for constant in graph.initializer)) > _LARGEST_FILE:
        raise Unsupported(f"its weights take {size:,} bytes, and a file holds 2 GB", "the model")
    opsets = [helper.make_opsetid("", OPSET)]
    options = {"ir_version": IR_VERSION, "opset_imports": opsets, "producer_name": "compressproj"}
    return helper.make_model(graph, **options).SerializeToString()


class _Writer:
    def __init__(self, program: Program, streaming: bool) -> None:
        self._program, self._streaming, self._n = program, streaming, Nodes()
        self._names: dict[Value, Name] = {}
        self._next_state: list[Name] = []
        self._state_used = 0

    def graph(self) -> onnx.GraphProto:
        program, n = self._program, self._n
        for port in program.inputs:
            rows = [0, 0 if port.value.sequence else 1, port.value.width]
            x = self._as_floats(port)
            is_shaped = port.value.sequence and len(port.shape) == 1
            self._names[port.value] = x if is_shaped else n("Reshape", x, rows)
        for operation in program.operations:
            self._write(operation)
        for port in program.outputs:
            leading = [0, 0] if port.value.sequence else [0]  # A 0 keeps the size of that axis.
            y = n("Reshape", self._names[port.value], [*leading, *port.shape])
            n.nodes.append(helper.make_node("Cast", [y], [port.name], to=_type(port)))
        inputs = [_described(port) for port in program.inputs]
        outputs = [_described(port) for port in program.outputs]
        if self._streaming:
            state = "state"
            if self._next_state:
                state = n("Squeeze", n.joined(self._next_state, 2), [1])
            n.nodes.append(helper.make_node("Identity", [state], ["next_state"]))
            shape: list[str | int] = ["batch", max(self._state_used, 1)]
            for ports, name in [(inputs, "state"), (outputs, "next_state")]:
                ports.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return helper.make_graph(n.nodes, "model", inputs, outputs, list(n.constants.values()))

    def _as_floats(self, port: Port) -> Name:
        """A run fails on a whole number that float32 would round, as it does in the runtime."""
        n = self._n
        x = port.name if port.dtype == "float32" else n.floats(port.name)
        lookups = [each for each in self._program.operations if isinstance(each, op.Lookup)]
        is_ids = any(port.value in lookup.inputs for lookup in lookups)  # Its table is the limit.
        if port.dtype not in ("int32", "int64", "uint32", "uint64") or is_ids:
            return x
        size = n("Abs", n("Cast", port.name, to=onnx.TensorProto.DOUBLE))
        most = n("Cast", MOST_WIDTH, to=onnx.TensorProto.DOUBLE)
        zeros = n("Gather", [0.0], n("Cast", n("Greater", size, most), to=onnx.TensorProto.INT64))
        n.nodes[-1].name = f"{port.name} must hold whole numbers up to {MOST_WIDTH:,}"
        return n("Add", x, zeros)

    def _write(self, operation: Operation) -> None:
        # An operation without inputs gets the graph's first, which tells the size of the batch.
        values = operation.inputs or [self._program.inputs[0].value]
        inputs = [self._names[value] for value in values]
        fields = operation.state if self._streaming else {}
        state = {name: self._next_part_of_state(width) for name, width in fields.items()}
        results, next_state = operations.written_with_state(operation, self._n, inputs, state)
        self._names.update(zip(operation.results, results, strict=True))
        self._next_state += [next_state[name] for name in fields]

    def _next_part_of_state(self, width: int) -> Name:
        begin, self._state_used = self._state_used, self._state_used + width
        return self._n("Unsqueeze", self._n.part("state", begin, begin + width), [1])


def _type(port: Port) -> int:
    dtype = "float32" if port.dtype == "bfloat16" else port.dtype  # NumPy has no such arrays.
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(port: Port) -> onnx.ValueInfoProto:
    leading = ["batch", f"{port.name}_steps"] if port.value.sequence else ["batch"]
    return helper.make_tensor_value_info(port.name, _type(port), [*leading, *port.shape])
