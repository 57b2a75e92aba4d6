"""Converts a SavedModel for TFLite, and runs the result in each interpreter that is installed."""

import contextlib
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf


def converted(folder: str, *, int8: bool = False, sparse: bool = False) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * int8
    converter.optimizations += [tf.lite.Optimize.EXPERIMENTAL_SPARSITY] * sparse
    # TensorFlow's interpreter reads only one scale of a sparse matrix, and says nothing.
    converter._experimental_disable_per_channel_quantization_for_dense_layers = int8 and sparse
    with _quiet():
        return converter.convert()


def summary(error: Exception) -> str:
    """The converter's error runs to pages. The ops that it names are what a user can act on."""
    ops = sorted(set(re.findall(r"'(tf\.\w+)'", str(error))))
    return f"it fails on {', '.join(ops)}" if ops else " ".join(str(error).split())[:200]


def runners(content: bytes) -> list["Runner"]:
    kinds = [tf.lite.Interpreter]
    with contextlib.suppress(ImportError):
        from ai_edge_litert.interpreter import Interpreter

        kinds.append(Interpreter)
    return [Runner(kind, content) for kind in kinds]


class Runner:
    """The file's signature, from inputs by name to outputs by name."""

    def __init__(self, interpreter: type, content: bytes) -> None:
        with _quiet():
            self._signature = interpreter(model_content=content).get_signature_runner()

    def __call__(self, **inputs: Any) -> Mapping[str, np.ndarray]:
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        arrays = {k: a.astype(bytes) if a.dtype == object else a for k, a in arrays.items()}
        with _quiet():
            return self._signature(**arrays)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """TFLite's C++ prints pages of MLIR to the standard error. Its exceptions say the same."""
    sys.stderr.flush()
    kept = os.dup(2)
    with tempfile.TemporaryFile() as sink, warnings.catch_warnings(action="ignore"):
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)
