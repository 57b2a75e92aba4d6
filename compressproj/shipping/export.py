"""Writes a model in one of the export formats, in built-in ops only."""

import os
from pathlib import Path

import keras
from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.core.values import one_of, whole_number
from compressproj.layers import StructuredLayer, counterparts
from compressproj.models import checking, signatures, tree
from compressproj.models.nests import Nest
from compressproj.shipping.formats import Format, Request
from compressproj.shipping.onnx_file import Onnx
from compressproj.shipping.runtime_file import Runtime
from compressproj.shipping.saved_model import SavedModel
from compressproj.shipping.served_format import ServedFormat
from compressproj.shipping.tflite import TFLite
from compressproj.structures import Dense
from compressproj.training import shortfalls

_FORMATS: dict[str, type[Format]] = {
    kind.NAME: kind for kind in (SavedModel, TFLite, Runtime, Onnx)
}


def export(
    model: Layer,
    path: str | os.PathLike[str],
    format: str = "saved_model",
    *,
    streaming: bool = False,
    steps: int | None = None,
    quantize: str | None = None,
    sample: Nest = None,
    check: bool = True,
) -> None:
    """Freezes `model`, and writes it for inference where compressproj is not installed.

    `format` is "runtime", "onnx", "tflite" or "saved_model". A file for the runtime runs whole
    sequences, and streams too if the model can. The others take `input`, or with `streaming`
    `chunk` and a `state` that starts as zeros. `steps` fixes the length of a chunk, so that TFLite
    and a SavedModel need no loop. `quantize="int8"` is TFLite's dynamic-range quantization. A
    subclassed model or a single layer needs a `sample` of its inputs.

    Unless `check` is off, the export is run before it is written, on a few rows of `sample` or of
    seeded inputs. A `ValueError` names the first layer that does not give what `model` does.
    """
    tree.check_model(model)
    kind = _FORMATS[one_of("format", format, _FORMATS)]
    if quantize is not None and one_of("quantize", quantize, ["int8"]) and not kind.QUANTIZES:
        raise ValueError("quantize='int8' needs format='tflite'.")
    takes_steps = streaming and issubclass(kind, ServedFormat)
    if steps is not None and whole_number("steps", steps) and not takes_steps:
        raise ValueError(
            f"steps={steps} needs streaming=True, and format='tflite' or 'saved_model'. The other "
            "formats are as fast with chunks of any length."
        )
    if not kind.may_replace(Path(path)):
        raise ValueError(
            f"{Path(path)} holds something other than a {format} export; choose another path."
        )
    specs = signatures.input_specs(model, sample)
    shortfalls.warn_if_unfinished(model, "Exporting a model before its schedules have finished.")
    ours = _with_our_recurrent_layers(model)
    frozen = _frozen(ours, kind)
    if check:
        checking.check_copy(model, frozen, sample, "export")
    request = Request(
        model=ours,
        frozen=frozen,
        specs=specs,
        sample=sample,
        streaming=streaming,
        steps=steps,
        int8=bool(quantize),
        check=check,
    )
    kind(request).write(Path(path))


def _with_our_recurrent_layers(model: Layer) -> Layer:
    """Every format can hold the loop of our recurrent layers. Not all can hold Keras' own."""
    stock = {
        f"{path}/{name}": Dense()
        for path, layer in tree.walk(model)
        if isinstance(layer, keras.layers.RNN) and counterparts.find(layer)
        for name in tree.matrices(layer)
    }
    return compressing.compress(model, stock, check=False) if stock else model


def _frozen(model: Layer, kind: type[Format]) -> Layer:
    """A private copy, frozen, that takes the einsum path."""
    frozen = compressing.transformed(model, lambda matrix: kind.stored(matrix.frozen()))
    for _, layer in tree.walk(frozen):
        if isinstance(layer, StructuredLayer):
            layer.compute_path = "einsum"
    return frozen
