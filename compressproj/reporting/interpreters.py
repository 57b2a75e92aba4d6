"""Opens an export in the interpreter that runs it, so that it can be timed."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.core.aliases import plainly_named

if TYPE_CHECKING:
    import onnxruntime


def is_tflite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"


class Export:
    """An opened export. `specs` are those of its first signature's inputs, by name."""

    def __init__(self, path: Path) -> None:
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)  # Until then a call may read the export's assets.
        alias = stack.enter_context(plainly_named(path))
        self.format = "tflite" if path.is_file() else "saved_model"
        self.size = sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
        try:
            if path.is_file():
                self._held = _interpreter(alias)
                self._call = self._held.get_signature_runner(
                    next(iter(self._held.get_signature_list()))
                )
                details = self._call.get_input_details().items()
                self.specs = {
                    k: tf.TensorSpec(
                        [None if n < 0 else n for n in d["shape_signature"]], d["dtype"]
                    )
                    for k, d in details
                }
            else:
                self._held = tf.saved_model.load(str(alias))
                self._call = next(iter(self._held.signatures.values()))
                self.specs = self._call.structured_input_signature[1]
        except (ValueError, OSError, RuntimeError, StopIteration, tf.errors.OpError) as error:
            cause = " ".join(str(error).split())[:200] or "it has no signature"
            raise ValueError(f"Cannot open {path}: {cause}; export it again.") from None

    def bound(
        self, inputs: dict[str, tf.Tensor]
    ) -> Callable[[], Mapping[str, tf.Tensor | np.ndarray]]:
        """A call of the export on `inputs`."""
        if inputs.keys() != self.specs.keys():
            raise ValueError(
                f"The exports must take the same inputs, got {list(inputs)} and {list(self.specs)}."
            )
        given = {k: v.numpy() for k, v in inputs.items()} if self.format == "tflite" else inputs
        return functools.partial(self._call, **given)


def onnx_session(content: bytes) -> "onnxruntime.InferenceSession":
    """An ONNX file in ONNX Runtime, on one thread of the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def tflite_class() -> type[tf.lite.Interpreter]:
    """LiteRT's interpreter if that is installed, and else TensorFlow's."""
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        return tf.lite.Interpreter
    return Interpreter


def _interpreter(path: Path) -> tf.lite.Interpreter:
    with warnings.catch_warnings(action="ignore"):  # TensorFlow's interpreter is deprecated.
        return tflite_class()(str(path), num_threads=kernels.load().threads)
