"""Writes a program as the runtime's file, which `docs/model-file.md` specifies."""

import dataclasses
import json
import struct
import zlib
from collections.abc import Mapping

import numpy as np

from compressproj.program.matrices import (
    Affine,
    Codebook,
    Multiplication,
    Pattern,
    Selection,
    Stages,
    StoredMatrix,
)
from compressproj.program.operations import Function, Operation, Value
from compressproj.program.program import Port, Program

VERSION = 1
MAGIC = b"CPRT\r\n\x1a\n"

_HEADER = struct.Struct("<8sIIQ")


def content(program: Program, input_numbers: object, output_numbers: object) -> bytes:
    """The file's bytes.

    `input_numbers` and `output_numbers` are nested as the model's inputs and outputs are, in lists,
    tuples and dicts, with the number of a port for each leaf.
    """
    described = {"inputs": _described(input_numbers), "outputs": _described(output_numbers)}
    axes = [port.steps_axis for port in (*program.inputs, *program.outputs)]
    described |= {"steps_axes": axes} if max(axes) > 1 else {}
    nesting, writer = _text(json.dumps(described)), _Writer(program)
    operations = _list([writer.operation(operation) for operation in program.operations])
    inputs = _list([_port(port) for port in program.inputs])
    outputs = _list([_port(port) + _number(writer.values[port.value]) for port in program.outputs])
    matrices = _list(list(writer.matrices))
    return with_header(b"".join([nesting, inputs, matrices, operations, outputs]))


def with_header(body: bytes) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, zlib.crc32(body), _HEADER.size + len(body)) + body


class _Writer:
    """Numbers the values and the matrices. Equal matrices are written once."""

    def __init__(self, program: Program) -> None:
        values = [port.value for port in program.inputs]
        values += [value for operation in program.operations for value in operation.results]
        self.values: dict[Value, int] = {value: number for number, value in enumerate(values)}
        self.matrices: dict[bytes, int] = {}

    def operation(self, operation: Operation) -> bytes:
        inputs = _list([_number(self.values[value]) for value in operation.inputs])
        own = [field for field in dataclasses.fields(operation) if not field.kw_only]
        fields = [self._field(getattr(operation, field.name), field.type) for field in own]
        return b"".join([_text(operation.KIND), _text(operation.name), inputs, *fields])

    def _field(self, value: object, declared: object) -> bytes:
        if isinstance(value, str):
            return _text(value)
        if isinstance(value, np.ndarray):
            return _floats(value)
        if isinstance(value, Function):
            return _text(value.name) + struct.pack("<ff", value.a, value.b)
        if isinstance(value, Selection):
            return _numbers(value.features)
        if isinstance(value, StoredMatrix):
            return _number(self.matrices.setdefault(matrix_bytes(value), len(self.matrices)))
        if isinstance(value, Stages):
            stages = [stage for item in value.items for stage in self._stages(item)]
            return b"".join([_number(len(stages)), _number(value.inputs), *stages])
        if value is None:  # Absent stages are written as an empty list.
            return _number(0)
        return struct.pack("<f" if declared is float else "<i", value)

    def _stages(self, item: Multiplication | Selection) -> list[bytes]:
        if isinstance(item, Selection):
            return [_text("selection") + _numbers(item.features)]
        product = _text("product") + self._field(item.matrix, StoredMatrix)
        return [*_affine(item.before), product + _number(item.transposed), *_affine(item.after)]


def _affine(change: Affine | None) -> list[bytes]:
    return [_text("affine") + _floats(change.shift) + _floats(change.scale)] if change else []


def matrix_bytes(matrix: StoredMatrix) -> bytes:
    sizes, weights = [matrix.inputs, matrix.outputs, matrix.groups], matrix.weights
    if pattern := matrix.pattern:
        fields = [_text("sparse"), *map(_number, [*sizes, *pattern.block])]
        fields += [_numbers(pattern.counts), _numbers(_gaps(pattern))]
    else:
        fields = [_text("diagonal"), *map(_number, [*sizes, matrix.blocks])]
    coded = isinstance(weights, Codebook)
    numbers = weights.entries if isinstance(weights, Codebook) else weights
    if scales := matrix.scales:
        fields += [_text("int8_codebook" if coded else "int8"), _number(scales.by_input)]
        fields += [_floats(scales.values), _number(numbers.size), numbers.tobytes()]
    elif isinstance(weights, Codebook) and weights.scales is not None:
        fields += [_text("scaled_codebook"), _floats(weights.scales), _floats(numbers)]
    else:
        fields += [_text("codebook" if coded else "float32"), _floats(numbers)]
    if isinstance(weights, Codebook):
        fields += [_number(weights.entries.shape[1]), _numbers(weights.codes)]
    return b"".join(fields)


def _gaps(pattern: Pattern) -> np.ndarray:
    """For each block, the grid rows that its column leaves out just before it."""
    gaps = np.diff(pattern.rows, prepend=-1) - 1
    firsts = (np.cumsum(pattern.counts) - pattern.counts)[pattern.counts > 0]
    gaps[firsts] = pattern.rows[firsts]
    return gaps


def _port(port: Port) -> bytes:
    numbers = [port.value.sequence, port.declared_steps, len(port.shape), *port.shape]
    return b"".join([_text(port.name), _text(_dtype(port)), *map(_number, numbers)])


def _dtype(port: Port) -> str:
    """The runtime takes and gives three types."""
    if port.dtype == "bool":
        return "bool"
    return "float32" if "float" in port.dtype else "int32"


def _described(nest: object) -> object:
    if isinstance(nest, Mapping):
        return {"dict": [[key, _described(item)] for key, item in nest.items()]}
    if isinstance(nest, list | tuple):
        return {"list" if isinstance(nest, list) else "tuple": list(map(_described, nest))}
    return nest


def _number(number: int) -> bytes:
    return struct.pack("<i", number)


def _list(items: list[bytes]) -> bytes:
    return b"".join([_number(len(items)), *items])


def _text(text: str) -> bytes:
    encoded = text.encode()
    return _number(len(encoded)) + encoded


def _floats(floats: np.ndarray) -> bytes:
    return _number(floats.size) + floats.astype("<f4").tobytes()


def _numbers(numbers: np.ndarray) -> bytes:
    """Each number takes as many bits as the largest needs, the lowest bit first."""
    bits = max(int(numbers.max(initial=0)).bit_length(), 1)
    words = np.ascontiguousarray(numbers, "<u4").reshape(-1, 1).view(np.uint8)
    spread = np.unpackbits(words, axis=1, count=bits, bitorder="little")
    return _number(numbers.size) + _number(bits) + np.packbits(spread, bitorder="little").tobytes()
