"""Writes a model as a SavedModel or a TFLite file, in built-in ops only."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from compressproj.converting import compressing
from compressproj.core import files
from compressproj.core.theta import Arrays
from compressproj.core.values import one_of
from compressproj.layers import StructuredLayer, counterparts
from compressproj.models import checking, signatures, tree
from compressproj.models.internals import Layer
from compressproj.shipping import building, forms
from compressproj.shipping.serving import Served, ServedStream
from compressproj.structures import Dense, Structure
from compressproj.structures.matrices import Held
from compressproj.training import shortfalls

_GRAPH = "saved_model.pb"


def export(
    model: Layer,
    path: str | os.PathLike[str],
    format: str = "saved_model",
    *,
    streaming: bool = False,
    quantize: str | None = None,
    sample: Any = None,
    check: bool = True,
) -> None:
    """Freezes `model`, and writes it for inference where compressproj is not installed.

    The export's function is `serve(input)`, or with `streaming` `serve(chunk, state)`, which gives
    `(output, state)` from a state of zeros. `quantize="int8"` is TFLite's dynamic-range
    quantization. A subclassed model or a single layer needs a `sample` of its inputs.

    Unless `check` is off, the export is run before it is written, on a few rows of `sample` or of
    seeded inputs. A `ValueError` names the first layer that does not give what `model` does.
    """
    tree.check_model(model)
    one_of("format", format, ("saved_model", "tflite"))
    if quantize is not None and (one_of("quantize", quantize, ["int8"]) and format != "tflite"):
        raise ValueError("quantize='int8' needs format='tflite'.")
    _check_target(Path(path), format)
    specs = signatures.input_specs(model, sample)
    shortfalls.warn_if_unfinished(model, "Exporting a model before its schedules have finished.")
    ours = _with_our_recurrent_layers(model)
    shipped = _shipped(ours, format, streaming)
    if check:
        checking.check_copy(model, shipped, sample, "export")
    if streaming:
        served: Served = ServedStream(shipped, specs)
    else:
        served = Served(shipped, lambda inputs: shipped(inputs, training=False), specs)
    answer = checking.Answer.of(ours, sample, _zero_states(ours), served.specs) if check else None
    with tempfile.TemporaryDirectory() as folder:
        if format == "saved_model":
            building.saved_model(served, answer, folder)
            _deliver(Path(folder), Path(path))
            return
        content = building.tflite_file(served, answer, folder, int8=bool(quantize))
    with files.replacing(path) as draft:
        draft.write_bytes(content)


def _check_target(path: Path, format: str) -> None:
    files.remove_stale_drafts(path / _GRAPH)
    if format == "tflite":
        free = not path.is_dir()
    else:
        free = not path.exists() or (
            path.is_dir() and ((path / _GRAPH).exists() or not any(path.iterdir()))
        )
    if not free:
        raise ValueError(
            f"{path} holds something other than a {format} export; choose another path."
        )


def _deliver(built: Path, target: Path) -> None:
    """Replaces an earlier export's files, once all new ones are written. Others are the user's."""
    if not (target / _GRAPH).exists():
        with files.replacing(target) as draft:
            shutil.copytree(built, draft, copy_function=shutil.copyfile)
        return
    members = [file.relative_to(built) for file in built.rglob("*") if file.is_file()]
    with contextlib.ExitStack() as drafts:  # They take their places in the reverse order.
        for member in sorted(members, key=lambda member: member.name != _GRAPH):
            shutil.copyfile(built / member, drafts.enter_context(files.replacing(target / member)))


def _with_our_recurrent_layers(model: Layer) -> Layer:
    """TFLite can hold their loop, and not that of Keras' layers."""
    stock = {
        f"{path}/{name}": Dense()
        for path, layer in tree.walk(model)
        if isinstance(layer, keras.layers.RNN) and counterparts.find(layer)
        for name in tree.matrices(layer)
    }
    return compressing.compress(model, stock, check=False) if stock else model


def _shipped(model: Layer, format: str, streaming: bool) -> Layer:
    """A private copy, frozen."""

    def for_export(held: Held) -> tuple[Structure, Arrays]:
        form = forms.for_tflite if format == "tflite" else forms.for_saved_model
        return form(held.frozen())

    shipped = compressing.transformed(model, for_export)
    for path, layer in tree.walk(shipped):
        if getattr(layer, "stateful", False) and not streaming:
            raise ValueError(f"{path} is stateful; export it with streaming=True.")
        if isinstance(layer, StructuredLayer):
            layer.compute_path = "einsum"
    return shipped


def _zero_states(model: Layer) -> checking.Values:
    """A stream begins from zeros, whatever a stateful layer is carrying."""
    carried = [getattr(layer, "states", None) for _, layer in tree.walk(model)]
    variables = [v for v in keras.tree.flatten(carried) if isinstance(v, keras.Variable)]
    return [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in variables]
