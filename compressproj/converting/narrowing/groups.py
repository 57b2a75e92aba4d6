"""The records of narrowing: which units must be removed together, and what reads them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras.layers import Layer


@dataclasses.dataclass(eq=False)
class Group:
    """The units of a layer. A sum or a passed state joins two groups, whose units then pair up.

    Joined groups form a union-find tree, and only the fields of its `root` count.
    """

    width: int
    owners: list[str] = dataclasses.field(default_factory=list)  # the paths of the units' layers
    obstacle: str | None = None  # why no unit can be removed
    _joined: "Group | None" = None

    @property
    def root(self) -> "Group":
        group = self
        while group._joined:
            group = group._joined
        return group

    def join(self, other: "Group") -> None:
        own, other = self.root, other.root
        if own is not other:
            own.owners, own.obstacle = own.owners + other.owners, own.obstacle or other.obstacle
            other._joined = own


Features = tuple[Group, ...]  # the last axis of a tensor, as groups side by side
Kept = dict[Group, np.ndarray]  # for each root that is narrowed, the indices of its kept units


def keep_whole(features: Features, obstacle: str) -> None:
    for group in features:
        group.root.obstacle = group.root.obstacle or obstacle


def pair_up(tensors: Sequence[Features], where: str) -> Features:
    """Joins the groups of tensors whose units meet one by one, as in a sum."""
    first, *others = tensors
    for other in others:
        if [group.width for group in first] == [group.width for group in other]:
            for pair in zip(first, other, strict=True):
                Group.join(*pair)
        else:
            keep_whole(first + other, f"{where} pairs its units with those of several layers")
    return first


def kept_indices(features: Features, kept: Kept) -> np.ndarray:
    """The indices on a tensor's last axis that stay."""
    starts = np.cumsum([0, *(group.width for group in features)])
    own = [kept.get(group.root, np.arange(group.width)) for group in features]
    return np.concatenate([start + units for start, units in zip(starts, own, strict=False)])


class Dependent(NamedTuple):
    """A layer whose weights depend on the units that it `reads`, and on any that it `makes`."""

    path: str
    layer: Layer
    input_shape: tuple[int | None, ...]
    reads: Features
    makes: Group | None  # None for a layer that keeps its input's units, such as a normalisation

    @property
    def groups(self) -> Features:
        return (*self.reads, self.makes) if self.makes else self.reads


class Reader(NamedTuple):
    """A matrix that multiplies some units. It has `taps` neighbouring rows for each of them."""

    name: str  # "layer/matrix"
    reads: Features
    taps: int

    def rows_of(self, root: Group) -> np.ndarray:
        """`[units, rows of each]`, with no rows if the matrix does not read that group."""
        starts = np.cumsum([0, *(group.width for group in self.reads)])
        own = [start for start, g in zip(starts, self.reads, strict=False) if g.root is root]
        first = (np.arange(root.width)[:, None] + np.array(own, int)) * self.taps
        return (first[:, :, None] + np.arange(self.taps)).reshape(root.width, -1)

    def rows_kept(self, kept: Kept) -> np.ndarray:
        return (kept_indices(self.reads, kept)[:, None] * self.taps + np.arange(self.taps)).ravel()
