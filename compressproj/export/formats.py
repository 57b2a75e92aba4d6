"""What an export format is given, what it must do, and what all formats share."""

import abc
import dataclasses
from pathlib import Path
from typing import ClassVar

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing
from compressproj.core.nests import Nest
from compressproj.core.theta import Arrays
from compressproj.models import equivalence, isolation, recording, tree
from compressproj.models.batches import Batches
from compressproj.models.graph import Graph
from compressproj.models.recording import CallError
from compressproj.structures import Structure
from compressproj.structures.matrices import Held

# Other packages add here the names of their modules with rules for `lowering`, which imports them.
RULE_MODULES: list[str] = []
# The one other format that an error may offer, since it holds whatever TensorFlow can trace. The
# call is spelled out, because a SavedModel refuses some options that the failed call may have had.
AS_SAVED_MODEL = "write a SavedModel with cp.export(model, 'folder')"


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Format(abc.ABC):
    """One call of `export`. Each format is a subclass."""

    REMEDY: ClassVar[str] = "Replace that layer"  # It ends the error for a layer that is refused.

    name: str  # The format's, as a user gives it.
    model: Layer
    frozen: Layer  # A private copy of `model`, which the format may change.
    specs: Nest  # Those that the model declares, or else those of the `sample`.
    sample: Batches | None
    streaming: bool
    steps: int | None
    max_steps: int | None
    int8: bool
    tolerance: float
    rounded: dict[str, bool]  # For each layer that rounds its weights: are its inputs rounded?
    check: bool

    @abc.abstractmethod
    def __post_init__(self) -> None:
        """Traces the model, and refuses one that the format cannot hold."""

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

    def answers(self, specs: Nest) -> list[equivalence.Answer]:
        """What the export must give for inputs of `specs` at some lengths, unless the check is off.

        An export begins from zeros, whatever a stateful layer is carrying.
        """
        if not self.check:
            return []
        zeros = [(v, tf.zeros(v.shape, v.dtype)) for v in isolation.carried(self.model)]
        return equivalence.Answer.at_several_lengths(
            self.model, self.sample, specs, zeros, self.specs
        )

    def refusal(self, path: str, fault: str, remedy: str | None = None) -> ValueError:
        return ValueError(f"Cannot export {path} as {self.name}: {fault}. {remedy or self.REMEDY}.")

    def traced(self, specs: Nest, in_chunks: bool = False) -> Graph:
        """The frozen model's graph for inputs of `specs`, which may be chunks of a sequence."""
        try:
            with tracing.exporting_to(self.name):  # A user's tf.function keeps its first trace.
                return Graph.of(self.frozen, specs, self.sample, streaming=in_chunks)
        except CallError as error:
            path = tree.paths(self.frozen)[id(error.layer)]
            if in_chunks:
                raise cannot_stream(path, error.cause) from None
            fault = f"it cannot be traced ({recording.one_line(error.cause)})"
            raise self.refusal(path, fault, Format.REMEDY) from None  # No other format would do.


def first_stateful(graph: Graph) -> str | None:
    """The path of the first layer that carries its state from call to call."""
    return next((path for path, layer in graph.layers if tree.is_stateful(layer)), None)


def require_stateless(graph: Graph) -> None:
    if path := first_stateful(graph):
        raise ValueError(f"{path} is stateful; export it with streaming=True.")


def chunk_specs(specs: Nest, steps: int | None = None) -> Nest:
    """The specs of a model's inputs, with that number of steps, or with any."""
    if any(spec.shape.rank < 2 for spec in keras.tree.flatten(specs)):
        raise ValueError(f"Streaming needs inputs of [batch, time, ...], got {specs}.")
    return keras.tree.map_structure(
        lambda s: tf.TensorSpec([s.shape[0], steps, *s.shape[2:]], s.dtype), specs
    )


def cannot_stream(path: str, cause: Exception | str, remedy: str | None = None) -> ValueError:
    remedy = remedy or "Use causal convolutions of stride 1 and forward recurrent layers"
    return ValueError(
        f"{path} cannot stream: {' '.join(str(cause).split())[:200]}. {remedy}, or export without "
        "streaming."
    )


def by_name(nest: Nest, name: str) -> dict[str, Nest]:
    """Each leaf under `name`, with its key or position added if it is not the only one."""
    leaves = keras.tree.flatten_with_path(nest)
    return {"_".join([name, *map(str, path if len(leaves) > 1 else ())]): x for path, x in leaves}
