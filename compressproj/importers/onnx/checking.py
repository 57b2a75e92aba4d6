"""Compares a model with its ONNX file in ONNX Runtime, and finds the first node that differs."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from compressproj.importers.onnx import steps
from compressproj.importers.onnx.interpreter import label
from compressproj.importers.onnx.original import Arrays, Original
from compressproj.importers.onnx.ports import Port, Ports
from compressproj.importers.onnx.trace import STEP_CLOCK, Clock, Ids, NeedsLength, Refusal, View
from compressproj.models import comparing, isolation
from compressproj.models.comparing import Comparison
from compressproj.models.recording import one_line

_STEPS = 24  # of a file that is one step
# A free axis gets the first few of these lengths that the file takes.
_LENGTHS, _LENGTHS_CHECKED = (7, 12, 33, 64, 257, 960, 1601, 4001, 7680, 16000), 3
_MOST_NUMBERS = 2**22  # in an input at one of those lengths
_TOLERANCE = 1e-3
_SLIDING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")


class Check:
    """Runs on two seeded examples: one of normal numbers, and one that a logarithm takes."""

    def __init__(self, original: Original, ports: Sequence[Port], ids: int) -> None:
        """A whole number in an input is below `ids`."""
        self._original, self._ports, self._ids = original, ports, ids
        self._session = self._opened([])

    def differing(self, model: keras.Model) -> tuple[Arrays, str] | None:
        """Inputs on which the model gives something else than the file, and in what way.

        ONNX Runtime pools what is shorter than a window, so only the longest inputs must run.
        """
        failed = None
        for inputs, expected in self._answers():
            try:
                found = keras.tree.flatten(isolation.run(model, _nested(inputs)))
            except Exception as error:  # TensorFlow and Keras have many kinds.
                failed = inputs, f"it does not run ({one_line(error)})"
                continue
            failed = None
            if (off := comparing.deviation(found, expected)) > _TOLERANCE:
                own = comparing.deviation(self._run(list(map(_shaken, inputs))), expected)
                if not off <= 10 * own < math.inf:  # The file may magnify rounding just as much.
                    return inputs, comparing.describe(off).replace(", or the masks on them,", "")
        return failed

    def first_difference(
        self,
        model: keras.Model,
        inputs: Arrays,
        views: Mapping[str, View],
        tensor: Callable[[Ids, Clock | None], Any],
    ) -> str | None:
        """The name of the first of `views` that differs. `tensor` makes one in the model."""
        tensors = {}
        for name, view in views.items():
            with contextlib.suppress(Refusal):  # Some exist only inside a recurrent layer.
                view = steps.stepwise(view)
                ids = view.ids if view.time is None else view.ids.take(0, view.time)
                clock = view.clock or (STEP_CLOCK if self._original.state else None)
                tensors[name] = tensor(ids, clock)
        example, names = [x[:1] for x in inputs], list(tensors)
        expected = self._original.example(self._opened(names), example, names, {})

        def comparisons() -> Iterator[Comparison[str]]:
            for name, y in zip(names, expected, strict=True):
                try:
                    part = keras.Model(model.input, tensors[name])
                    found: Any = np.asarray(part(_nested(example)))[0]
                except Exception as error:
                    found = error
                time = views[name].time
                wanted = y if time is None else np.moveaxis(y, time, 0)
                yield Comparison(name, found, wanted, _TOLERANCE)

        return comparing.first_difference(comparisons())

    def require_batch_first(self, graph: onnx.GraphProto, ports: Ports) -> None:
        """A free first axis may be time, which the model would take for its batch."""
        read = {n.input[0]: n for n in graph.node if n.op_type in ("LSTM", "GRU", "RNN", *_SLIDING)}
        if self._original.state or not read:
            return
        inputs, _ = next(self._answers())
        single = [x[:1] for x in inputs]
        pairs = zip(inputs, self._ports, strict=True)
        double = [x if ports.has_free_batch(port.name) else x[:1] for x, port in pairs]
        try:
            session = self._opened(list(read))
            one, two = (
                self._original.example(session, x, list(read), {}) for x in (single, double)
            )
        except Exception:  # The file takes a single example.
            return
        for node, a, b in zip(read.values(), one, two, strict=True):
            layout = next((each.i for each in node.attribute if each.name == "layout"), 0)
            axes = np.s_[2:] if node.op_type in _SLIDING else np.s_[layout : layout + 1]
            if a.shape[axes] != b.shape[axes]:
                fault = Refusal(
                    "it takes the first axis of the inputs for time, where a batch should be",
                    ports.for_time_first(),
                )
                fault.node = label(node)
                raise fault

    def _answers(self) -> Iterator[tuple[Arrays, Arrays]]:
        is_free, count, cause = any(port.time for port in self._ports), 0, "its outputs are empty"
        for length in _LENGTHS if is_free else [_STEPS]:
            leading = [2, length] if self._original.state else [2]
            shapes = [[*leading, *port.sizes(length)[1:]] for port in self._ports]
            if count == _LENGTHS_CHECKED or (count and max(map(math.prod, shapes)) > _MOST_NUMBERS):
                return
            rng = np.random.default_rng(length)
            inputs = [
                self._drawn(rng, shape, port.dtype)
                for shape, port in zip(shapes, self._ports, strict=True)
            ]
            try:
                expected = self._run(inputs)
            except Exception as error:  # ONNX Runtime's errors share no other base.
                cause = one_line(error)
                continue
            if all(y.size for y in expected):
                count += 1
                yield inputs, expected
        if not count:
            fault = NeedsLength if is_free else Refusal
            raise fault(
                f"ONNX Runtime does not run it on made-up inputs ({cause})",
                "Check the shapes, or skip the comparison with check=False",
            )

    def _drawn(self, rng: np.random.Generator, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        if dtype.kind != "f":
            is_kept = rng.random(shape) < 0.75  # A mask needs its zeros.
            return (rng.integers(self._ids, size=shape) * is_kept).astype(dtype)
        x = rng.standard_normal(shape, np.float32)
        return np.stack([x[0], np.abs(x[1]) / 4 + 0.1])

    def _run(self, inputs: Arrays) -> Arrays:
        return self._original.batch(self._session, inputs, [{} for _ in inputs[0]])

    def _opened(self, names: Sequence[str]) -> Any:
        """With those further outputs. A file that ONNX Runtime lacks runs by ONNX's definitions."""
        content = self._original.content
        if names:
            model = onnx.load_model_from_string(content)
            known = {y.name for y in model.graph.output}
            model.graph.output.extend(
                onnx.ValueInfoProto(name=name) for name in names if name not in known
            )
            content = model.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:
            try:
                return ReferenceEvaluator(content)
            except Exception:
                raise Refusal(f"ONNX Runtime does not open it ({one_line(error)})") from None


def _shaken(x: np.ndarray) -> np.ndarray:
    factors = 1 + 1e-5 * np.cos(np.arange(x.size, dtype=np.float32))
    return x * factors.reshape(x.shape) if x.dtype.kind == "f" else x


def _nested(arrays: Arrays) -> Any:
    return arrays if len(arrays) > 1 else arrays[0]
