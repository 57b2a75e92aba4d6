"""Writes a model in one of the export formats, in built-in ops only."""

import os
from pathlib import Path

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.backend import tracing
from compressproj.converting import compressing
from compressproj.core.values import one_of
from compressproj.layers import StructuredLayer, counterparts
from compressproj.models import checking, nests, signatures, tree
from compressproj.models.graph import Graph
from compressproj.models.nests import Nest
from compressproj.models.recording import CallError
from compressproj.shipping.formats import Format
from compressproj.shipping.saved_model import SavedModel
from compressproj.shipping.serving import Served, ServedStream
from compressproj.shipping.streaming import chunk_specs, refusal
from compressproj.shipping.tflite import TFLite
from compressproj.structures import Dense
from compressproj.training import shortfalls

_FORMATS: dict[str, type[Format]] = {kind.NAME: kind for kind in (SavedModel, TFLite)}


def export(
    model: Layer,
    path: str | os.PathLike[str],
    format: str = "saved_model",
    *,
    streaming: bool = False,
    quantize: str | None = None,
    sample: Nest = None,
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
    kind = _FORMATS[one_of("format", format, _FORMATS)]
    if quantize is not None and one_of("quantize", quantize, ["int8"]) and not kind.QUANTIZES:
        raise ValueError("quantize='int8' needs format='tflite'.")
    if not kind.may_replace(Path(path)):
        raise ValueError(
            f"{Path(path)} holds something other than a {format} export; choose another path."
        )
    specs = signatures.input_specs(model, sample)
    specs = chunk_specs(specs) if streaming else specs
    shortfalls.warn_if_unfinished(model, "Exporting a model before its schedules have finished.")
    ours = _with_our_recurrent_layers(model)
    frozen = _frozen(ours, kind)
    if check:
        checking.check_copy(model, frozen, sample, "export")
    graph = _graph(frozen, specs, sample, kind, streaming)
    served = ServedStream(graph) if streaming else Served(frozen, graph.run, specs)
    answer = checking.Answer.of(ours, sample, _zero_states(ours), specs) if check else None
    kind(graph, served, answer).write(Path(path), int8=bool(quantize))


def _with_our_recurrent_layers(model: Layer) -> Layer:
    """TFLite can hold the loop of our recurrent layers, and not that of Keras' own."""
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


def _graph(model: Layer, specs: Nest, sample: Nest, kind: type[Format], streaming: bool) -> Graph:
    try:
        with tracing.exporting_to(kind.NAME):  # A user's tf.function keeps its first trace.
            graph = Graph.of(model, specs, sample, streaming=streaming)
    except CallError as error:
        path = next(path for path, layer in tree.walk(model) if layer is error.layer)
        if streaming:
            raise refusal(path, error.cause) from None
        fault = f"it cannot be traced ({checking.one_line(error.cause)})"
        raise kind.refusal(path, error.layer, fault) from None
    for path, layer in graph.layers:
        if getattr(layer, "stateful", False) and not streaming:
            raise ValueError(f"{path} is stateful; export it with streaming=True.")
    return graph


def _zero_states(model: Layer) -> checking.Values:
    """A stream begins from zeros, whatever a stateful layer is carrying."""
    carried = [getattr(layer, "states", None) for _, layer in tree.walk(model)]
    variables = nests.leaves(carried, keras.Variable)
    return [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in variables]
