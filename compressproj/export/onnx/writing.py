"""Puts the nodes of all operations together, between the graph's inputs and outputs."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from compressproj.export.onnx import operations, recurrent
from compressproj.export.onnx.nodes import Name, Nodes, NotInOnnx
from compressproj.program import operations as op
from compressproj.program.operations import LINEAR, Operation, Port, Program, Value
from compressproj.program.tensors import MOST_WIDTH

OPSET, IR_VERSION = 18, 8  # ONNX Runtime has read these since its version 1.14.

_LARGEST_FILE = 2**31 - 1


def content(program: Program, streaming: bool) -> bytes:
    """With `streaming`, the graph also takes `state` and gives `next_state`."""
    graph = _Writer(program, streaming).graph()
    if (size := sum(len(constant.raw_data) for constant in graph.initializer)) > _LARGEST_FILE:
        raise NotInOnnx("the model", f"its weights take {size:,} bytes, and a file holds 2 GB")
    opsets = [helper.make_opsetid("", OPSET)]
    options = {"ir_version": IR_VERSION, "opset_imports": opsets, "producer_name": "compressproj"}
    return helper.make_model(graph, **options).SerializeToString()


class _Writer:
    def __init__(self, program: Program, streaming: bool) -> None:
        self._program, self._streaming, self._n = program, streaming, Nodes()
        self._names: dict[Value, Name] = {}
        self._next_state: list[Name] = []
        self._state_used = 0
        self._kernels = _fused_kernels(program)

    def graph(self) -> onnx.GraphProto:
        program, n = self._program, self._n
        for port in program.inputs:
            rows = [0, 0 if port.value.sequence else 1, port.value.width]
            x = self._as_floats(port)
            is_shaped = port.value.sequence and len(port.shape) == 1
            self._names[port.value] = x if is_shaped else n("Reshape", x, rows)
        for operation in program.operations:
            if operation not in self._kernels.values():
                results = self._written(operation)
                listed = [results] if isinstance(results, str) else results
                self._names.update(zip(operation.results, listed, strict=True))
        for port in program.outputs:
            y = n(
                "Reshape", self._names[port.value], [*[0] * (1 + port.value.sequence), *port.shape]
            )
            n.nodes.append(helper.make_node("Cast", [y], [port.name], to=_type(port)))
        inputs, outputs = (
            list(map(_described, ports)) for ports in (program.inputs, program.outputs)
        )
        if self._streaming:
            state = (
                n("Squeeze", n.joined(self._next_state, 2), [1]) if self._next_state else "state"
            )
            n.nodes.append(helper.make_node("Identity", [state], ["next_state"]))
            shape: list[str | int] = ["batch", max(self._state_used, 1)]
            inputs.append(helper.make_tensor_value_info("state", onnx.TensorProto.FLOAT, shape))
            outputs.append(
                helper.make_tensor_value_info("next_state", onnx.TensorProto.FLOAT, shape)
            )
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

    def _written(self, operation: Operation) -> Name | Sequence[Name]:
        n, state = self._n, self._state(operation)
        kernel = self._kernels.get(operation)
        values = [*(kernel or operation).inputs[:1], *operation.inputs[1:]]
        inputs = [self._names[value] for value in values]
        results: Name | Sequence[Name]
        if isinstance(operation, op.Constant):
            batch_like = self._names[self._program.inputs[0].value]
            return n("Add", n.zeros(batch_like, 1), operation.row)
        if isinstance(operation, op.Recurrent):
            sequences, initial = inputs[: 1 + operation.masked], inputs[1 + operation.masked :]
            start = initial or state
            if initial and state:
                start = recurrent.resumed(n, operation, initial, state)
            if kernel:
                results = recurrent.fused(n, operation, inputs[0], kernel.stages, start)
            else:
                results = recurrent.scanned(n, operation, sequences, start)
            carried = list(results[1:])
            if initial and state:  # The last field says whether a step has been seen.
                steps = n.floats(operations.real_steps(n, *sequences))
                carried.append(n("Max", state[-1], n("Min", steps, 1.0)))
        elif isinstance(operation, op.Window):
            results, carried = operations.windowed(operation, n, inputs[0], state)
        elif isinstance(operation, op.Pool):
            results, carried = operations.pooled(operation, n, inputs, state)
        else:
            return operations.written(operation, n, *inputs)
        self._next_state += carried if state else []
        return results

    def _state(self, operation: Operation) -> list[Name]:
        """Its parts of the graph's input `state`. Outside a stream there are none."""
        parts = []
        for width in operation.state_sizes if self._streaming else ():
            part = self._n.part("state", self._state_used, self._state_used + width)
            parts.append(self._n("Unsqueeze", part, [1]))
            self._state_used += width
        return parts


def _fused_kernels(program: Program) -> dict[Operation, op.Multiply]:
    """For each cell that takes a fused operator, the product with its input kernel."""
    products = {
        operation.results[0]: operation
        for operation in program.operations
        if isinstance(operation, op.Multiply) and operation.function == LINEAR
    }
    return {
        cell: products[cell.inputs[0]]
        for cell in program.operations
        if isinstance(cell, op.Recurrent) and recurrent.fits_fused(cell)
    }


def _type(port: Port) -> int:
    dtype = "float32" if port.dtype == "bfloat16" else port.dtype  # NumPy has no such arrays.
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(port: Port) -> onnx.ValueInfoProto:
    shape: list[str | int] = ["batch", *[f"{port.name}_steps"] * port.value.sequence, *port.shape]
    return helper.make_tensor_value_info(port.name, _type(port), shape)
