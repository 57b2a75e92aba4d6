"""The formats that are written from a program: the runtime's file, and ONNX."""

import abc
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from compressproj.core import files, nests
from compressproj.core.nests import Nest
from compressproj.export.formats import (
    AS_SAVED_MODEL,
    Format,
    by_name,
    cannot_stream,
    first_stateful,
)
from compressproj.export.lowering.displaced import Displaced
from compressproj.export.lowering.rules import Lowering, input_tensor
from compressproj.layers import EmbeddingLayer
from compressproj.models import comparing, equivalence, isolation, signatures, tree
from compressproj.models.comparing import Comparison
from compressproj.models.graph import Graph
from compressproj.models.nodes import GraphTensor, Node
from compressproj.program import operations as op
from compressproj.program import padding
from compressproj.program.builder import Builder, Tensor, Unsupported
from compressproj.program.program import Port, Program
from compressproj.program.simplification import simplified

_MOST_STATE = 2**30  # floats for one sequence. The runtime takes 2**31, but pads its rings.
_MOST_CHECKED_STATE = 2**26  # The check makes no stream that holds more.


class ProgramFormat(Format):
    """Lowers the model for sequences of any length, or if it cannot, for the length declared."""

    REMEDY = f"Replace that layer, or {AS_SAVED_MODEL}"

    def __post_init__(self) -> None:
        signatures.accept_any_length(self.frozen)
        self._graphs: dict[str, Graph] = {}
        self._freed = list(self._specs_of_any_length())
        for specs in self._freed:
            with contextlib.suppress(ValueError):
                self._lower(specs)
                break
        else:
            self._lower_at_declared_length()
            return
        kinds = {type(each) for each in self.program.operations}
        if not kinds.isdisjoint([op.Flatten, op.Unflatten]) and not self._lower_as_stream():
            self._lower(specs)

    @abc.abstractmethod
    def content(self, program: Program) -> bytes:
        """The file. `program` is `self.program`, or the same with other outputs."""

    @abc.abstractmethod
    def results(self, content: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """The file's outputs on whole sequences, or None if nothing here can run the file.

        Raises `ValueError` if the file refuses the inputs.
        """

    def simplified(self, program: Program) -> Program:
        return simplified(program, fold_tables=False)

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
            if self.graph.specs == self.specs or first_stateful(self.graph):
                raise
            self._lower_at_declared_length()  # It may be right at that length alone.
            if self.streaming and self.program.first_obstacle():
                raise
            return self._checked_content()

    def require_stream(self) -> None:
        if not (obstacle := self.program.first_obstacle()):
            return
        path, reason = obstacle
        if self._shortened and not (self._shortened.reader or self._real):
            path, reason = self._shortened.program.first_obstacle() or obstacle
        attention = next((each for each in _attentions(self.program) if each.name == path), None)
        if attention and attention.after:
            raise cannot_stream(path, f"it {attention.obstacle}", "Make it causal")
        if attention and attention.obstacle:
            remedy = "Give max_steps, the most steps that a stream will run, or give it a window"
            raise cannot_stream(path, "it attends to all earlier steps", remedy)
        if attention and self._shortened and (reader := self._shortened.reader):
            cause = f"Keras gives a padded query the mean of all steps, and {reader} reads that"
            remedy = f"Set the padded steps to 0 before {reader}, or give the attention a dropout"
            raise cannot_stream(path, cause, remedy)
        raise cannot_stream(
            path, f"it {reason}", "Use causal convolutions and forward recurrent layers"
        )

    def _checked_content(self) -> bytes:
        """The file must run the longest batch that the model declares. It may refuse others."""
        self._require_room()
        content, answers = self.content(self.program), self.answers(self.graph.specs)
        batches = [[np.asarray(x) for x in keras.tree.flatten(each.inputs)] for each in answers]
        specs = keras.tree.flatten(self.specs)
        tried = content
        if self.streaming and _state_size(self.program) > _MOST_CHECKED_STATE:
            tried = self.content(dataclasses.replace(self.program))  # A copy runs whole.
        allowed = [batch for batch in batches if not self._exceeds_max_steps(batch)]
        fitting = [x for x in allowed if signatures.fit(x, specs)] or allowed
        needed = max(fitting, key=lambda batch: sum(x[:1].size for x in batch), default=None)
        for answer, inputs in zip(answers, batches, strict=True):
            try:
                found = self.results(tried, inputs)
            except ValueError as error:
                if inputs is not needed:
                    continue
                raise self.refusal(self.frozen.name, f"it does not run ({error})") from None
            if found is None:
                continue
            found = self._without_padded_steps(found, answer, inputs)
            if (off := answer.deviation(found, masks=False)) is not None:
                node = comparing.first_difference(self._comparisons(answer, inputs))
                raise self.refusal(node.path if node else self.frozen.name, comparing.describe(off))
        return content

    def _require_room(self) -> None:
        size, attentions = _state_size(self.program), _attentions(self.program)
        if size > _MOST_STATE and attentions:
            largest = max(attentions, key=lambda each: sum(each.state.values()))
            fault = f"a stream would hold {size:,} numbers, and {_MOST_STATE:,} is the most"
            remedy = "Lower max_steps" if largest.max_steps else "Give it a shorter window"
            raise self.refusal(largest.name, fault, remedy)

    def _length(self, inputs: Sequence[np.ndarray]) -> int:
        pairs = zip(inputs, self.program.inputs, strict=True)
        return max((x.shape[p.steps_axis] for x, p in pairs if p.value.sequence), default=1)

    def _exceeds_max_steps(self, inputs: Sequence[np.ndarray]) -> bool:
        return bool(self.max_steps and self._length(inputs) > self.max_steps)

    def _without_padded_steps(
        self, found: list[np.ndarray], answer: equivalence.Answer, inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """`found`, with the model's own numbers at the steps that `padding` lets differ."""
        if not (flags := list(dict.fromkeys(flag for each in self._real for flag in each))):
            return found
        ports = [Port(f"real_{i}", "float32", 0, (), flag) for i, flag in enumerate(flags)]
        program = Program(self.program.inputs, self.builder.operations, ports)
        results = self.results(self.content(simplified(program, False)), inputs) or []
        is_real, found = dict(zip(flags, results, strict=True)), list(found)
        for i, expected in enumerate(map(np.asarray, keras.tree.flatten(answer.outputs))):
            if self._real[i] and found[i].shape == expected.shape:
                real = np.all([is_real[flag] for flag in self._real[i]], 0)
                found[i] = np.where(real.T, found[i].T, expected.T).T
        return found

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

    def _lower_at_declared_length(self) -> None:
        if not self._lower_as_stream():
            self._lower(self.specs)

    def _lower_as_stream(self) -> bool:
        """Tries the declared length, with its axis as time. Says whether the result will do.

        A causal model may name its length in a reshape, a mask or a table of positions. Its first
        steps are still the same whatever follows, so it can stream.
        """
        lengths = _lengths(self.specs)
        pairs = (pair for s in self._freed for pair in zip(lengths, _lengths(s), strict=True))
        for steps in sorted({steps for steps, freed in pairs if steps and steps > 1 and not freed}):
            with contextlib.suppress(ValueError):
                self._lower(self.specs, [length == steps for length in lengths])
                program = self._shortened.program if self._shortened else self.program
                if _is_causal_with_positions(simplified(program, False)):
                    return True
        return False

    def _lower(self, specs: Nest, timed: Sequence[bool] = ()) -> None:
        """`timed` says for each input whether it is a sequence although its length is fixed."""
        if repr(specs) not in self._graphs:
            self._graphs[repr(specs)] = self.traced(specs)
        self.graph = self._graphs[repr(specs)]
        self.builder = Builder(self.max_steps, self.streaming or bool(self.max_steps))
        with self.refusing_unsupported():
            pairs = itertools.zip_longest(keras.tree.flatten(specs), timed, fillvalue=False)
            self._inputs = [input_tensor(self.builder, *pair) for pair in pairs]
            self._lowering = Lowering(self.graph, self._inputs)
            outputs = keras.tree.flatten(self._lowering.outputs)
            if not all(isinstance(y, Tensor | Displaced) for y in outputs):
                raise Unsupported("one of its outputs does not come from its inputs")
            whole = self._program(by_name(self.graph.outputs, "output"))
        shortcuts = self.builder.shortcuts
        self.program = self.simplified(whole)
        self._real: list[list[op.Value]] = []
        self._shortened = None
        if shortcuts and not any(each.after for each in _attentions(self.program)):
            short = padding.without_means(whole, shortcuts)
            self._shortened = short._replace(program=self.simplified(short.program))
            if not short.reader and not self._shortened.program.first_obstacle():
                self.program, self._real = self._shortened.program, short.real

    def _program(self, outputs: dict[str, GraphTensor]) -> Program:
        declared = keras.tree.flatten(self.specs)
        given = zip(self.input_names(), declared, self._inputs, strict=True)
        made = [
            (name, v.spec, self._lowering.tensors(v, displaced=True)) for name, v in outputs.items()
        ]
        inputs, results = ([_port(*each) for each in side] for side in (given, made))
        return Program(inputs, self.builder.operations, results)

    def _comparisons(
        self, answer: equivalence.Answer, inputs: Sequence[np.ndarray]
    ) -> Iterator[Comparison[Node]]:
        """Exports the model again, with the outputs of one node after another as its own."""
        tolerance = comparing.tolerance(tree.layers(self.frozen))
        with isolation.isolated(self.frozen):
            recorded = self.graph.record(answer.inputs)
        for node in self.graph.nodes:
            values = nests.leaves(node.outputs, GraphTensor)
            if all(isinstance(self._lowering.known[y.index], Tensor) for y in values):
                unmasked = [dataclasses.replace(y, mask=None) for y in values]
                program = self._program(by_name(unmasked, "output"))
                content = self.content(self.simplified(program))
                expected = recorded[node][-1].outputs
                yield Comparison(node, self.results(content, inputs), expected, tolerance)


def _port(name: str, spec: tf.TensorSpec, tensor: Tensor | Displaced) -> Port:
    if isinstance(tensor, Displaced):
        if isinstance(axis := tensor.order, int) and not tensor.plain.steps:
            return Port(name, spec.dtype.name, 0, tensor.plain.features, tensor.plain.value, axis)
        tensor = tensor.tensor()
    steps = (spec.shape[1] or 0) if tensor.timed else 0
    return Port(name, spec.dtype.name, steps, tensor.features, tensor.value)


def _lengths(specs: Nest) -> list[int | None]:
    return [s.shape[1] if s.shape.rank > 1 else None for s in keras.tree.flatten(specs)]


def _state_size(program: Program) -> int:
    return sum(size for each in program.operations for size in each.state.values())


def _attentions(program: Program) -> list[op.Attention]:
    return [each for each in program.operations if isinstance(each, op.Attention)]


def _is_causal_with_positions(program: Program) -> bool:
    """Whether the program has attention or positions, and streams once it is given `max_steps`."""
    bounded = [
        dataclasses.replace(each, max_steps=1) if isinstance(each, op.Attention) else each
        for each in program.operations
    ]
    has_positions = any(isinstance(each, op.Positions) for each in bounded)
    by_step = has_positions and all(port.value.sequence for port in program.outputs)
    streams = not dataclasses.replace(program, operations=bounded).first_obstacle()
    return streams and (by_step or bool(_attentions(program)))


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
