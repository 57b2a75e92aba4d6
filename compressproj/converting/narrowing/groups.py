"""The records of narrowing: which units must be removed together, and what reads them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras.layers import Layer


@dataclasses.dataclass(eq=False)
class Group:
    """The units of a layer. A sum or a passed state joins two groups, whose units then pair up.

    Joined groups form a union-find tree, and only the fields of its `root` count. Several of a
    group's units may go with one of the root's, as those of a head or of a gated unit do.
    """

    width: int
    owners: list[str] = dataclasses.field(default_factory=list)  # the paths of the units' layers
    obstacle: str | None = None  # why no unit can be removed
    is_heads: bool = False
    _joined: "tuple[Group, np.ndarray] | None" = None  # with the unit there of each unit here

    @property
    def root(self) -> "Group":
        group = self
        while group._joined:
            group = group._joined[0]
        return group

    @property
    def in_root(self) -> np.ndarray:
        """For each unit, the root's unit that it goes with."""
        group, units = self, np.arange(self.width)
        while group._joined:
            group, table = group._joined
            units = table[units]
        return units

    @property
    def members(self) -> np.ndarray:
        """`[the root's units, this group's units that go with each]`"""
        return np.argsort(self.in_root, kind="stable").reshape(self.root.width, -1)

    def join(self, other: "Group", where: str, places: np.ndarray | slice = slice(None)) -> None:
        """Makes unit i of `other` go with this group's unit `places[i]`, in the node `where`."""
        sides = (self.root, self.in_root[places]), (other.root, other.in_root)
        if self.root is other.root and np.array_equal(sides[0][1], sides[1][1]):
            return
        for (coarse, coarse_units), (fine, fine_units) in sides, sides[::-1]:
            table = np.zeros(fine.width, int)
            table[fine_units] = coarse_units
            if coarse is not fine and np.array_equal(table[fine_units], coarse_units):
                coarse.owners = self.root.owners + other.root.owners
                coarse.obstacle = self.root.obstacle or other.root.obstacle
                coarse.is_heads |= fine.is_heads
                fine._joined = coarse, table
                return
        keep_whole((self, other), f"{where} groups its units in another way than other layers do")

    def coarser(self, width: int, span: int, where: str) -> "Group":
        """A group of `width` units, which take turns to have `span` neighbouring units of this."""
        new = Group(width, is_heads=span > 1)
        new.join(self, where, np.arange(self.width) // span % width)
        return new

    def finer(self, span: int, where: str) -> "Group":
        """A group with `span` neighbouring units for each of these."""
        new = Group(self.width * span)
        self.join(new, where, np.arange(new.width) // span)
        return new


class Heads(NamedTuple):
    """The units of a tensor that has them on another `axis` than the last, counted from the end."""

    group: Group
    axis: int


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
            for own, theirs in zip(first, other, strict=True):
                own.join(theirs, where)
        else:
            keep_whole(first + other, f"{where} pairs its units with those of several layers")
    return first


def kept_indices(features: Features, kept: Kept) -> np.ndarray:
    """The indices on a tensor's last axis that stay."""
    stays = [np.isin(group.in_root, kept.get(group.root, group.in_root)) for group in features]
    return np.flatnonzero(np.concatenate(stays))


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
        own = [at + g.members for at, g in zip(starts, self.reads, strict=False) if g.root is root]
        first = np.hstack([np.zeros((root.width, 0), int), *own]) * self.taps
        return (first[:, :, None] + np.arange(self.taps)).reshape(root.width, -1)

    def rows_kept(self, kept: Kept) -> np.ndarray:
        return (kept_indices(self.reads, kept)[:, None] * self.taps + np.arange(self.taps)).ravel()
