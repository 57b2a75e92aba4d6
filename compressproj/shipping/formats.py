"""What the export formats share: each is written in a scratch folder, and run there first."""

import abc
import contextlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, NoReturn

import keras
import tensorflow as tf

from compressproj.core.theta import Arrays
from compressproj.models import checking, comparing
from compressproj.models.checking import Answer
from compressproj.models.graph import Graph
from compressproj.models.nodes import LayerNode, Node
from compressproj.models.recording import Call
from compressproj.shipping.serving import Served, Signature
from compressproj.structures import Structure
from compressproj.structures.matrices import Held


class Format(abc.ABC):
    """One export of `graph`, through the function `served`. It must give the `answer`, if any."""

    NAME: ClassVar[str]
    QUANTIZES: ClassVar[bool] = False

    def __init__(self, graph: Graph, served: Served, answer: Answer | None) -> None:
        self.graph, self.served, self.answer = graph, served, answer

    @staticmethod
    @abc.abstractmethod
    def may_replace(path: Path) -> bool:
        """Whether `path` is free, or holds what may be an earlier export."""

    @staticmethod
    @abc.abstractmethod
    def stored(matrix: Held) -> tuple[Structure, Arrays]:
        """The form in which this format stores a frozen matrix best."""

    @abc.abstractmethod
    def write(self, path: Path, int8: bool) -> None:
        """Raises `ValueError`, and leaves `path` alone, unless the export gives the answer."""

    @staticmethod
    @abc.abstractmethod
    def signatures(folder: str) -> Sequence[Signature]:
        """The SavedModel in `folder` in this format, once for each interpreter that runs it."""

    @staticmethod
    def remedy(operation: keras.Operation) -> str:
        """What a user can do about an `operation` that this format cannot hold."""
        return "Replace that layer"

    @classmethod
    def refusal(cls, path: str, operation: keras.Operation, fault: str) -> ValueError:
        return ValueError(f"Cannot export {path} as {cls.NAME}: {fault}. {cls.remedy(operation)}.")

    def save(self, folder: str) -> None:
        """Writes the SavedModel from which the export is made."""
        try:
            self.served.save(folder, self.NAME)
        except (OSError, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:
            self.refuse(f"it cannot be traced ({checking.one_line(error)})")

    def fault(self, opened: Callable[[], Sequence[Signature]], allowed: float = 0) -> str | None:
        """What is wrong with the signatures that `opened` gives, beyond an `allowed` deviation."""
        if (answer := self.answer) is None:
            return None
        try:
            with checking.seeds_kept():
                results = [self.served.call(one, answer.inputs, answer.outputs) for one in opened()]
        except (ValueError, RuntimeError, LookupError, tf.errors.OpError) as error:
            return f"it does not run ({checking.one_line(error)})"
        for found in results:
            if comparing.deviation(found, answer.outputs) <= allowed:
                continue
            if (off := answer.deviation(found, masks=False)) is not None:
                return comparing.describe(off)
        return None

    def refuse(self, fault: str) -> NoReturn:
        """Exports each node alone, to name the first that fails."""
        model, examples = self.graph.model, self._examples()
        for node in self.graph.calls:
            if node.inputs and not self._exports_alone(node, examples.get(node)):
                raise self.refusal(node.path, node.operation, fault) from None
        raise self.refusal(model.name, model, fault) from None

    def _examples(self) -> dict[Node, Call]:
        """What each node is given and gives on the answer's batch, where that is known."""
        examples: dict[Node, Call] = {}
        if self.answer is None:
            return examples
        with contextlib.suppress(Exception), checking.without_effect(self.graph.model):
            for node, calls in self.graph.record(self.answer.inputs).items():
                same_calls = len(calls) == len(node.calls)  # A loop is traced only once.
                examples |= zip(node.calls, calls, strict=True) if same_calls else {node: calls[-1]}
        return examples

    def _exports_alone(self, node: Node, example: Call | None) -> bool:
        alone = Served(self.graph.model, node.run, [value.spec for value in node.inputs])
        try:
            with tempfile.TemporaryDirectory() as folder:
                alone.save(folder, self.NAME)
                opened = self.signatures(folder)
                if example is None:
                    return True
                results = [alone.call(one, example.tensors(), example.outputs) for one in opened]
        except Exception:
            return False
        layer = node.operation if isinstance(node, LayerNode) else self.graph.model
        tolerance = comparing.tolerance([layer])
        return all(comparing.deviation(found, example.outputs) <= tolerance for found in results)
