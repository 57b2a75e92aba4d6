"""The export to TFLite. The file is run in each interpreter that is installed."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from compressproj.backend.einsum import Product
from compressproj.compat import formats, tracing
from compressproj.core import files, nests
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Theta
from compressproj.export import int8_error, raw_readers
from compressproj.export.formats import AS_SAVED_MODEL
from compressproj.export.traced.format import ServedFormat
from compressproj.models import tree
from compressproj.models.batches import Batches
from compressproj.models.nodes import GraphTensor
from compressproj.structures import BlockSparse, Dense, Structure
from compressproj.structures.matrices import Held
from compressproj.structures.stages.codebook import CodebookStage
from compressproj.structures.stages.sparse import SparseStage

_FEWEST_ROUNDED = 1024  # The converter leaves a tensor of fewer weights in floats.


class TFLite(ServedFormat):
    REMEDY = f"Replace that layer, or {AS_SAVED_MODEL}"

    @staticmethod
    def stored(matrix: Held) -> tuple[Structure, Arrays]:
        """A codebook is written out, and a sparse matrix becomes a constant with zeros in it."""
        stage = matrix.only_stage()
        if isinstance(stage, CodebookStage):
            warnings.warn(
                f"TFLite has no codebooks, so it stores each weight of {matrix.structure} in "
                "full, in a byte with quantize='int8'. A .cprt file keeps the codes.",
                stacklevel=1,
            )
            stage = stage.looked_up()
            if not isinstance(stage, SparseStage):
                return Dense(), tracing.arrays({"w": stage.matrix})
        if isinstance(stage, SparseStage):
            sparse = BlockSparse.keeping(stage.values.shape[0], stage.grid)
            constant = _SparseConstant(
                sparse.sparsity, sparse.block, matrix=np.asarray(stage.matrix())
            )
            return constant, tracing.arrays(stage.theta())
        return ServedFormat.stored(matrix)

    def write(self, path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            content = self._smallest_right_file(folder)
        with files.replacing(path) as draft:
            draft.write_bytes(content)

    @staticmethod
    def signatures(folder: str) -> list["Runner"]:
        return runners(converted(folder))

    def remedy(self, operation: keras.Operation) -> str:
        if isinstance(operation, keras.layers.RNN):
            return f"Give it unroll=True, or the model a fixed batch size, or {AS_SAVED_MODEL}"
        return self.REMEDY

    def _smallest_right_file(self, folder: str) -> bytes:
        @functools.cache
        def content(int8: bool, sparse: bool) -> bytes:
            try:
                return converted(folder, int8=int8, sparse=sparse)
            except Exception as error:
                self.refuse(f"TFLite cannot convert it ({_summary(error)})")

        @functools.cache
        def fault(int8: bool, sparse: bool) -> str | None:
            file = content(int8, sparse)
            if not int8:
                return self.fault(lambda: runners(file))
            allowed = 2 * self.tolerance
            found = self.fault(lambda: runners(file), allowed)
            if found or allowed == math.inf:
                return found
            return self._harm(content(False, False), file, allowed)

        int8 = self.int8
        if int8 and (harm := fault(int8, sparse=False)):
            int8 = False
            if found := fault(int8, sparse=False):
                self.refuse(found)
            warnings.warn(
                f"The TFLite file stays in float32, since in int8 {harm}. The runtime's file can "
                "round some matrices and spare others; a larger tolerance lets this one through.",
                stacklevel=4,
            )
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
            self.refuse(found)
        return content(int8, False)

    def _harm(self, in_floats: bytes, in_int8: bytes, allowed: float) -> str | None:
        """How int8 harms the outputs on the sample, or without one may harm them, if it does."""
        if self.sample is not None:
            pieces = self._pieces(self.sample)
            with contextlib.suppress(ValueError, RuntimeError):  # Its steps may not fill a chunk.
                off = int8_error.error(pieces, self._rows(in_floats), self._rows(in_int8))
                return f"its outputs have an error of {off:.0%}" if off > allowed else None
        for path, _, name, held in raw_readers.fragile(self.graph):
            if held.shape.inputs * held.shape.outputs >= _FEWEST_ROUNDED:
                return f"{path}/{name} may be ruined: {raw_readers.REASON} (a sample would tell)"
        return None

    def _pieces(self, sample: Batches) -> Iterable[tuple[int, int8_error.Arrays]]:
        if keras.tree.flatten(self.specs)[0].shape[0]:  # The batch is fixed.
            return [(0, keras.tree.flatten(sample.first()))]
        values = nests.leaves([node.outputs for node in self.graph.nodes], GraphTensor)
        width = sum(v.spec.shape[-1] or 1 for v in values if v.spec.shape.rank)
        return int8_error.Examples(sample, width + 1)

    def _rows(self, content: bytes) -> int8_error.Run:
        """Runs the file. Each output has features on its last axis, of which there may be one."""
        runner = runners(content)[-1]
        specs = keras.tree.map_structure(lambda value: value.spec, self.graph.outputs)
        wide = [s.shape.rank > 1 and s.shape[-1] for s in keras.tree.flatten(specs)]

        def run(inputs: int8_error.Arrays) -> int8_error.Arrays:
            outputs = map(np.asarray, self.served.call(runner, inputs, specs))
            return [y if own else y[..., None] for y, own in zip(outputs, wide, strict=True)]

        return run

    def _may_be_sparse(self, int8: bool) -> bool:
        blocks = {
            f"{path}/{name}": stage.grid.block
            for path, layer in self.graph.layers
            for name, held in tree.structured_matrices(layer).items()
            if isinstance(stage := held.only_stage(), SparseStage)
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


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class _SparseConstant(BlockSparse):
    """Multiplies by a constant with zeros in it, which TFLite's converter stores as sparse."""

    matrix: np.ndarray

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<{BlockSparse(self.sparsity, self.block)} as a constant>"

    def product(self, theta: Theta, shape: Shape, path: str, transposed: bool = False) -> Product:
        matrix = self.matrix.T if transposed else self.matrix

        # TFLite's sparse kernels read the inputs in runs, and go wrong if the last is partial.
        missing = -len(matrix) % (4 if self.block[0] % 16 else 16)
        # The padding meets zeros in x. Zeros inside a kept block would hide it from the converter.
        whole_blocks = self.block[0] > 1 and not transposed
        padded = np.pad(matrix, [(0, missing), (0, 0)], "edge" if whole_blocks else "constant")

        def product(x: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(x, [-1, len(matrix)])
            rows = tf.pad(rows, [(0, 0), (0, missing)]) if missing else rows
            y = rows @ tf.cast(padded, x.dtype)
            y = tf.reshape(y, tf.concat([tf.shape(x)[:-1], matrix.shape[1:]], 0))
            y.set_shape([*x.shape[:-1], matrix.shape[1]])
            return y

        return product


def converted(folder: str, *, int8: bool = False, sparse: bool = False) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    if sparse:
        converter.optimizations.append(tf.lite.Optimize.EXPERIMENTAL_SPARSITY)
    if int8 and sparse:
        # TensorFlow's interpreter reads only one scale of a sparse matrix, and says nothing.
        formats.use_one_scale_for_each_matrix(converter)
    with quiet():
        return converter.convert()


def _has_int8_without_blocks(content: bytes) -> bool:
    """The converter writes such sparse tensors, and the interpreter then refuses the file."""
    with quiet():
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
        with quiet():
            self._signature = interpreter(model_content=content).get_signature_runner()

    def __call__(self, **inputs: tf.Tensor | np.ndarray) -> Mapping[str, np.ndarray]:
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        arrays = {k: a.astype(bytes) if a.dtype == object else a for k, a in arrays.items()}
        with quiet():
            return self._signature(**arrays)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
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
