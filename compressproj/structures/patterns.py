"""The fixed patterns of `BlockSparse`."""

from typing import Any

import numpy as np

from compressproj.core.checks import one_of
from compressproj.pruning.grid import Grid

Pattern = str | tuple[str, ...]
_MOVED = 0.2  # the share of a band that a small world rewires (Watts and Strogatz, 1998)


def checked(pattern: Any) -> Pattern:
    if isinstance(pattern, str):
        return one_of("pattern", pattern, ("random", "banded", "small_world"))
    spelt = isinstance(pattern, tuple | list) and all(isinstance(row, str) for row in pattern)
    if not spelt or len(set(map(len, pattern))) != 1 or set("".join(pattern)) - {"0", "1"}:
        raise ValueError(
            "pattern must be a name, or equally long rows of digits such as ('110', '011'); "
            "for an array use BlockSparse.of(flags)."
        )
    return tuple(pattern)


def spell(flags: np.ndarray) -> Pattern:
    if flags.ndim != 2:
        raise ValueError(f"A pattern has two axes, got the shape {flags.shape}.")
    return tuple((row + ord("0")).tobytes().decode() for row in flags.astype(np.uint8))


def check_fits(pattern: Pattern, grid: Grid, kept: int) -> None:
    if isinstance(pattern, str):
        return
    given, expected = (len(pattern), len(pattern[0])), (grid.rows, grid.columns)
    if given != expected:
        raise ValueError(f"The matrix has {expected} blocks, but its pattern {given}.")
    ones = sum(row.count("1") for row in pattern)
    if ones != kept:
        raise ValueError(
            f"The pattern keeps {ones} blocks, but its sparsity {kept}; use BlockSparse.of(flags)."
        )


def places(pattern: Pattern, grid: Grid, kept: int, rng: Any) -> np.ndarray:
    """The rising numbers `column · grid.rows + row` of the blocks kept."""
    if not isinstance(pattern, str):
        digits = np.frombuffer("".join(pattern).encode(), np.uint8).reshape(len(pattern), -1)
        return np.flatnonzero(np.equal(digits.T, ord("1")))
    rng = rng if pattern == "random" else np.random.default_rng(0)  # The others never change.
    each, extra = divmod(kept, grid.columns)
    counts, within = each + (rng.permutation(grid.columns) < extra), grid.columns // grid.groups
    chosen = []
    for column, count in enumerate(counts):
        if pattern == "random":
            rows = rng.choice(grid.rows, count, replace=False)
        else:
            centre = (column % within + 0.5) * grid.rows / within
            rows = (np.floor(centre - count / 2 + 0.5).astype(int) + np.arange(count)) % grid.rows
        if pattern == "small_world":
            stay = rows[rng.random(count) >= _MOVED]
            free = np.setdiff1d(np.arange(grid.rows), stay)
            rows = np.concatenate([stay, rng.choice(free, count - len(stay), replace=False)])
        chosen.append(column * grid.rows + np.sort(rows))
    return np.concatenate(chosen)
