"""Reads from an exported file which of its matrices are in int8, whatever was asked for."""

import io
import math
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from compressproj.compat import formats

if TYPE_CHECKING:
    import onnx

# The operators that read a matrix, each with a user's word for it.
_ONNX_OPERATORS = {
    "MatMul": "a matrix product",
    "MatMulInteger": "a matrix product",
    "Gather": "an embedding",
    "LSTM": "an LSTM",
    "DynamicQuantizeLSTM": "an LSTM",
    "GRU": "a GRU",
    "RNN": "a simple RNN",
}
_TFLITE_OPERATORS = {
    "FULLY_CONNECTED": "a matrix product",
    "BATCH_MATMUL": "a matrix product",
    "GATHER": "an embedding",
    "EMBEDDING_LOOKUP": "an embedding",
    "CONV_2D": "a convolution",
    "DEPTHWISE_CONV_2D": "a convolution",
    "TRANSPOSE_CONV": "a convolution",
}


class Matrix(NamedTuple):
    weights: int  # Of a compressed matrix, only those that it keeps.
    shorter_side: int
    in_int8: bool
    reader: str = "a matrix product"

    @property
    def is_left_in_floats(self) -> bool:
        """A small or thin matrix does not count: it would gain nothing, so exports spare it."""
        return not self.in_int8 and self.weights >= 1024 and self.shorter_side > 4


def precision(matrices: Sequence[Matrix]) -> str:
    """One of "int8", "partly int8" and "float32".

    In "int8", most weights are rounded, and the others are in small matrices. A share alone would
    not do, since a large embedding would hide a cell in floats that takes all the time.
    """
    rounded = sum(matrix.weights for matrix in matrices if matrix.in_int8)
    if not rounded:
        return "float32"
    is_most = 2 * rounded > sum(matrix.weights for matrix in matrices)
    return "int8" if is_most and not any(m.is_left_in_floats for m in matrices) else "partly int8"


def of_runtime(content: bytes) -> list[Matrix]:
    """`docs/model-file.md` specifies the fields, of which most are skipped."""
    file = io.BytesIO(content)

    def number() -> int:
        return struct.unpack("<i", file.read(4))[0]

    def skip(bits: int | None) -> int:
        """Skips an array, and returns its length. A packed array has its own number of bits."""
        length = number()
        file.seek(math.ceil(length * (bits or number()) / 8), io.SEEK_CUR)
        return length

    def matrix() -> Matrix:
        is_sparse = file.read(number()) == b"sparse"
        inputs, outputs, *_ = [number() for _ in range(5 if is_sparse else 4)]
        if is_sparse:
            skip(None), skip(None)  # the pattern
        storage = file.read(number())
        if in_int8 := storage.startswith(b"int8"):
            number(), skip(32)  # the scales
        weights = skip(8 if in_int8 else 32)
        if storage.endswith(b"codebook"):
            weights = number() * skip(None)
        return Matrix(weights, min(inputs, outputs), in_int8)

    file.seek(24)  # the header
    skip(8)  # the nesting
    for _ in range(number()):  # the inputs
        skip(8), skip(8), number(), number(), skip(32)
    return [matrix() for _ in range(number())]


def of_onnx(content: bytes) -> list[Matrix]:
    import onnx

    graphs = list(_with_subgraphs(onnx.load_from_string(content).graph))
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    types = {onnx.TensorProto.FLOAT: False, onnx.TensorProto.INT8: True}
    types[onnx.TensorProto.UINT8] = True
    found = {}
    for node in (n for graph in graphs for n in graph.node if n.op_type in _ONNX_OPERATORS):
        for name in node.input[:3]:  # Biases and scales follow.
            tensor = constants.get(name)
            if tensor and len(tensor.dims) > 1 and tensor.data_type in types:
                reader = _ONNX_OPERATORS[node.op_type]
                size, side = math.prod(tensor.dims), min(tensor.dims[-2:])
                found[name] = Matrix(size, side, types[tensor.data_type], reader)
    return list(found.values())


def _with_subgraphs(graph: "onnx.GraphProto") -> Iterator["onnx.GraphProto"]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from _with_subgraphs(attribute.g)


def of_tflite(content: bytes) -> list[Matrix]:
    schema = formats.tflite_schema()
    model, kinds = schema.ModelT.InitFromPackedBuf(content), schema.BuiltinOperator
    readers = {getattr(kinds, name): word for name, word in _TFLITE_OPERATORS.items()}
    types = {schema.TensorType.FLOAT32: False, schema.TensorType.INT8: True}
    found = {}
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex].builtinCode
            if code not in readers:
                continue
            tensor = graph.tensors[operator.inputs[0 if code == kinds.GATHER else 1]]
            # A layer's product counts also if its weights are computed, as by a DEQUANTIZE.
            is_constant = model.buffers[tensor.buffer].data is not None
            is_weights = is_constant or code == kinds.FULLY_CONNECTED
            if is_weights and tensor.type in types and len(tensor.shape) > 1:
                rows, columns = int(tensor.shape[0]), int(math.prod(tensor.shape[1:]))
                in_int8, side = types[tensor.type], min(rows, columns)
                found[tensor.buffer] = Matrix(rows * columns, side, in_int8, readers[code])
    return list(found.values())
