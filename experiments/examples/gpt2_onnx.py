"""GPT-2 in ONNX Runtime, with a key-value cache.

The graph is written from the checkpoint, and not exported from Keras, so that it can use ONNX
Runtime's fused attention. Its outputs are also an independent check of the Keras model.
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnxruntime import InferenceSession
from onnxruntime.quantization import quantize_dynamic

from compressproj.reporting.interpreters import saturates

from .gpt2_model import Checkpoint

_FUSED = "com.microsoft"  # ONNX Runtime's own operators are in this domain.


def content(checkpoint: Checkpoint) -> bytes:
    """The file, in float32. It maps ids and each block's cache to logits and the longer caches."""
    weights = checkpoint.weights | {"softmax.weight": checkpoint.weights["wte.weight"].T}
    nodes: list[NodeProto] = []

    def node(kind: str, *inputs: str, also: str = "", **attributes: Any) -> str:
        outputs = [f"value{len(nodes)}", *filter(None, [also])]
        nodes.append(helper.make_node(kind, inputs, outputs, f"node{len(nodes)}", **attributes))
        return outputs[0]

    def dense(name: str, x: str) -> str:
        return node("Add", node("MatMul", x, f"{name}.weight"), f"{name}.bias")

    def normalize(name: str, x: str) -> str:
        gain, bias = f"{name}.weight", f"{name}.bias"
        return node("LayerNormalization", x, gain, bias, epsilon=checkpoint.epsilon)

    x = node("Add", node("Gather", "wte.weight", "ids"), node("Gather", "wpe.weight", "positions"))
    for n in range(checkpoint.blocks):
        qkv, no_mask = (f"h.{n}.attn.c_attn.weight", f"h.{n}.attn.c_attn.bias"), ""
        attended = node(
            "Attention",
            *(normalize(f"h.{n}.ln_1", x), *qkv, no_mask, f"past{n}"),
            also=f"present{n}",
            domain=_FUSED,
            num_heads=checkpoint.heads,
            unidirectional=1,
        )
        x = node("Add", x, dense(f"h.{n}.attn.c_proj", attended))
        wide = dense(f"h.{n}.mlp.c_fc", normalize(f"h.{n}.ln_2", x))
        x = node("Add", x, dense(f"h.{n}.mlp.c_proj", node("FastGelu", wide, domain=_FUSED)))
    logits = node("MatMul", normalize("ln_f", x), "softmax.weight")

    port, read = helper.make_tensor_value_info, {name for each in nodes for name in each.input}

    def caches(stem: str) -> list[ValueInfoProto]:
        shape = 2, 1, checkpoint.heads, stem, checkpoint.width // checkpoint.heads
        return [port(f"{stem}{n}", TensorProto.FLOAT, shape) for n in range(checkpoint.blocks)]

    graph = helper.make_graph(
        nodes,
        "gpt2",
        [port(name, TensorProto.INT32, [1, "steps"]) for name in ("ids", "positions")]
        + caches("past"),
        [port(logits, TensorProto.FLOAT, [1, "steps", "vocabulary"]), *caches("present")],
        [numpy_helper.from_array(weight, name) for name, weight in weights.items() if name in read],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_FUSED, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def quantize(floats: Path, int8: Path) -> None:
    """Rounds every matrix, with a scale for each output as in our files, which costs no time."""
    types = {"DefaultTensorType": TensorProto.FLOAT}  # It cannot infer those of fused operators.
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises fusing operators, which the graph has done.
    try:
        quantize_dynamic(
            floats, int8, per_channel=True, reduce_range=saturates(), extra_options=types
        )
    finally:
        logging.disable(level)


class Stream:
    """Maps `[1, steps]` ids to logits, and goes on from the last call, as our streams do."""

    def __init__(self, session: InferenceSession) -> None:
        self._session, self._steps = session, 0
        self._caches = {
            port.name: np.zeros((*port.shape[:3], 0, port.shape[4]), np.float32)
            for port in session.get_inputs()[2:]
        }

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        positions = np.arange(self._steps, self._steps + ids.shape[1], dtype=np.int32)[None]
        logits, *caches = self._session.run(
            None, {"ids": ids, "positions": positions} | self._caches
        )
        self._caches = dict(zip(self._caches, caches, strict=True))
        self._steps += ids.shape[1]
        return logits
