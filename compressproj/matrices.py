"""Several structured matrices in one flat `theta`, under keys such as "kernel/w"."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compressproj.parsing import as_structure
from compressproj.structures import Dense
from compressproj.structures.base import Due, Shape, Structure, Theta
from compressproj.values import one_of


class Matrix(NamedTuple):
    structure: Structure
    shape: Shape


def part(theta: Theta, name: str) -> dict[str, Any]:
    """The `theta` of the matrix `name`."""
    prefix = f"{name}/"
    return {k.removeprefix(prefix): v for k, v in theta.items() if k.startswith(prefix)}


def prefixed(name: str, theta: Theta) -> dict[str, Any]:
    """The inverse of `part`."""
    return {f"{name}/{key}": value for key, value in theta.items()}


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
