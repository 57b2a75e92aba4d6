"""Opens exports in TensorFlow, TFLite and ONNX Runtime, so that they can be timed."""

import contextlib
import functools
import itertools
import logging
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
            if self.format == "tflite":
                self._open_tflite(alias)
            else:
                self._open_saved_model(alias)
        except (ValueError, OSError, RuntimeError, StopIteration, tf.errors.OpError) as error:
            cause = " ".join(str(error).split())[:200] or "it has no signature"
            raise ValueError(f"Cannot open {path}: {cause}; export it again.") from None

    def _open_tflite(self, file: Path) -> None:
        self._opened = tflite_interpreter(model_path=str(file), num_threads=kernels.load().threads)
        self._call = self._opened.get_signature_runner(
            next(iter(self._opened.get_signature_list()))
        )
        self.specs = {}
        for name, details in self._call.get_input_details().items():
            shape = [None if size < 0 else size for size in details["shape_signature"]]
            self.specs[name] = tf.TensorSpec(shape, details["dtype"])

    def _open_saved_model(self, folder: Path) -> None:
        self._opened = tf.saved_model.load(str(folder))
        self._call = next(iter(self._opened.signatures.values()))
        self.specs = self._call.structured_input_signature[1]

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


def tflite_interpreter(**options: Any) -> tf.lite.Interpreter:
    """LiteRT's interpreter if that is installed, and else TensorFlow's."""
    with warnings.catch_warnings(action="ignore"):  # TensorFlow's interpreter is deprecated.
        try:
            from ai_edge_litert.interpreter import Interpreter
        except ImportError:
            return tf.lite.Interpreter(**options)
        return Interpreter(**options)


def onnx_session(content: bytes) -> "onnxruntime.InferenceSession":
    """An ONNX file in ONNX Runtime, on one thread of the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It would remark on a user's file, and print each error.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def onnx_state(session: "onnxruntime.InferenceSession", batch: int) -> list[np.ndarray]:
    """The start of a stream, for `state` and any inputs after it. A cache that grows is empty."""
    ports = itertools.dropwhile(lambda port: port.name != "state", session.get_inputs())
    shapes = [[size if isinstance(size, int) else 0 for size in port.shape[1:]] for port in ports]
    return [np.zeros([batch, *shape], np.float32) for shape in shapes]


def quantized_onnx(content: bytes) -> bytes:
    """An ONNX file in ONNX Runtime's own int8, as its makers advise, for a fair comparison.

    The weights take 7 bits where 8 would saturate, which costs no time.
    """
    from onnxruntime import quantization

    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises a step that our graphs do not need.
    try:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.onnx")
            file.write_bytes(content)
            loops = {"EnableSubgraph": True}  # Or else a cell with a mask would stay in floats.
            kinds = ["MatMul", "LSTM", "Gather"]  # A depthwise Conv is quicker in floats.
            quantization.quantize_dynamic(
                file, file, kinds, reduce_range=saturates(), extra_options=loops
            )
            return file.read_bytes()
    finally:
        logging.disable(level)


@functools.cache
def saturates() -> bool:
    """Whether ONNX Runtime adds pairs of products in 16 bits here, as on x86 without VNNI."""
    from onnx import TensorProto, helper, numpy_helper

    x, weights = np.full((4, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "weights"], ["y"])],
        "largest products",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, x.shape)],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)])
    (y,) = onnx_session(model.SerializeToString()).run(None, {"x": x})
    return not np.array_equal(y, x.astype(np.int32) @ weights)
