"""Puts the nodes of all operations together, between the graph's inputs and outputs."""

import numpy as np
import onnx
from onnx import helper

from compressproj.export.onnx import operations, recurrent
from compressproj.export.onnx.nodes import Name, Nodes
from compressproj.export.onnx.state import StatePorts
from compressproj.program import operations as op
from compressproj.program.builder import MOST_WIDTH, Unsupported
from compressproj.program.program import Port, Program

OPSET, IR_VERSION = 18, 8  # ONNX Runtime has read these since its version 1.14.

_LARGEST_FILE = 2**31 - 1


def content(program: Program, streaming: bool) -> bytes:
    """With `streaming`, the graph also takes `state` and gives `next_state`."""
    graph = _graph(recurrent.with_fused_cells(program), streaming)
    if (size := sum(len(constant.raw_data) for constant in graph.initializer)) > _LARGEST_FILE:
        raise Unsupported(f"its weights take {size:,} bytes, and a file holds 2 GB", "the model")
    opsets = [helper.make_opsetid("", OPSET)]
    options = {"ir_version": IR_VERSION, "opset_imports": opsets, "producer_name": "compressproj"}
    return helper.make_model(graph, **options).SerializeToString()


def _graph(program: Program, streaming: bool) -> onnx.GraphProto:
    n = Nodes()
    names = {port.value: _input(n, port, program) for port in program.inputs}
    ports = StatePorts(n, program.rates()) if streaming else None
    if streaming and (multiple := program.step_multiple) > 1:
        chunk = max(program.inputs, key=lambda port: port.value.sequence)
        is_uneven = n.flags(n("Mod", n.size(chunk.name, chunk.steps_axis), [multiple]))
        fault = f"{chunk.name} must have a multiple of {multiple} steps"
        names[chunk.value] = n(
            "Add", names[chunk.value], n.floats(n.zeros_unless(is_uneven, fault))
        )
    for operation in program.operations:
        # An operation without inputs gets the graph's first, which tells the size of the batch.
        given = [names[value] for value in operation.inputs or [program.inputs[0].value]]
        state = ports.read(operation, given[0]) if ports else {}
        results, next_state = operations.written(operation, n, given, state)
        names.update(zip(operation.results, results, strict=True))
        if ports:
            ports.write(operation, state, next_state)
    for port in program.outputs:
        leading = [0, 0] if port.value.sequence else [0]  # A 0 keeps the size of that axis.
        y = n("Reshape", names[port.value], [*leading, *port.shape])
        y = n("Transpose", y, perm=_axes(port)) if port.steps_axis > 1 else y
        n.nodes.append(helper.make_node("Cast", [y], [port.name], to=_type(port)))
    states, next_states = ports.finish() if ports else ([], [])
    inputs = [*map(_described, program.inputs), *states]
    outputs = [*map(_described, program.outputs), *next_states]
    return helper.make_graph(n.nodes, "model", inputs, outputs, list(n.constants.values()))


def _input(n: Nodes, port: Port, program: Program) -> Name:
    """Rows of floats. A run fails on a whole number that float32 would round, as in the runtime."""
    x = port.name if port.dtype == "float32" else n.floats(port.name)
    lookups = [each for each in program.operations if isinstance(each, op.Lookup)]
    is_ids = any(port.value in lookup.inputs for lookup in lookups)  # Its table is the limit.
    if port.dtype in ("int32", "int64", "uint32", "uint64") and not is_ids:
        too_large = n("Greater", n("Abs", n.doubles(port.name)), n.doubles(MOST_WIDTH))
        fault = f"{port.name} must hold whole numbers up to {MOST_WIDTH:,}"
        x = n("Add", x, n.floats(n.zeros_unless(too_large, fault)))
    x = n("Transpose", x, perm=np.argsort(_axes(port)).tolist()) if port.steps_axis > 1 else x
    if port.value.sequence and len(port.shape) == 1:
        return x
    return n("Reshape", x, [0, 0 if port.value.sequence else 1, port.value.width])


def _type(port: Port) -> int:
    dtype = "float32" if port.dtype == "bfloat16" else port.dtype  # NumPy has no such arrays.
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(port: Port) -> onnx.ValueInfoProto:
    leading = ["batch", f"{port.name}_steps"] if port.value.sequence else ["batch"]
    sizes: list[str | int] = [*leading, *port.shape]
    return helper.make_tensor_value_info(port.name, _type(port), [sizes[a] for a in _axes(port)])


def _axes(port: Port) -> list[int]:
    """The axes of `[batch, steps, *shape]`, in the port's order."""
    axes = list(range(1 + port.value.sequence + len(port.shape)))
    if port.value.sequence:
        axes.insert(port.steps_axis, axes.pop(1))
    return axes
