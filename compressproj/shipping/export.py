"""Writes a model in one of the export formats, in built-in ops only."""

import numbers
import os
import warnings
from pathlib import Path

import keras
from keras.layers import Layer

from compressproj.converting import compressing, rounding
from compressproj.core.values import one_of, whole_number
from compressproj.layers import StructuredLayer
from compressproj.models import checking, signatures, tree
from compressproj.models.nests import Nest
from compressproj.shipping.formats import Format, Request
from compressproj.shipping.onnx_file import Onnx
from compressproj.shipping.runtime_file import Runtime
from compressproj.shipping.saved_model import SavedModel
from compressproj.shipping.served_format import ServedFormat
from compressproj.shipping.tflite import TFLite
from compressproj.training import shortfalls

_FORMATS: dict[str, type[Format]] = {
    kind.NAME: kind for kind in (SavedModel, TFLite, Runtime, Onnx)
}
_TOLERANCE = 0.05  # Rounding one matrix usually moves the outputs by 0.1% to 3%.
_UNROUNDED = (
    "The model is from cp.with_rounding, and this export does not round, so its outputs will "
    "differ a little; export it with quantize='int8'."
)


def export(
    model: Layer,
    path: str | os.PathLike[str],
    format: str = "saved_model",
    *,
    streaming: bool = False,
    steps: int | None = None,
    quantize: str | None = None,
    sample: Nest = None,
    tolerance: float | None = None,
    check: bool = True,
) -> None:
    """Freezes `model`, and writes it for inference where compressproj is not installed.

    `format` is "runtime", "onnx", "tflite" or "saved_model". A file for the runtime runs whole
    sequences, and streams too if the model can. The others take `input`, or with `streaming`
    `chunk` and a `state` that starts as zeros. `steps` fixes the length of a chunk, so that TFLite
    and a SavedModel need no loop. A subclassed model or a single layer needs a `sample` of its
    inputs.

    `quantize="int8"` stores and multiplies the matrices in 8 bits, for the runtime or for TFLite.
    With a `sample`, the runtime's file keeps a matrix in float32 if its rounding alone moves the
    outputs by more than `tolerance` of their size, which is 0.05 by default.

    Unless `check` is off, the export is run before it is written, on a few rows of `sample` or of
    seeded inputs. A `ValueError` names the first layer that does not give what `model` does.
    """
    tree.check_model(model)
    kind = _FORMATS[one_of("format", format, _FORMATS)]
    if quantize is not None and one_of("quantize", quantize, ["int8"]) and not kind.QUANTIZES:
        raise ValueError("quantize='int8' needs format='tflite' or 'runtime'.")
    if tolerance is not None:
        _check_tolerance(tolerance, kind is Runtime and bool(quantize) and sample is not None)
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
    if rounding.has_rounding(model):
        if not quantize:
            warnings.warn(_UNROUNDED, stacklevel=2)
        model = rounding.without_rounding(model)
    # Every format can hold the loop of our recurrent layers. Not all can hold Keras' own.
    ours = compressing.with_stand_ins(model, keras.layers.RNN, check=False)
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
        tolerance=_TOLERANCE if tolerance is None else tolerance,
        check=check,
    )
    kind(request).write(Path(path))


def _check_tolerance(tolerance: float, applies: bool) -> None:
    if not isinstance(tolerance, numbers.Real) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a number from 0 up, such as 0.05, got {tolerance!r}.")
    if not applies:
        raise ValueError(
            f"tolerance={tolerance} needs format='runtime', quantize='int8' and a sample."
        )


def _frozen(model: Layer, kind: type[Format]) -> Layer:
    """A private copy, frozen, that takes the einsum path."""
    frozen = compressing.transformed(model, lambda matrix: kind.stored(matrix.frozen()))
    for _, layer in tree.walk(frozen):
        if isinstance(layer, StructuredLayer):
            layer.compute_path = "einsum"
    return frozen
