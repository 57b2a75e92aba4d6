"""Structures that change while a model trains, and the step that changes many matrices at once."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from compressproj.core.theta import Tensors, Theta, part, prefixed
from compressproj.pruning.misses import Miss
from compressproj.structures.base import Structure
from compressproj.structures.matrices import Held, Matrix


class Restart(NamedTuple):
    """Says that some weights begin anew, so that an optimizer must forget what it knows of them."""

    weight: str  # the entry of `theta`
    due: tf.Tensor  # whether it happens in this update
    flags: Callable[[], tf.Tensor]  # one a weight, or one for all; computed only when it is due


class Update(NamedTuple):
    values: Tensors  # the entries of `theta` that may have changed
    restarts: tuple[Restart, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Scheduled(Structure):
    """A structure that may follow a schedule, whose place is a variable of the role "step"."""

    def update_together(self, matrices: Sequence[Held], steps: Sequence[tf.Tensor]) -> list[Update]:
        """`update` for all of a model's matrices that have this structure, each to its step."""
        return _each_alone(matrices, steps)

    @abc.abstractmethod
    def shortfalls(self, matrices: Sequence[Held]) -> list[str | None]:
        """For each of those matrices, how far its schedule has come; None if it has finished."""

    @abc.abstractmethod
    def misses(self, matrices: Sequence[Held]) -> list[Miss | None]:
        """For each of those matrices, how training missed what was meant; None if it did not."""

    def target(self, step: int) -> float | None:
        """The sparsity that the matrix should have at `step`, or None if it has no such target."""
        return None


def update_all(matrices: Sequence[Held], steps: Sequence[tf.Tensor]) -> list[Update]:
    """Matrices of equal structure are updated together, so that they can share a budget."""
    groups: dict[Structure, list[int]] = {}
    for index, matrix in enumerate(matrices):
        groups.setdefault(matrix.structure, []).append(index)
    found: dict[int, Update] = {}
    for structure, group in groups.items():
        own, own_steps = [matrices[i] for i in group], [steps[i] for i in group]
        update = structure.update_together if isinstance(structure, Scheduled) else _each_alone
        found.update(zip(group, update(own, own_steps), strict=True))
    return [found[index] for index in range(len(matrices))]


def update_theta(matrices: Mapping[str, Matrix], theta: Theta, step: tf.Tensor) -> Tensors:
    """The entries of one owner's flat `theta` that may change at `step`, with their new values."""
    held = [Held(*matrix, part(theta, name)) for name, matrix in matrices.items()]
    changes: Tensors = {}
    for name, update in zip(matrices, update_all(held, [step] * len(held)), strict=True):
        changes |= prefixed(name, update.values)
    return changes


def _each_alone(matrices: Sequence[Held], steps: Sequence[tf.Tensor]) -> list[Update]:
    pairs = zip(matrices, steps, strict=True)
    return [Update(held.structure.update(held.theta, step, held.shape)) for held, step in pairs]
