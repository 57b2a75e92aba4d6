"""The export to TFLite. The file is run in each interpreter that is installed."""

import contextlib
import functools
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from compressproj.core import files
from compressproj.models import tree
from compressproj.shipping import forms
from compressproj.shipping.served_format import ServedFormat

_INT8_ERROR = 0.1  # This is a share of the largest output. 8 bits seldom cost more than 0.03.


class TFLite(ServedFormat):
    NAME = "tflite"
    QUANTIZES = True
    stored = staticmethod(forms.for_tflite)

    def write(self, path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            content = self._smallest_right_file(folder, self.request.int8)
        with files.replacing(path) as draft:
            draft.write_bytes(content)

    @staticmethod
    def signatures(folder: str) -> list["Runner"]:
        return runners(converted(folder))

    @staticmethod
    def remedy(operation: keras.Operation) -> str:
        first = ServedFormat.remedy(operation)
        if isinstance(operation, keras.layers.RNN):
            first = "Give it unroll=True, or the model a fixed batch size"
        return f"{first}, or use format='saved_model'"

    def _smallest_right_file(self, folder: str, int8: bool) -> bytes:
        @functools.cache
        def content(int8: bool, sparse: bool) -> bytes:
            try:
                return converted(folder, int8=int8, sparse=sparse)
            except Exception as error:
                self.refuse(f"TFLite cannot convert it ({_summary(error)})")

        def fault(int8: bool, sparse: bool) -> str | None:
            file = content(int8, sparse)
            return self.fault(lambda: runners(file), _INT8_ERROR if int8 else 0)

        if self._may_be_sparse(int8):
            if int8 and _has_int8_without_blocks(content(int8, True)):
                cause = (
                    "TFLite finds no blocks of (16, 1) in one of the int8 matrices, such as a tied "
                    "one, and cannot run that as sparse. So the export stores its zeros."
                )
            elif fault(int8, sparse=True):
                cause = (
                    "TFLite's sparse kernels give other outputs than this model, so the export "
                    "stores its zeros; blocks of (4, 1), or (16, 1) in int8, in every pruned layer "
                    "avoid that."
                )
            else:
                return content(int8, True)
            warnings.warn(cause, stacklevel=4)
        if found := fault(int8, sparse=False):
            # If the float file is right, then rounding to 8 bits is the whole fault.
            if in_floats := fault(int8=False, sparse=False):
                self.refuse(in_floats)
            warnings.warn(
                f"In int8, {found} on a test batch; measure the export's quality, or do not "
                "quantize.",
                stacklevel=4,
            )
        return content(int8, False)

    def _may_be_sparse(self, int8: bool) -> bool:
        blocks = {
            f"{path}/{name}": block
            for path, layer in self.graph.layers
            for name, held in tree.structured_matrices(layer).items()
            if (block := forms.sparse_block(held))
        }
        # TFLite writes other sparse int8 tensors too, but its interpreter then refuses the file.
        unfit = [name for name, block in blocks.items() if int8 and block[0] % 16]
        if unfit:
            warnings.warn(
                f"In int8 TFLite runs only blocks of (16, 1) as sparse, unlike {unfit[0]}; "
                "the export is quantized, but stores its zeros. Prune so, or do not quantize.",
                stacklevel=5,
            )
        return bool(blocks and not unfit)


def converted(folder: str, *, int8: bool = False, sparse: bool = False) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * int8
    converter.optimizations += [tf.lite.Optimize.EXPERIMENTAL_SPARSITY] * sparse
    # TensorFlow's interpreter reads only one scale of a sparse matrix, and says nothing.
    converter._experimental_disable_per_channel_quantization_for_dense_layers = int8 and sparse
    with _quiet():
        return converter.convert()


def _has_int8_without_blocks(content: bytes) -> bool:
    """The converter writes such sparse tensors, and the interpreter then refuses the file."""
    with _quiet():
        tensors = tf.lite.Interpreter(model_content=content).get_tensor_details()
    sparse = (t["sparsity_parameters"] for t in tensors if t["dtype"] == np.int8)
    return any(layout and not len(layout.get("block_map", ())) for layout in sparse)


def _summary(error: Exception) -> str:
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

    def __call__(self, **inputs: tf.Tensor | np.ndarray) -> Mapping[str, np.ndarray]:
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
