"""Says which schedules have not finished, and why."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import keras

from compressproj.layers import StructuredLayer
from compressproj.models import tree
from compressproj.structures.matrices import Held
from compressproj.structures.scheduled import Scheduled

NOT_FAR_ENOUGH = (
    "Train for longer or lower end_step, and check that fit has a cp.PruningCallback(), or that "
    "your loop calls cp.update."
)
FROZEN = (
    "A layer with trainable=False keeps its mask: make it trainable, or prune it at once with a "
    "number for its sparsity."
)


class Shortfall(NamedTuple):
    layer: StructuredLayer
    sentence: str
    frozen: bool


def shortfalls(model: keras.layers.Layer) -> list[str]:
    """One sentence for each matrix whose schedule has not finished."""
    return [shortfall.sentence for shortfall in _find(model)]


def warn_if_unfinished(
    model: keras.layers.Layer, situation: str, causes: Mapping[int, str] | None = None
) -> None:
    """Warns of unfinished schedules. `causes` says why, by a layer's `id`, if the caller knows."""
    by_cause: dict[str, list[str]] = {}
    for layer, sentence, frozen in _find(model):
        cause = FROZEN if frozen else (causes or {}).get(id(layer), NOT_FAR_ENOUGH)
        by_cause.setdefault(cause, []).append(sentence)
    if by_cause:
        parts = [f"{' '.join(_few(sentences))} {cause}" for cause, sentences in by_cause.items()]
        warnings.warn(" ".join([situation, *parts]), stacklevel=3)


def scheduled(model: keras.layers.Layer) -> dict[Scheduled, list[tuple[str, Held]]]:
    """The matrices that may follow a schedule, with their paths, by structure."""
    groups: dict[Scheduled, list[tuple[str, Held]]] = {}
    seen = set()
    for path, layer in tree.walk(model):
        for name, held in tree.structured_matrices(layer).items():
            if isinstance(held.structure, Scheduled) and (id(held.source), name) not in seen:
                seen.add((id(held.source), name))
                groups.setdefault(held.structure, []).append((f"{path}/{name}", held))
    return groups


def is_frozen(held: Held) -> bool:
    """Whether updates pass the matrix by, because it is not trained."""
    trained = any(variable.trainable for variable in held.theta.values())
    return not held.source.trainable or (held.structure.restarts_weights and not trained)


def _find(model: keras.layers.Layer) -> list[Shortfall]:
    found = []
    for structure, members in scheduled(model).items():
        said = structure.shortfalls([held for _, held in members])
        for (name, held), words in zip(members, said, strict=True):
            if words:
                found.append(Shortfall(held.source, f"{name} is {words}.", is_frozen(held)))
    return found


def _few(sentences: list[str], most: int = 6) -> list[str]:
    if len(sentences) <= most:
        return sentences
    return [*sentences[: most - 1], f"So it is with {len(sentences) - most + 1} more matrices."]
