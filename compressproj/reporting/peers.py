"""The dense model as a user would ship it without compressproj: in ONNX Runtime, or in TFLite."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np

from compressproj.core.nests import Nest
from compressproj.export.onnx import unguarded
from compressproj.export.runtime import loaded
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.reporting import interpreters


class Peer(NamedTuple):
    precision: str
    size: int
    timed: Callable[[], object]
    opened: loaded.Runs | None  # None if it cannot take whole sequences


def installed() -> list[str]:
    """The interpreters, with the one that is quicker to export for first."""
    has_onnx = all(map(importlib.util.find_spec, ["onnx", "onnxruntime"]))
    return ["ONNX Runtime", "TFLite"] if has_onnx else ["TFLite"]


def of(dense: RuntimeFile, sample: Nest, interpreter: str) -> list[Peer]:
    """The dense model in float32 and in int8, on one thread of an `installed` interpreter."""
    export = _in_tflite if interpreter == "TFLite" else _in_onnx_runtime
    return list(export(dense, sample))


def _in_onnx_runtime(dense: RuntimeFile, sample: Nest) -> Iterator[Peer]:
    with unguarded():
        floats = loaded.content_of(
            dense.model, "onnx", streaming=dense.streams, sample=sample, check=False
        )
    inputs = dense.one_call(sample)
    for precision, content in [("float32", floats), ("int8", interpreters.quantized_onnx(floats))]:
        file = _OnnxFile(dense, content, like=dense.loaded(inputs))
        timed = functools.partial(file.session.run, None, file.feed(inputs))
        timed()
        yield Peer(precision, len(content), timed, file)


class _OnnxFile:
    """Takes and gives what the runtime's file `dense` does, with outputs nested `like` these."""

    def __init__(self, dense: RuntimeFile, content: bytes, like: Nest) -> None:
        self.session = interpreters.onnx_session(content)
        self._dense, self._like = dense, like

    def __call__(self, inputs: Nest) -> Nest:
        return self.stream(0)(inputs)

    def stream(self, batch: int) -> Callable[[Nest], Nest]:
        carried: dict[str, np.ndarray] = {}

        def run(inputs: Nest) -> Nest:
            outputs = self.session.run(None, self.feed(inputs) | carried)
            if self._dense.streams:
                carried["state"] = outputs.pop()
            return keras.tree.pack_sequence_as(self._like, outputs)

        return run

    def feed(self, inputs: Nest) -> dict[str, np.ndarray]:
        """With a state of zeros."""
        given = self.session.get_inputs()
        pairs = zip(keras.tree.flatten(inputs), self._dense.loaded.inputs, strict=True)
        arrays = [np.asarray(x, port.dtype) for x, port in pairs]
        if self._dense.streams:
            arrays.append(np.zeros((len(arrays[0]), given[-1].shape[1]), np.float32))
        return {own.name: x for own, x in zip(given, arrays, strict=True)}


def _in_tflite(dense: RuntimeFile, sample: Nest) -> Iterator[Peer]:
    """A frame is exported without a loop. Only `invoke` is timed, which favours TFLite."""
    frame = {"streaming": True, "steps": 1} if dense.streams else {}
    arrays = keras.tree.flatten(dense.one_call(sample))
    roundings = {"float32": {}, "int8": {"quantize": "int8", "tolerance": math.inf}}
    for precision, rounding in roundings.items():
        content = loaded.content_of(
            dense.model, "tflite", sample=sample, check=False, **rounding, **frame
        )
        yield Peer(precision, len(content), _tflite_call(content, arrays), None)


def _tflite_call(content: bytes, arrays: list[np.ndarray]) -> Callable[[], object]:
    """Runs the file once on `arrays`, and returns the call that repeats that."""
    interpreter = interpreters.tflite_interpreter(model_content=content, num_threads=1)
    name = next(n for n in interpreter.get_signature_list() if "initial" not in n)
    signature = interpreter.get_signature_runner(name)
    details = signature.get_input_details()
    names = sorted(details.keys() - {"state"}, key=lambda name: (len(name), name))  # 2 before 10
    given = dict(zip(names, arrays, strict=True))
    if "state" in details:
        given["state"] = np.zeros((len(arrays[0]), details["state"]["shape"][1]))
    signature(**{name: x.astype(details[name]["dtype"]) for name, x in given.items()})
    del signature  # The interpreter refuses to run while one is alive.
    return interpreter.invoke
