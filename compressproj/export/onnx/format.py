"""The export to ONNX. The file is run in ONNX Runtime, if that is installed."""

import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from compressproj.export.formats import by_name, chunk_specs, require_stateless
from compressproj.export.program_format import ProgramFormat
from compressproj.models import recording
from compressproj.program.program import Program


class Onnx(ProgramFormat):
    def __post_init__(self) -> None:
        if importlib.util.find_spec("onnx") is None:
            raise ImportError(
                "format='onnx' needs the package onnx; install compressproj with the extra 'onnx'."
            )
        if self.streaming:
            chunk_specs(self.specs)  # It refuses inputs that have no steps.
        super().__post_init__()
        if self.streaming:
            self.require_stream()
        else:
            require_stateless(self.graph)

    def input_names(self) -> list[str]:
        return list(by_name(self.graph.inputs, "chunk" if self.streaming else "input"))

    def content(self, program: Program) -> bytes:
        from compressproj.export.onnx import writer

        with self.refusing_unsupported():
            return writer.content(program, self.streaming and program is self.program)

    def results(self, content: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        try:
            import onnxruntime
        except ImportError:
            return None
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # It would also print each error that it raises.
        opened = functools.partial(
            onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"]
        )
        try:
            session = opened(content)
            is_uneven = self._length(inputs) % self.program.step_multiple
            if _state(session) and (self._exceeds_max_steps(inputs) or is_uneven):
                # The stream may rightly refuse these. A copy of the program is written without one.
                session = opened(self.content(dataclasses.replace(self.program)))
            return self._run(session, inputs)
        except Exception as error:  # Its errors share no other base.
            raise ValueError(recording.one_line(error)) from None

    def _run(self, session: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs on whole sequences. A file that streams gets those in two chunks."""
        if (state := _state(session)) is None:
            return session.run(None, dict(zip(self.input_names(), inputs, strict=True)))
        pairs = list(zip(inputs, self.program.inputs, strict=True))
        length = self._length(inputs)
        carried = np.zeros((len(inputs[0]), state.shape[1]), np.float32)
        multiple, pieces = self.program.step_multiple, []
        size = -(-length // (2 * multiple)) * multiple
        for first in range(0, length, size):
            steps = range(first, min(first + size, length))
            chunks = [x.take(steps, p.steps_axis) if p.value.sequence else x for x, p in pairs]
            given = dict(zip(self.input_names(), chunks, strict=True))
            *outputs, carried = session.run(None, given | {"state": carried})
            pieces.append(outputs)
        return [
            np.concatenate(parts, port.steps_axis) if port.value.sequence else parts[-1]
            for port, parts in zip(self.program.outputs, zip(*pieces, strict=True), strict=True)
        ]


def _state(session: Any) -> Any:
    """The input `state`, or None if the file does not stream."""
    return next((given for given in session.get_inputs() if given.name == "state"), None)
