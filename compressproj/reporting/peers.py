"""The dense model as a user would ship it without compressproj: in ONNX Runtime, or in TFLite."""

import abc
import contextlib
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras.layers import Layer

from compressproj.core.nests import Nest
from compressproj.export import stored_matrices
from compressproj.export.formats import by_name
from compressproj.export.onnx import unguarded
from compressproj.export.runtime import loaded
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.export.stored_matrices import Matrix
from compressproj.importers.onnx.original import Original
from compressproj.models import signatures
from compressproj.reporting import interpreters

Arrays = list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Peer:
    precision: str  # What the file holds: "int8", "partly int8" or "float32".
    size: int
    timed: Callable[[], object]
    opened: loaded.Runs
    remark: str = ""  # A sentence on what the interpreter could not round.


def installed(model: Layer | None = None) -> list[str]:
    """The interpreters, with the quicker to export for first. A model from ONNX has its own."""
    if model is not None and Original.of(model):
        return ["ONNX Runtime"]
    has_onnx = all(map(importlib.util.find_spec, ["onnx", "onnxruntime"]))
    return ["ONNX Runtime", "TFLite"] if has_onnx else ["TFLite"]


def of(
    dense: RuntimeFile, sample: Nest, interpreter: str, *, precision: str | None = None
) -> list[Peer]:
    """The dense model in float32 and rounded, on one thread of an `installed` interpreter.

    A rounded file in which nothing was rounded is left out. With the `precision` of one of these
    peers, only that one is made. A timed call has the batch of `sample`.
    """
    kind: type[_TFLiteFile | _OnnxFile] = _TFLiteFile if interpreter == "TFLite" else _OnnxFile
    kind = _UsersFile if Original.of(dense.model) else kind
    roundings = [False, True] if precision is None else [precision != "float32"]
    peers: list[Peer] = []
    for rounded, content in zip(roundings, kind.contents(dense, sample, roundings), strict=True):
        matrices = kind.matrices(content)
        found = stored_matrices.precision(matrices)
        remark = _remark(interpreter, matrices) if rounded and found != "int8" else ""
        if peers and found == "float32":
            return [dataclasses.replace(peers[0], remark=remark)]
        file = kind(dense, sample, content)
        peers.append(Peer(found, len(content), file.timed(), file, remark))
    return peers


def onnx_content(model: Layer, **options: Any) -> bytes:
    """The ONNX file in float32 that is quickest to run, with those options of `export`.

    If it streams, its inputs from `state` on are those of `interpreters.onnx_state`. Their next
    values follow the model's outputs, in the same order.
    """
    with unguarded():
        return loaded.content_of(model, "onnx", check=False, **options)


def _remark(interpreter: str, matrices: Sequence[Matrix]) -> str:
    readers = dict.fromkeys(matrix.reader for matrix in matrices if matrix.is_left_in_floats)
    return f"{interpreter} leaves {' and '.join(readers) or 'small matrices'} in float32."


class _File(abc.ABC):
    """An opened file, which takes and gives what the runtime's file `dense` does."""

    def __init__(self, dense: RuntimeFile, sample: Nest) -> None:
        self._dense, self._one_call = dense, dense.one_call(sample)
        self._like = dense.loaded(self._one_call)

    @staticmethod
    @abc.abstractmethod
    def contents(dense: RuntimeFile, sample: Nest, roundings: Sequence[bool]) -> Iterator[bytes]:
        """A file for each of `roundings`, which says whether to ask for int8."""

    @staticmethod
    @abc.abstractmethod
    def matrices(content: bytes) -> list[Matrix]: ...

    @abc.abstractmethod
    def timed(self) -> Callable[[], object]:
        """One call of an application. It has run once."""

    @abc.abstractmethod
    def _run(self, inputs: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        """The outputs and the next state. An empty `state` stands for zeros."""

    def __call__(self, inputs: Nest) -> Nest:
        return self.stream(0)(inputs)

    def stream(self, batch: int) -> Callable[[Nest], Nest]:
        state: Arrays = []

        def run(inputs: Nest) -> Nest:
            nonlocal state
            outputs, state = self._run(list(map(np.asarray, keras.tree.flatten(inputs))), state)
            return keras.tree.pack_sequence_as(self._like, outputs)

        return run


class _OnnxFile(_File):
    matrices = staticmethod(stored_matrices.of_onnx)

    def __init__(self, dense: RuntimeFile, sample: Nest, content: bytes) -> None:
        super().__init__(dense, sample)
        self._session = interpreters.onnx_session(content)

    @staticmethod
    def contents(dense: RuntimeFile, sample: Nest, roundings: Sequence[bool]) -> Iterator[bytes]:
        floats = onnx_content(dense.model, streaming=dense.streams, sample=sample)
        return (interpreters.quantized_onnx(floats) if int8 else floats for int8 in roundings)

    def timed(self) -> Callable[[], object]:
        feed = self._feed(keras.tree.flatten(self._one_call), [])
        self._session.run(None, feed)
        return functools.partial(self._session.run, None, feed)

    def _run(self, inputs: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        outputs = self._session.run(None, self._feed(inputs, state))
        count = len(self._dense.loaded.outputs)
        return outputs[:count], outputs[count:]

    def _feed(self, inputs: Arrays, state: Arrays) -> dict[str, np.ndarray]:
        ports = self._session.get_inputs()
        inputs = [*inputs, *(state or interpreters.onnx_state(self._session, len(inputs[0])))]
        pairs = zip(ports, inputs, strict=True)
        return {port.name: np.asarray(x, _numpy_type(port.type)) for port, x in pairs}


class _UsersFile(_OnnxFile):
    """The file that the model was read from. It gets one example at a time, unless it takes all."""

    @staticmethod
    def contents(dense: RuntimeFile, sample: Nest, roundings: Sequence[bool]) -> Iterator[bytes]:
        floats = _original(dense).content
        return (interpreters.quantized_onnx(floats) if int8 else floats for int8 in roundings)

    def timed(self) -> Callable[[], object]:
        original, run = _original(self._dense), self._session.run
        inputs = [x[:, 0] if original.state else x for x in keras.tree.flatten(self._one_call)]
        with contextlib.suppress(Exception):
            run(None, feed := original.feed(inputs))
            return functools.partial(run, None, feed)
        feeds = [original.feed([x[i : i + 1] for x in inputs]) for i in range(len(inputs[0]))]
        run(None, feeds[0])
        return lambda: [run(None, each) for each in feeds]

    def _run(self, inputs: Arrays, state: list[Any]) -> tuple[Arrays, list[Any]]:
        if state and not _original(self._dense).state:
            raise ValueError("The ONNX file runs whole sequences, and cannot go on from a chunk.")
        state = state or [{} for _ in inputs[0]]
        return _original(self._dense).batch(self._session, inputs, state), state


def _original(dense: RuntimeFile) -> Original:
    original = Original.of(dense.model)
    assert original
    return original


def _numpy_type(onnx_type: str) -> str:
    """ONNX Runtime names a type as in "tensor(int64)"."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return "float32" if name == "float" else name


class _TFLiteFile(_File):
    """A file that streams takes one frame, so that it has no loop."""

    matrices = staticmethod(stored_matrices.of_tflite)

    def __init__(self, dense: RuntimeFile, sample: Nest, content: bytes) -> None:
        super().__init__(dense, sample)
        self._open = functools.partial(
            interpreters.tflite_interpreter, model_content=content, num_threads=1
        )
        self._signature = self._open().get_signature_runner()
        specs = signatures.input_specs(dense.model, sample)
        self._names = list(by_name(specs, "chunk" if dense.streams else "input"))
        self._batch = keras.tree.flatten(specs)[0].shape[0]
        self._details = self._signature.get_input_details()

    @staticmethod
    def contents(dense: RuntimeFile, sample: Nest, roundings: Sequence[bool]) -> Iterator[bytes]:
        frame = {"streaming": True, "steps": 1} if dense.streams else {}
        for int8 in roundings:
            rounding = {"quantize": "int8", "tolerance": math.inf} if int8 else {}
            yield loaded.content_of(
                dense.model, "tflite", sample=sample, check=False, **rounding, **frame
            )

    def timed(self) -> Callable[[], object]:
        """Only `invoke` is timed, which favours TFLite. Scoring has another interpreter."""
        from compressproj.export.traced import tflite  # A format is loaded when it is first used.

        inputs, interpreter = keras.tree.flatten(self._one_call), self._open()
        if self._batch not in (None, len(inputs[0])):
            raise ValueError(
                f"The model fixes its batch at {self._batch}, and the timed call has a batch of "
                f"{len(inputs[0])}; time a batch of {self._batch}."
            )
        with tflite.quiet():
            interpreter.get_signature_runner()(**self._feed(inputs, []))
        return interpreter.invoke

    def _run(self, inputs: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        ports = self._dense.loaded
        if not self._dense.streams:
            outputs = self._outputs(self._feed(inputs, []))
            return [outputs[port.name] for port in ports.outputs], []
        pairs, frames = list(zip(inputs, ports.inputs, strict=True)), []
        for step in range(max(x.shape[1] for x, port in pairs if port.is_sequence)):
            frame = [x[:, step : step + 1] if port.is_sequence else x for x, port in pairs]
            frames.append(self._outputs(self._feed(frame, state)))
            state = [frames[-1]["state"]]
        return [
            np.concatenate([own[port.name] for own in frames], 1)
            if port.is_sequence
            else frames[-1][port.name]
            for port in ports.outputs
        ], state

    def _outputs(self, feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """If the model fixes its batch, the examples go through in batches of that size."""
        if self._batch is None:
            return self._signature(**feed)
        count = len(feed[self._names[0]])
        batches = np.resize(np.arange(count), (math.ceil(count / self._batch), self._batch))
        parts = [self._signature(**{k: x[rows] for k, x in feed.items()}) for rows in batches]
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}

    def _feed(self, inputs: Arrays, state: Arrays) -> dict[str, np.ndarray]:
        given = dict(zip(self._names, inputs, strict=True))
        if self._dense.streams:
            size = (len(inputs[0]), self._details["state"]["shape"][1])
            given["state"] = state[0] if state else np.zeros(size)
        return {k: np.ascontiguousarray(x, self._details[k]["dtype"]) for k, x in given.items()}
