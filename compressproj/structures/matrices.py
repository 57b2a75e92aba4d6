"""Several structured matrices in one flat `theta`, under keys such as "kernel/w"."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compressproj.core.shapes import Patch, Shape
from compressproj.core.theta import Theta, cast, part, prefixed
from compressproj.core.values import one_of
from compressproj.structures import Dense
from compressproj.structures.base import Due, Structure
from compressproj.structures.parsing import as_structure


class Matrix(NamedTuple):
    structure: Structure
    shape: Shape


class Held(NamedTuple):
    """A matrix with its values."""

    structure: Structure
    shape: Shape
    theta: Theta
    source: Any = None  # the StructuredLayer or the plain variable that holds them

    @classmethod
    def plain(cls, weight: Any, groups: int = 1, patch: Patch | None = None) -> "Held":
        """A tensor of rank 2 or more, whose last axis is the outputs."""
        shape = Shape(math.prod(weight.shape[:-1]), weight.shape[-1], groups, patch=patch)
        return cls(Dense(), shape, {"w": np.asarray(weight).reshape(-1, shape.outputs)}, weight)

    def dense(self) -> np.ndarray:
        values = {key: np.asarray(value) for key, value in self.theta.items()}
        wide = any(value.dtype == np.float64 for value in values.values())
        theta = cast(values, "float64" if wide else "float32")
        return np.asarray(self.structure.to_dense(theta, self.shape))


def arrange(structure: Any, shapes: Mapping[str, Shape]) -> dict[str, Matrix]:
    """Gives all matrices one structure, or each its own from a dict; the others are dense."""
    given = structure if isinstance(structure, Mapping) else dict.fromkeys(shapes, structure)
    for name in given:
        one_of("matrix", name, shapes)
    return {n: Matrix(as_structure(given.get(n, Dense())), shape) for n, shape in shapes.items()}


def updates(owners: Sequence[tuple[Mapping[str, Matrix], Theta, Any]]) -> list[dict[str, Any]]:
    """For each owner's `(matrices, theta, step)`, the entries that may change, with new values.

    Matrices of equal structure are updated together, so that they can share a budget.
    """
    groups: dict[Structure, list[tuple[int, str, Due]]] = {}
    for index, (matrices, theta, step) in enumerate(owners):
        for name, (structure, shape) in matrices.items():
            groups.setdefault(structure, []).append((index, name, (part(theta, name), step, shape)))
    changes: list[dict[str, Any]] = [{} for _ in owners]
    for structure, members in groups.items():
        results = structure.update_together([due for _, _, due in members])
        for (index, name, _), result in zip(members, results, strict=True):
            changes[index] |= prefixed(name, result)
    return changes
