"""`cp.from_onnx`. The rest of this folder needs the package `onnx`, and is loaded on use."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
from numpy.typing import ArrayLike

from compressproj.importers.onnx.arguments import Arguments


def from_onnx(
    path: str | os.PathLike[str],
    *,
    constants: Mapping[str, ArrayLike] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    state: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    check: bool = True,
) -> keras.Model:
    """Reads an ONNX file as a trainable Keras model, and checks that against ONNX Runtime.

    The file is read for one example, and the first axis of each input and output becomes a free
    batch. An input may have one more free axis, which is time. Try the path alone first: an error
    shows the call to make.

    Args:
        path: The `.onnx` file, in float32. Any external data must lie in its folder.
        constants: A fixed value for each of some inputs, such as a sampling rate.
        shapes: For each of some inputs, a shape in place of the declared one, with None for the
            batch and for time.
        state: For each input that is a state, the output that it gets back. The file is then one
            step: the state starts from zeros and is carried inside the model, and each other input
            and output gains an axis of time after its first.
        outputs: The outputs to keep. By default these are all that are no state.
        check: Whether to compare the model with the file on seeded inputs.

    Returns:
        An uncompiled functional model, with the file's remaining inputs and outputs in their order.
        A report on it has the file itself in ONNX Runtime as its peer.

    Raises:
        ValueError: If the file is damaged or quantized, needs further arguments, or has nodes that
            cannot be read, which the message lists. Also if the check fails, in which case the
            message names the first node that differs.
        OSError: If the file cannot be read.
        ImportError: If the packages `onnx` and `onnxruntime` are not installed.

    Examples:
        >>> gru = keras.layers.GRU(4, return_sequences=True)
        >>> cp.export(keras.Sequential([keras.Input((None, 8)), gru]), "model.onnx")
        >>> cp.from_onnx("model.onnx").output_shape
        (None, None, 4)
    """
    for name, given in {"constants": constants, "shapes": shapes, "state": state}.items():
        if not isinstance(given, Mapping | None):
            raise ValueError(f"{name} must be a dict by the names of inputs, got {given!r}.")
    kept = [outputs] if isinstance(outputs, str) else list(outputs or ())
    return imported(Arguments(Path(path), constants or {}, shapes or {}, state or {}, kept), check)


def imported(arguments: Arguments, check: bool = True) -> keras.Model:
    if not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
        raise ImportError(
            "Reading ONNX needs the packages onnx and onnxruntime; install compressproj with the "
            "extra 'onnx'."
        )
    from compressproj.importers.onnx import reading

    return reading.model_of(arguments, check)
