"""The export for compressproj's own runtime."""

import re
from collections.abc import Sequence

import keras
import numpy as np

from compressproj.core.nests import Nest
from compressproj.export.formats import first_stateful
from compressproj.export.program_format import ProgramFormat
from compressproj.export.runtime import int8_choice
from compressproj.models import signatures
from compressproj.program import file
from compressproj.program.operations import Multiply
from compressproj.program.program import Program
from compressproj.program.simplification import simplified
from compressproj.program.small_cells import joined_cells

_MADE_UP_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")


class Runtime(ProgramFormat):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.streaming or first_stateful(self.graph):
            self.require_stream()

    def simplified(self, program: Program) -> Program:
        """ONNX does without these changes, since its fused cells take their input kernels."""
        program = simplified(program, fold_tables=True)
        joined = program if self.rounded else joined_cells(program)
        return program if joined.operations == program.operations else simplified(joined, False)

    def input_names(self) -> list[str]:
        """The names that the user gave the model's inputs, if there are any."""
        declared = signatures.declared_inputs(self.model)
        is_sequential = isinstance(self.model, keras.Sequential)
        if declared is None or (is_sequential and _MADE_UP_NAME.fullmatch(declared.name)):
            return super().input_names()
        return [x.name for x in keras.tree.flatten(declared)]

    def content(self, program: Program) -> bytes:
        # The search for a wrong node gives the program other outputs, which form a plain list.
        has_own_outputs = program.outputs is self.program.outputs
        outputs = self.graph.outputs if has_own_outputs else [0] * len(program.outputs)
        return file.content(program, _numbered(self.graph.inputs), _numbered(outputs))

    def results(self, content: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        try:
            import compressproj_runtime
        except ImportError:  # It was installed without a compiler.
            return None
        model = compressproj_runtime.load(content)
        return keras.tree.flatten(model(keras.tree.pack_sequence_as(self.graph.inputs, inputs)))

    def finished_content(self) -> bytes:
        """Only a file that has passed the check in floats is quantized."""
        in_floats = super().finished_content()
        if not self.int8:
            return in_floats
        self.rounded = self.rounded | self._rounded_and_merged()
        return self.content(int8_choice.quantized(self.program, self))

    def _rounded_and_merged(self) -> dict[str, bool]:
        """`rounded` for the merged products, each of which has the path that its parts share."""
        lowered, left = (
            {each.name for each in operations if isinstance(each, Multiply)}
            for operations in (self.builder.operations, self.program.operations)
        )
        merged = {
            name: [self.rounded.get(part) for part in lowered - left if part.startswith(f"{name}/")]
            for name in left - lowered
        }
        return {name: all(parts) for name, parts in merged.items() if parts and None not in parts}


def _numbered(nest: Nest) -> Nest:
    return keras.tree.pack_sequence_as(nest, list(range(len(keras.tree.flatten(nest)))))
