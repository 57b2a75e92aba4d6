"""The export to ONNX. The file is run in ONNX Runtime, if that is installed."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from compressproj.export.formats import by_name, chunk_specs, require_stateless
from compressproj.export.program_format import ProgramFormat
from compressproj.models import recording
from compressproj.program.operations import Program


class Onnx(ProgramFormat):
    FOLDS_TABLES = False  # The fused operators take the input kernel themselves.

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
        try:
            session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            return self._run(session, inputs)
        except Exception as error:  # Its errors share no other base.
            raise ValueError(recording.one_line(error)) from None

    def _run(self, session: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs on whole sequences. A file that streams gets those in two chunks."""
        state = {given.name: given for given in session.get_inputs()}.get("state")
        if state is None:
            return session.run(None, dict(zip(self.input_names(), inputs, strict=True)))
        pairs = list(zip(inputs, (p.value.sequence for p in self.program.inputs), strict=True))
        length = max((x.shape[1] for x, is_sequence in pairs if is_sequence), default=1)
        carried = np.zeros((len(inputs[0]), state.shape[1]), np.float32)
        size, pieces = -(-length // 2), []
        for first in range(0, length, size):
            chunks = [x[:, first : first + size] if is_sequence else x for x, is_sequence in pairs]
            given = dict(zip(self.input_names(), chunks, strict=True))
            *outputs, carried = session.run(None, given | {"state": carried})
            pieces.append(outputs)
        return [
            np.concatenate(parts, 1) if port.value.sequence else parts[-1]
            for port, parts in zip(self.program.outputs, zip(*pieces, strict=True), strict=True)
        ]
