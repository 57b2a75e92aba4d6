"""`cp.export`: checks its options, freezes a copy of the model, and hands that to a format."""

import numbers
import os
import pkgutil
import warnings
from pathlib import Path

import keras
from keras.layers import Layer

from compressproj.converting import compressing, rounding
from compressproj.core.checks import one_of, whole_number
from compressproj.core.nests import Nest
from compressproj.export.formats import Format
from compressproj.layers import StructuredLayer
from compressproj.models import equivalence, signatures, tree
from compressproj.models.batches import Batches
from compressproj.program.builder import MOST_WIDTH
from compressproj.training import shortfalls

# The class of each format, which the first export in that format imports.
_FORMATS = {
    "saved_model": "compressproj.export.traced.saved_model:SavedModel",
    "tflite": "compressproj.export.traced.tflite:TFLite",
    "runtime": "compressproj.export.runtime.format:Runtime",
    "onnx": "compressproj.export.onnx.format:Onnx",
}
_SUFFIXES = {".tflite": "tflite", ".cprt": "runtime", ".onnx": "onnx"}
_TOLERANCE = 0.05  # Rounding one matrix usually gives the outputs an error of 0.1% to 3%.
_UNROUNDED = (
    "The model is from cp.with_rounding, and this export does not round, so its outputs will "
    "differ a little; export it with quantize='int8'."
)


def export(
    model: Layer,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    streaming: bool = False,
    steps: int | None = None,
    max_steps: int | None = None,
    quantize: str | None = None,
    sample: Nest = None,
    tolerance: float | None = None,
    check: bool = True,
) -> None:
    """Freezes a model, and writes it for inference where compressproj is not installed.

    A file for compressproj's runtime runs whole sequences, and also streams if the model can. The
    other formats take one argument named `input`. With `streaming`, they take a `chunk` of steps
    and a `state` that starts as zeros, and return the next state with the output.

    Args:
        model: A built Keras 3 model or layer, which does not change.
        path: The file to write, or the folder for a SavedModel.
        format: `"runtime"`, `"onnx"`, `"tflite"` or `"saved_model"`. Without one, the suffix of
            `path` chooses: `.cprt`, `.onnx` or `.tflite`, and any other gives a SavedModel.
        streaming: Whether the export runs a sequence chunk by chunk. For the runtime, this only
            refuses a model that cannot stream. The other formats need it for a stateful model.
        steps: A fixed number of steps in each chunk, so that a streaming TFLite file or SavedModel
            needs no loop.
        max_steps: How many steps a stream may run, if the model has causal attention without a
            window. A stream of the runtime or of ONNX keeps the keys and values of so many steps.
        quantize: `"int8"` stores and multiplies in 8 bits the matrices for which that is safe, for
            the runtime or TFLite. A `sample` of real inputs shows that for more of them.
        sample: Typical inputs, in any form that `cp.compress` takes. A subclassed model or a single
            layer needs some, since it does not declare its inputs. The check and int8 use them too.
        tolerance: A matrix stays in float32 if its rounding alone gives the outputs a larger error
            than this, as a share of what varies in them. All together may give twice that. The
            default is 0.05, and `math.inf` rounds without measuring.
        check: Whether to run the export before it is written, and compare its outputs with those
            of `model`: on a few rows of `sample`, and on seeded inputs of the declared length and
            of others.

    Raises:
        ValueError: If the options do not fit the format, a needed `sample` is missing, or `path`
            is a folder where a file is wanted or holds something else where a SavedModel is. Also
            if a layer cannot be exported or streamed, or fails the check, in which case the
            message names the first such layer.
        ImportError: If `format` is `"onnx"` and the package `onnx` is not installed.

    Examples:
        >>> model = keras.Sequential([keras.Input((16,)), cp.ProjectionLayer(4, cp.Pruned(0.5))])
        >>> cp.export(model, "model.cprt")
        >>> x = np.ones((2, 16), "float32")
        >>> np.allclose(rt.load("model.cprt")(x), model(x), atol=1e-5)
        True
    """
    tree.check_model(model)
    format = _chosen(format, Path(path))
    kind: type[Format] = pkgutil.resolve_name(_FORMATS[format])
    if quantize is not None:
        one_of("quantize", quantize, ["int8"])
    if quantize and format not in ("tflite", "runtime"):
        raise ValueError("quantize='int8' needs format='tflite' or 'runtime'.")
    if tolerance is not None:
        _check_tolerance(tolerance, bool(quantize))
    if steps is not None:
        whole_number("steps", steps)
    if steps and not (streaming and format in ("tflite", "saved_model")):
        raise ValueError(
            f"steps={steps} needs streaming=True, and format='tflite' or 'saved_model'. The other "
            "formats are as fast with chunks of any length."
        )
    if max_steps is not None:
        _check_max_steps(max_steps, format)
    if not kind.may_replace(Path(path)):
        raise ValueError(
            f"{Path(path)} holds something other than a {format} export; choose another path."
        )
    batches = None if sample is None else Batches(model, sample)
    first = batches and batches.first()
    specs = signatures.input_specs(model, first)
    shortfalls.warn_if_unfinished(model, "Exporting a model before its schedules have finished.")
    if rounded := rounding.rounded_layers(model):
        if not quantize:
            warnings.warn(_UNROUNDED, stacklevel=2)
        model = rounding.without_rounding(model)
    # Every format can hold the loop of our recurrent layers. Not all can hold Keras' own.
    ours = compressing.with_stand_ins(model, keras.layers.RNN, check=False)
    frozen = _frozen(ours, kind)
    if check:
        equivalence.check_copy(model, frozen, first, "export")
    kind(
        name=format,
        model=ours,
        frozen=frozen,
        specs=specs,
        sample=batches,
        streaming=streaming,
        steps=steps,
        max_steps=max_steps and int(max_steps),
        int8=bool(quantize),
        tolerance=_TOLERANCE if tolerance is None else tolerance,
        rounded=rounded,
        check=check,
    ).write(Path(path))


def _chosen(format: str | None, path: Path) -> str:
    by_suffix = _SUFFIXES.get(path.suffix.lower())
    if format is None:
        return by_suffix or "saved_model"
    one_of("format", format, _FORMATS)
    if by_suffix and by_suffix != format:
        warnings.warn(
            f"{path.name} will hold a {format} export, although its suffix says {by_suffix}; "
            "leave out format, or change the suffix.",
            stacklevel=3,
        )
    return format


def _check_max_steps(max_steps: int, format: str) -> None:
    if whole_number("max_steps", max_steps) > MOST_WIDTH:
        raise ValueError(f"max_steps must be at most {MOST_WIDTH:,}, got {max_steps:,}.")
    if format not in ("runtime", "onnx"):
        raise ValueError(
            f"max_steps={max_steps} needs format='runtime' or 'onnx', which can stream attention."
        )


def _check_tolerance(tolerance: float, applies: bool) -> None:
    if not isinstance(tolerance, numbers.Real) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a number from 0 up, such as 0.05, got {tolerance!r}.")
    if not applies:
        raise ValueError(f"tolerance={tolerance} needs quantize='int8'.")


def _frozen(model: Layer, kind: type[Format]) -> Layer:
    """A private copy, frozen, that takes the einsum path."""
    frozen = compressing.transformed(model, lambda matrix: kind.stored(matrix.frozen()))
    for _, layer in tree.walk(frozen):
        if isinstance(layer, StructuredLayer):
            layer.compute_path = "einsum"
    return frozen
