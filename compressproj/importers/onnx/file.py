"""Reads an ONNX file with its external data, and refuses one that is damaged or quantized."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from compressproj.importers.onnx.interpreter import nodes
from compressproj.models.recording import one_line

_MOST_BYTES = 2**31 - 2**20  # ONNX Runtime takes a model of up to 2 GB from memory.
_OLDEST_OPSET = 7
_QUANTIZED = re.compile("Quantize|Dequantize|QLinear|QGemm|QAttention|Integer|NBits|Bnb4")


def read(path: Path) -> onnx.ModelProto:
    """The model with all its weights in it, and with its own functions written out."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the .onnx file in it.")
    _check_bytes(path, path.stat().st_size)
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} only points to a file in Git LFS; fetch that with git lfs pull.")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise damaged(path, "it does not parse") from None
    if not model.graph.output or not (version := opset(model)):
        raise damaged(path, "it lacks its graph or its opset")
    if not _OLDEST_OPSET <= version <= onnx.defs.onnx_opset_version():
        remedy = (
            "convert it with onnx.version_converter" if version < _OLDEST_OPSET else "upgrade onnx"
        )
        raise ValueError(f"{path} has the opset {version}; {remedy}.")
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:  # The library's errors share no other base.
        raise damaged(path, one_line(error)) from None
    names = [each.name for each in (*model.graph.input, *model.graph.output)]
    names += [
        x for n in nodes(model.graph) for x in (n.op_type, n.name, n.domain, *n.input, *n.output)
    ]
    if not all(isinstance(name, str) for name in names):
        raise damaged(path, "a name in it is no UTF-8")
    if not all(any(node.output) for node in nodes(model.graph)):
        raise damaged(path, "a node in it has no output")
    if found := sorted({n.op_type for n in nodes(model.graph) if _QUANTIZED.search(n.op_type)}):
        raise ValueError(
            f"{path} is quantized, with {', '.join(found)}. Give the float32 file that it was made "
            "from, and export the result with quantize='int8'."
        )
    tensors = list(_tensors(model.graph))
    external = [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]
    _check_bytes(path, len(content) + sum(_bytes(path, each) for each in external))
    for tensor in external:
        _load(path, tensor)
    for tensor in tensors:
        try:
            onnx.checker.check_tensor(tensor)
            is_whole = not tensor.raw_data or len(tensor.raw_data) == _bytes(path, tensor)
        except onnx.checker.ValidationError:
            is_whole = False
        if not is_whole:
            raise damaged(path, f"the numbers of {tensor.name!r} do not fit its shape")
    return model


def opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged, or is no ONNX file: {cause}. Copy or export it again.")


def _check_bytes(path: Path, size: int) -> None:
    if size > _MOST_BYTES:
        raise ValueError(f"{path} takes {size:,} bytes with its weights, and 2 GB is the most.")


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (each for node in nodes(graph) for each in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else attribute.g.initializer


def _bytes(path: Path, tensor: onnx.TensorProto) -> int:
    if (
        min(tensor.dims, default=0) < 0
        or tensor.data_type not in onnx.helper.get_all_tensor_dtypes()
    ):
        raise damaged(path, f"{tensor.name!r} has no valid shape or type")
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _load(path: Path, tensor: onnx.TensorProto) -> None:
    """A model that is a link, as in a hub's cache, may have its data beside the link's target."""
    fields, size = {each.key: each.value for each in tensor.external_data}, _bytes(path, tensor)
    location, offset = fields.get("location", ""), fields.get("offset", "0")
    if "\0" in location or not offset.isdecimal():
        raise damaged(path, f"{tensor.name!r} has no valid place")
    file = (path.parent / location).resolve()
    if not file.is_relative_to(path.parent.resolve()) and file.parent != path.resolve().parent:
        raise ValueError(
            f"{path} keeps weights in {location!r}, outside its own folder, which is not read. "
            "Save the model again with its data beside it."
        )
    if not file.is_file():
        raise ValueError(
            f"{path} keeps weights in {location!r}, which is missing; copy it beside the model."
        )
    if int(offset) + size > file.stat().st_size:
        raise damaged(path, f"its weights in {location!r} are cut short")
    with file.open("rb") as opened:
        opened.seek(int(offset))
        tensor.raw_data = opened.read(size)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
