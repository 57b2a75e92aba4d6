"""ONNX Runtime's own int8, set up as its makers advise, so that a comparison with it is fair."""

import functools
import logging
from pathlib import Path

import numpy as np

from compressproj.reporting import interpreters


def quantize(file: Path) -> None:
    """In place. The weights take 7 bits where 8 would saturate, which costs no time."""
    from onnxruntime import quantization

    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises a step that our graphs do not need.
    try:
        quantization.quantize_dynamic(file, file, reduce_range=_saturates())
    finally:
        logging.disable(level)


@functools.cache
def _saturates() -> bool:
    """Whether it adds pairs of products in 16 bits here, as it does on x86 without VNNI."""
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
    (y,) = interpreters.onnx_session(model.SerializeToString()).run(None, {"x": x})
    return not np.array_equal(y, x.astype(np.int32) @ weights)
