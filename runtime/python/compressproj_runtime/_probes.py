"""Model files of one operation each, with made-up weights, for timing the kernels."""

import struct
import zlib

import numpy as np

GATES = {"lstm": 4, "gru": 3, "elman": 1}


def matrix(inputs: int, outputs: int, kept: np.ndarray | None = None, values: int = 127) -> bytes:
    """In int8, of so many `values`. `kept` has a flag for each block of a grid that covers it."""
    if kept is None:
        layout, count = _text("diagonal") + _numbers(inputs, outputs, 1, 1), inputs * outputs
    else:
        block = inputs // kept.shape[0], outputs // kept.shape[1]
        columns, rows = np.nonzero(kept.T)
        first = np.diff(columns, prepend=-1) > 0
        gaps = np.where(first, rows, np.diff(rows, prepend=0) - 1)
        layout = _text("sparse") + _numbers(inputs, outputs, 1, *block)
        layout += _packed(kept.sum(0)) + _packed(gaps)
        count = len(rows) * block[0] * block[1]
    weights = np.random.default_rng(0).integers(1, values + 1, count, np.int8).tobytes()
    scales = _floats(np.full(outputs, 1e-5))
    return layout + _text("int8") + _numbers(0) + scales + _numbers(count) + weights


def product(stored: bytes, inputs: int, outputs: int) -> bytes:
    fields = _stages(inputs) + _floats(np.zeros(outputs)) + _function("linear")
    return _file("product", fields, inputs, outputs, stored)


def cell(name: str, stored: bytes, units: int) -> bytes:
    """A recurrent layer without its input kernel."""
    bias = _floats(np.zeros(units * (4 if name == "gru" else GATES[name])))
    functions = _function("quick_sigmoid") + 2 * _function("quick_tanh")
    options = struct.pack("<3f", 0, 0, 0) + _numbers(0, 0, 0, 0, 0)
    fields = _text(name) + _numbers(units) + _stages(units) + _numbers(0) + bias + functions
    return _file("recurrent", fields + options, units * GATES[name], units, stored)


def function(name: str, width: int) -> bytes:
    return _file("unary", _function(name), width, width)


def _file(kind: str, fields: bytes, inputs: int, outputs: int, *matrices: bytes) -> bytes:
    def port(width: int) -> bytes:
        return _text("x") + _text("float32") + _numbers(1, 0, 1, width)

    body = _text('{"inputs": 0, "outputs": 0}') + _numbers(1) + port(inputs)
    body += _numbers(len(matrices)) + b"".join(matrices)
    body += _numbers(1) + _text(kind) + _text("probe") + _numbers(1, 0) + fields
    body += _numbers(1) + port(outputs) + _numbers(1)
    return struct.pack("<8sIIQ", b"CPRT\r\n\x1a\n", 1, zlib.crc32(body), 24 + len(body)) + body


def _stages(inputs: int) -> bytes:
    return _numbers(1, inputs) + _text("product") + _numbers(0, 0)


def _function(name: str) -> bytes:
    return _text(name) + struct.pack("<2f", 0, 0)


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}i", *numbers)


def _packed(numbers: np.ndarray) -> bytes:
    return _numbers(len(numbers), 16) + numbers.astype("<u2").tobytes()


def _floats(values: np.ndarray) -> bytes:
    return _numbers(len(values)) + values.astype("<f4").tobytes()


def _text(text: str) -> bytes:
    return _numbers(len(text)) + text.encode()
