"""Writes a model as a SavedModel or a TFLite file, in built-in ops only."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from compressproj import files, tracing
from compressproj.layers import StructuredLayer, counterparts
from compressproj.models import compressing, signatures, tree
from compressproj.models import streaming as streams
from compressproj.models.internals import Layer
from compressproj.pruning import shortfalls
from compressproj.structures import Dense
from compressproj.values import one_of


def export(
    model: Layer,
    path: str | os.PathLike[str],
    format: str = "saved_model",
    *,
    streaming: bool = False,
    quantize: str | None = None,
    sample: Any = None,
) -> None:
    """Freezes `model`, and writes it for inference where compressproj is not installed.

    The export's function is `serve(input)`, or with `streaming` `serve(chunk, state)`, which gives
    `(output, state)` from a state of zeros. `quantize="int8"` is TFLite's dynamic-range
    quantization. A subclassed model or a single layer needs a `sample` of its inputs.
    """
    tree.check_model(model)
    one_of("format", format, ("saved_model", "tflite"))
    if quantize is not None and (one_of("quantize", quantize, ["int8"]) and format != "tflite"):
        raise ValueError("quantize='int8' needs format='tflite'.")
    _check_target(Path(path), format)
    specs, shipped = signatures.input_specs(model, sample), _shipped(model, format, streaming)
    function: Any
    module = tf.Module()
    module.weights = [variable.value for variable in shipped.variables]
    if streaming:
        stream = streams.stream(shipped, specs)
        state = tf.TensorSpec([None, stream.state_size], name="state")
        function, specs = stream.__call__, [_named(stream.specs, "chunk"), state]
        module.state_size = tf.Variable(stream.state_size, trainable=False)
    else:
        function, specs = lambda inputs: shipped(inputs, training=False), [_named(specs, "input")]

    def by_name(*arguments: Any) -> dict[str, tf.Tensor]:
        result = module.serve(*arguments)
        outputs = _by_name(result[0] if streaming else result, "output")
        return outputs | ({"state": result[1]} if streaming else {})

    module.serve = module.__call__ = tf.function(function, input_signature=specs)
    with tracing.exporting_to(format), files.replacing(path) as draft:
        signature = tf.function(by_name, input_signature=specs)
        if format == "saved_model":
            tf.saved_model.save(module, str(draft), signature)
            return
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder, signature)
            draft.write_bytes(_converted(folder, shipped, quantize))


def _check_target(path: Path, format: str) -> None:
    if format == "tflite":
        free = not path.is_dir()
    else:
        free = not path.exists() or (
            path.is_dir() and ((path / "saved_model.pb").exists() or not any(path.iterdir()))
        )
    if not free:
        raise ValueError(
            f"{path} holds something other than a {format} export; choose another path."
        )


def _shipped(model: Layer, format: str, streaming: bool) -> Layer:
    """A private copy, frozen. Keras' recurrent layers become ours, whose loop TFLite can hold."""
    shortfalls.warn_if_unfinished(model, "Exporting a model before its schedules have finished.")
    stock = {
        f"{path}/{name}": Dense()
        for path, layer in tree.walk(model)
        if isinstance(layer, keras.layers.RNN) and counterparts.find(layer)
        for name in tree.matrices(layer)
    }

    def for_export(structure: Any, theta: Any, shape: Any) -> Any:
        frozen, theta = structure.freeze(theta, shape)
        return frozen.for_export(theta, shape, format)

    shipped = compressing.transformed(
        compressing.compress(model, stock, check=False) if stock else model, for_export
    )
    for path, layer in tree.walk(shipped):
        if getattr(layer, "stateful", False) and not streaming:
            raise ValueError(f"{path} is stateful; export it with streaming=True.")
        if isinstance(layer, StructuredLayer):
            layer.compute_path = "einsum"
    return shipped


def _by_name(nest: Any, name: str) -> dict[str, Any]:
    """Each leaf under `name`, with its key or position added if it is not the only one."""
    leaves = keras.tree.flatten_with_path(nest)
    return {"_".join([name, *map(str, path if len(leaves) > 1 else ())]): x for path, x in leaves}


def _named(specs: Any, name: str) -> Any:
    named = [tf.TensorSpec(s.shape, s.dtype, key) for key, s in _by_name(specs, name).items()]
    return keras.tree.pack_sequence_as(specs, named)


def _converted(folder: str, model: Layer, quantize: str | None) -> bytes:
    blocks = {
        f"{path}/{name}": block
        for path, layer in tree.walk(model)
        for name, held in tree.structured_matrices(layer).items()
        if (block := held.structure.stored_block)
    }
    # TFLite writes other sparse int8 tensors too, but its interpreter then refuses the file.
    unfit = [name for name, (height, _) in blocks.items() if quantize and height % 16]
    if unfit:
        warnings.warn(
            f"In int8 TFLite runs only blocks of (16, 1) as sparse, unlike {unfit[0]}; "
            "the export is quantized, but stores its zeros. Prune so, or do not quantize.",
            stacklevel=3,
        )
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * bool(quantize)
    converter.optimizations += [tf.lite.Optimize.EXPERIMENTAL_SPARSITY] * bool(blocks and not unfit)
    return converter.convert()
