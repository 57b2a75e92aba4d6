"""The formats that are made from a SavedModel. Each is run in a scratch folder first."""

import abc
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import keras
import tensorflow as tf

from compressproj.core.nests import Nest
from compressproj.export.formats import Format, Request, chunk_specs, require_stateless
from compressproj.export.traced.serving import Served, ServedStream, Signature
from compressproj.models import comparing, equivalence, isolation, recording
from compressproj.models.comparing import Comparison
from compressproj.models.nodes import LayerNode, Node
from compressproj.models.recording import Call


class ServedFormat(Format):
    """An export of `graph`, through the function `served`. It must give the `answers`."""

    UNROLLS = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        specs = chunk_specs(request.specs) if request.streaming else request.specs
        self.graph = self.traced(specs, request.streaming)
        self.served: Served
        if request.streaming:
            self.served = ServedStream(self.graph, request.steps)
        else:
            require_stateless(self.graph)
            self.served = Served(request.frozen, self.graph.run, specs)
        self.answers = self._answers_in_whole_chunks() if request.steps else request.answers(specs)
        self._tried = next(iter(self.answers), None)  # After a fault, this is the one that failed.
        for node in self.graph.calls if request.steps else ():
            if isinstance(node, LayerNode):
                node.unroll()  # From here on, only chunks of that length are traced.

    @staticmethod
    @abc.abstractmethod
    def signatures(folder: str) -> Sequence[Signature]:
        """The SavedModel in `folder` in this format, once for each interpreter that runs it."""

    def save(self, folder: str) -> None:
        """Writes the SavedModel from which the export is made."""
        try:
            self.served.save(folder, self.NAME)
        except (OSError, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:
            self.refuse(f"it cannot be traced ({recording.one_line(error)})")

    def fault(self, opened: Callable[[], Sequence[Signature]], allowed: float = 0) -> str | None:
        """What is wrong with the signatures that `opened` gives, beyond an `allowed` deviation."""
        opened = functools.cache(opened)
        for answer in self.answers:
            self._tried = answer
            try:
                with isolation.preserved():
                    results = [self.served.call(s, answer.inputs, answer.outputs) for s in opened()]
            except (ValueError, RuntimeError, LookupError, tf.errors.OpError) as error:
                return f"it does not run ({recording.one_line(error)})"
            for found in results:
                if comparing.deviation(found, answer.outputs) <= allowed:
                    continue
                if (off := answer.deviation(found, masks=False)) is not None:
                    return comparing.describe(off)
        return None

    def refuse(self, fault: str) -> NoReturn:
        """Raises the error for a `fault` of the export, and names the first node that has one."""
        model = self.graph.model
        node = comparing.first_difference(self._comparisons())
        path, operation = (node.path, node.operation) if node else (model.name, model)
        raise self.refusal(path, fault, self.remedy(operation)) from None

    def _answers_in_whole_chunks(self) -> list[equivalence.Answer]:
        """On three chunks, and on the length that the model declares if chunks can fill that."""
        request, steps = self.request, self.request.steps or 1
        declared = keras.tree.flatten(request.specs)[0].shape[1] or 0
        lengths = [3 * steps, declared] if declared and declared % steps == 0 else [3 * steps]
        shapes = [chunk_specs(request.specs, length) for length in dict.fromkeys(lengths)]
        return [answer for specs in shapes for answer in request.answers(specs)]

    def _examples(self) -> dict[Node, Call]:
        """What each node is given and gives on the answer's batch, where that is known."""
        examples: dict[Node, Call] = {}
        if self._tried is None:
            return examples
        with contextlib.suppress(Exception), isolation.isolated(self.graph.model):
            for node, calls in self.graph.record(self._tried.inputs).items():
                same_calls = len(calls) == len(node.calls)  # A loop is traced only once.
                examples |= zip(node.calls, calls, strict=True) if same_calls else {node: calls[-1]}
        return examples

    def _comparisons(self) -> Iterator[Comparison[Node]]:
        """Exports one node after another alone, and runs it in each interpreter."""
        examples = self._examples()
        for node in (node for node in self.graph.calls if node.inputs):
            example = examples.get(node)
            layer = node.operation if isinstance(node, LayerNode) else self.graph.model
            expected, tolerance = example and example.outputs, comparing.tolerance([layer])
            try:
                results = self._results_alone(node, example)
            except Exception as error:
                results = [error]
            yield from (Comparison(node, found, expected, tolerance) for found in results)

    def _results_alone(self, node: Node, example: Call | None) -> list[Nest]:
        """Without an `example` there are none, and the export only has to open."""
        alone = Served(self.graph.model, node.run, [value.spec for value in node.inputs])
        with tempfile.TemporaryDirectory() as folder:
            alone.save(folder, self.NAME)
            opened = self.signatures(folder)
            if example is None:
                return []
            return [alone.call(one, example.tensors(), example.outputs) for one in opened]
