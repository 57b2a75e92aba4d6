"""Which units must be removed together, and which matrices read them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras.layers import Layer


@dataclasses.dataclass(eq=False)
class Group:
    """The units of a layer. A sum or a handed state joins two groups: their units then pair up.

    Only the fields of a `root` count. With an `obstacle`, no unit of the group can be removed.
    """

    width: int
    owners: list[str] = dataclasses.field(default_factory=list)  # the layers' paths
    obstacle: str | None = None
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


Layout = tuple[Group, ...]  # the last axis of a tensor, as groups side by side
Kept = dict[Group, np.ndarray]  # For a root, the rising numbers of the units that stay.


def hold(layout: Layout, obstacle: str) -> None:
    for group in layout:
        group.root.obstacle = group.root.obstacle or obstacle


def align(layouts: Sequence[Layout], where: str) -> Layout:
    """Joins the groups at the same place, in tensors whose units meet one by one."""
    first, *others = layouts
    for other in others:
        if [group.width for group in first] == [group.width for group in other]:
            for pair in zip(first, other, strict=True):
                Group.join(*pair)
        else:
            hold(first + other, f"{where} pairs its units with those of several layers")
    return first


def features(layout: Layout, kept: Kept) -> np.ndarray:
    """The places of the last axis that stay."""
    starts = np.cumsum([0, *(group.width for group in layout)])
    own = [kept.get(group.root, np.arange(group.width)) for group in layout]
    return np.concatenate([start + units for start, units in zip(starts, own, strict=False)])


class Use(NamedTuple):
    """A layer whose weights follow the units: those that it `reads`, and any that it `makes`."""

    path: str
    layer: Layer
    input_shape: tuple[int | None, ...]
    reads: Layout
    makes: Group | None


class Reader(NamedTuple):
    """A matrix with `taps` neighbouring rows for each feature of a layout."""

    name: str
    layout: Layout
    taps: int

    def rows_of(self, group: Group) -> np.ndarray:
        """`[units, rows of each]`, with no rows if the matrix does not read that root."""
        starts = np.cumsum([0, *(each.width for each in self.layout)])
        own = np.array(
            [s for s, g in zip(starts, self.layout, strict=False) if g.root is group], int
        )
        first = (np.arange(group.width)[:, None] + own) * self.taps
        return (first[:, :, None] + np.arange(self.taps)).reshape(group.width, -1)

    def rows_kept(self, kept: Kept) -> np.ndarray:
        return (features(self.layout, kept)[:, None] * self.taps + np.arange(self.taps)).ravel()
