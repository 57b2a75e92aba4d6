"""The formats that are written from a program: the runtime's file, and ONNX."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import keras
import numpy as np
import tensorflow as tf

from compressproj.core import files, nests
from compressproj.core.nests import Nest
from compressproj.export.formats import Format, by_name, cannot_stream, first_stateful
from compressproj.export.lowering.rules import Lowering, input_tensor
from compressproj.layers import EmbeddingLayer
from compressproj.models import comparing, equivalence, isolation, signatures, tree
from compressproj.models.comparing import Comparison
from compressproj.models.graph import Graph
from compressproj.models.nodes import GraphTensor, Node
from compressproj.program.builder import Builder, Tensor, Unsupported
from compressproj.program.operations import Port, Program
from compressproj.program.simplification import simplified


class ProgramFormat(Format):
    """Lowers the model for sequences of any length, or if it cannot, for the length declared."""

    REMEDY = "Replace that layer, or use format='tflite' or 'saved_model'"
    FOLDS_TABLES: ClassVar[bool]  # Whether a small embedding absorbs the product after it.

    def __post_init__(self) -> None:
        signatures.accept_any_length(self.frozen)
        for specs in self._specs_of_any_length():
            with contextlib.suppress(ValueError):
                self._lower(specs)
                return
        self._lower(self.specs)

    @abc.abstractmethod
    def content(self, program: Program) -> bytes:
        """The file. `program` is `self.program`, or the same with other outputs."""

    @abc.abstractmethod
    def results(self, content: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """The file's outputs on whole sequences, or None if nothing here can run the file.

        Raises `ValueError` if the file refuses the inputs.
        """

    def input_names(self) -> list[str]:
        return list(by_name(self.graph.inputs, "input"))

    @contextlib.contextmanager
    def refusing_unsupported(self) -> Iterator[None]:
        """Turns an `Unsupported` from inside into the error that a user sees."""
        try:
            yield
        except Unsupported as fault:
            raise self.refusal(fault.path or self.frozen.name, fault.reason, fault.remedy) from None

    def write(self, path: Path) -> None:
        content = self.finished_content()
        with files.replacing(path) as draft:
            draft.write_bytes(content)

    def finished_content(self) -> bytes:
        """The file, once it has passed the check."""
        try:
            return self._checked_content()
        except ValueError:
            if self.graph.specs == self.specs or self.streaming or first_stateful(self.graph):
                raise
            self._lower(self.specs)  # It may be right at the declared length alone.
            return self._checked_content()

    def require_stream(self) -> None:
        if obstacle := self.program.first_obstacle():
            path, reason = obstacle
            raise cannot_stream(path, f"it {reason}")

    def _checked_content(self) -> bytes:
        """The file must run the longest batch that the model declares. It may refuse others."""
        content, answers = self.content(self.program), self.answers(self.graph.specs)
        batches = [[np.asarray(x) for x in keras.tree.flatten(each.inputs)] for each in answers]
        specs = keras.tree.flatten(self.specs)
        fitting = [x for x in batches if signatures.fit(x, specs)] or batches
        needed = max(fitting, key=lambda batch: sum(x[:1].size for x in batch), default=None)
        for answer, inputs in zip(answers, batches, strict=True):
            try:
                found = self.results(content, inputs)
            except ValueError as error:
                if inputs is not needed:
                    continue
                raise self.refusal(self.frozen.name, f"it does not run ({error})") from None
            if found is not None and (off := answer.deviation(found, masks=False)) is not None:
                node = comparing.first_difference(self._comparisons(answer, inputs))
                raise self.refusal(node.path if node else self.frozen.name, comparing.describe(off))
        return content

    def _specs_of_any_length(self) -> Iterator[Nest]:
        """The declared specs with the lengths of their sequences left free, where that is a change.

        First all are free, and then all but those of one step, such as a speaker's id. An input
        of two axes is a sequence if it holds ids or flags.
        """
        flat = keras.tree.flatten(self.specs)
        timed = [s.shape.rank > 2 or (s.shape.rank == 2 and not s.dtype.is_floating) for s in flat]
        if any(s.shape.rank == 2 and s.shape[1] and s.dtype.is_floating for s in flat):
            timed = [a or b for a, b in zip(timed, _hold_ids(self.traced(self.specs)), strict=True)]
        seen = [flat]
        for shortest in (1, 2):
            freed = [
                tf.TensorSpec([s.shape[0], None, *s.shape[2:]], s.dtype)
                if free and isinstance(s, tf.TensorSpec) and (s.shape[1] or 0) >= shortest
                else s
                for s, free in zip(flat, timed, strict=True)
            ]
            if freed not in seen:
                seen.append(freed)
                yield keras.tree.pack_sequence_as(self.specs, freed)

    def _lower(self, specs: Nest) -> None:
        self.graph, self._builder = self.traced(specs), Builder(self.max_steps)
        with self.refusing_unsupported():
            self._inputs = [input_tensor(self._builder, s) for s in keras.tree.flatten(specs)]
            self._lowering = Lowering(self.graph, self._inputs)
            if not all(isinstance(y, Tensor) for y in keras.tree.flatten(self._lowering.outputs)):
                raise Unsupported("one of its outputs does not come from its inputs")
        self.program = self._program(by_name(self.graph.outputs, "output"))

    def _program(self, outputs: dict[str, GraphTensor]) -> Program:
        declared = keras.tree.flatten(self.specs)
        given = zip(self.input_names(), declared, self._inputs, strict=True)
        made = [(name, v.spec, self._lowering.tensors(v)) for name, v in outputs.items()]
        program = Program(
            [_port(*each) for each in given],
            self._builder.operations,
            [_port(*each) for each in made],
        )
        return simplified(program, self.FOLDS_TABLES)

    def _comparisons(
        self, answer: equivalence.Answer, inputs: Sequence[np.ndarray]
    ) -> Iterator[Comparison[Node]]:
        """Exports the model again, with the outputs of one node after another as its own."""
        tolerance = comparing.tolerance(tree.layers(self.frozen))
        with isolation.isolated(self.frozen):
            recorded = self.graph.record(answer.inputs)
        for node in self.graph.nodes:
            values = nests.leaves(node.outputs, GraphTensor)
            if all(isinstance(y, Tensor) for y in self._lowering.tensors(values)):
                content = self.content(self._program(by_name(values, "output")))
                expected = recorded[node][-1].outputs
                yield Comparison(node, self.results(content, inputs), expected, tolerance)


def _port(name: str, spec: tf.TensorSpec, tensor: Tensor) -> Port:
    steps = (spec.shape[1] or 0) if tensor.timed else 0
    return Port(name, spec.dtype.name, steps, tensor.features, tensor.value)


def _hold_ids(graph: Graph) -> list[bool]:
    """For each input, whether an embedding reads it, perhaps through a cast."""
    ids: set[int] = set()
    for node in reversed(graph.nodes):
        outputs = nests.leaves(node.outputs, GraphTensor)
        is_table = isinstance(node.operation, EmbeddingLayer | keras.layers.Embedding)
        looks_up = is_table and not node.arguments[1].get("reverse")
        if looks_up or any(y.index in ids and not y.spec.dtype.is_floating for y in outputs):
            ids.update(value.index for value in node.inputs[:1])
    return [value.index in ids for value in keras.tree.flatten(graph.inputs)]
