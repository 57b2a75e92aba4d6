"""What an export format is given, and what it must do."""

import abc
import dataclasses
from pathlib import Path
from typing import ClassVar

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.core.theta import Arrays
from compressproj.export import streaming
from compressproj.models import checking, tree
from compressproj.models.batches import Batches
from compressproj.models.graph import Graph
from compressproj.models.recording import CallError
from compressproj.structures import Structure
from compressproj.structures.matrices import Held


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """One call of `export`. `frozen` is a private copy of `model`, which the format may change.

    `specs` are those that the model declares, or else those of the `sample`.
    """

    model: Layer
    frozen: Layer
    specs: Nest
    sample: Batches | None
    streaming: bool
    steps: int | None
    int8: bool
    tolerance: float
    rounded: dict[str, bool]  # For each layer that rounds its weights: are its inputs rounded?
    check: bool

    def answers(self, specs: Nest) -> list[checking.Answer]:
        """What the export must give for inputs of `specs` at some lengths, unless the check is off.

        An export begins from zeros, whatever a stateful layer is carrying.
        """
        if not self.check:
            return []
        carried = [getattr(layer, "states", None) for _, layer in tree.walk(self.model)]
        zeros = [(v, tf.zeros(v.shape, v.dtype)) for v in nests.leaves(carried, keras.Variable)]
        return checking.Answer.at_several_lengths(self.model, self.sample, specs, zeros, self.specs)


class Format(abc.ABC):
    """One export. The constructor refuses a model that the format cannot hold."""

    NAME: ClassVar[str]
    SUFFIX: ClassVar[str | None] = None
    QUANTIZES: ClassVar[bool] = False

    def __init__(self, request: Request) -> None:
        self.request = request

    @staticmethod
    def may_replace(path: Path) -> bool:
        """Whether `path` is free, or holds what may be an earlier export."""
        return not path.is_dir()

    @staticmethod
    def stored(matrix: Held) -> tuple[Structure, Arrays]:
        """The form in which this format stores a frozen matrix best."""
        return matrix.structure, tracing.arrays(matrix.theta)

    @abc.abstractmethod
    def write(self, path: Path) -> None:
        """Raises `ValueError`, and leaves `path` alone, unless the export gives the answer."""

    @staticmethod
    def remedy(operation: keras.Operation) -> str:
        """What a user can do about an `operation` that this format cannot hold."""
        return "Replace that layer"

    @classmethod
    def refusal(cls, path: str, operation: keras.Operation, fault: str) -> ValueError:
        return ValueError(f"Cannot export {path} as {cls.NAME}: {fault}. {cls.remedy(operation)}.")

    def traced(self, specs: Nest, in_chunks: bool = False) -> Graph:
        """The frozen model's graph."""
        model = self.request.frozen
        try:
            with tracing.exporting_to(self.NAME):  # A user's tf.function keeps its first trace.
                return Graph.of(model, specs, self.request.sample, streaming=in_chunks)
        except CallError as error:
            path = next(path for path, layer in tree.walk(model) if layer is error.layer)
            if in_chunks:
                raise streaming.refusal(path, error.cause) from None
            fault = f"it cannot be traced ({checking.one_line(error.cause)})"
            raise self.refusal(path, error.layer, fault) from None


def first_stateful(graph: Graph) -> str | None:
    """The path of the first layer that carries its state from call to call."""
    return next((path for path, layer in graph.layers if getattr(layer, "stateful", False)), None)


def require_stateless(graph: Graph) -> None:
    if path := first_stateful(graph):
        raise ValueError(f"{path} is stateful; export it with streaming=True.")
