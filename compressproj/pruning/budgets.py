"""How much to remove where: one sparsity, shared out among several matrices."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from compressproj.core.checks import check_blocks
from compressproj.core.theta import Number
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid

BUDGETS = ("uniform", "global", "erdos_renyi")


class Member(NamedTuple):
    """One matrix. Its scores and flags are computed only when they are needed."""

    grid: Grid
    mask: tf.Tensor
    scores: Callable[[], tf.Tensor]
    protected: int = 0  # the number of its blocks that must stay; they have the highest scores

    def flags(self) -> tf.Tensor:
        return masks.unpack(self.mask, self.grid.columns)


def shrink(member: Member, kept: Number) -> tf.Tensor:
    """The mask with at most `kept` blocks.

    Counts decide, not steps, so an update that fell between two calls is made up for.
    """

    def prune() -> tf.Tensor:
        return masks.pack(masks.keep_largest(member.scores(), kept, member.flags()))

    return tf.cond(kept < masks.count(member.mask), prune, lambda: member.mask)


def by_gate(member: Member, sparsities: Sequence[Number]) -> tf.Tensor:
    grid = member.grid
    counts = [grid.gate.kept(s) for s in sparsities]

    def prune() -> tf.Tensor:
        gates = zip(
            *(tf.split(t, grid.groups, 1) for t in (member.scores(), member.flags())),
            counts,
            strict=True,
        )
        return masks.pack(tf.concat([masks.keep_largest(s, n, f) & f for s, f, n in gates], 1))

    present = tf.math.count_nonzero(
        tf.reshape(member.flags(), [grid.rows, grid.groups, -1]), [0, 2]
    )
    due = tf.reduce_any(tf.stack([tf.cast(n, tf.int64) for n in counts]) < present)
    return tf.cond(due, prune, lambda: member.mask)


def total_kept(grids: Sequence[Grid], sparsity: Number) -> Number:
    return Grid(sum(grid.rows * grid.columns for grid in grids), 1, 1, (1, 1)).kept(sparsity)


def globally(members: Sequence[Member], sparsity: Number) -> list[tf.Tensor]:
    """Ranks the blocks of all matrices together."""
    grids = [member.grid for member in members]
    check_blocks("that are ranked together", sum(grid.rows * grid.columns for grid in grids))
    kept = total_kept(grids, sparsity)

    def prune() -> list[tf.Tensor]:
        scores = tf.concat([tf.reshape(tf.cast(m.scores(), tf.float32), [-1]) for m in members], 0)
        flags = [member.flags() for member in members]
        chosen = masks.keep_largest(
            scores, kept, tf.concat([tf.reshape(f, [-1]) for f in flags], 0)
        )
        parts = tf.split(chosen, [f.shape.num_elements() for f in flags])
        return [masks.pack(tf.reshape(p, f.shape)) for p, f in zip(parts, flags, strict=True)]

    present = tf.add_n([masks.count(member.mask) for member in members])
    return tf.nest.flatten(tf.cond(kept < present, prune, lambda: [m.mask for m in members]))


def erdos_renyi(members: Sequence[Member], sparsity: Number) -> list[tf.Tensor]:
    """Densities in proportion to the sum of a weight's axes over their product, and at most 1.

    For a matrix that is (inputs + outputs) / (inputs · outputs). A convolution's kernel also has
    the axes of its patch (Evci et al., 2020).
    """
    grids = [member.grid for member in members]
    blocks = np.array([grid.rows * grid.columns for grid in grids], np.float64)
    shares = blocks * [sum(grid.axes) / math.prod(grid.axes) for grid in grids]
    least = np.array([member.protected for member in members], np.float64)
    # Each count is clip(ε · share, least, blocks), which is linear in ε between these bends.
    bends = np.unique([*(least / shares), *(blocks / shares)])
    table = np.clip(bends[:, None] * shares, least, blocks)
    rises, sums = np.diff(table, axis=0), table.sum(1)
    total = tf.cast(total_kept(grids, sparsity), tf.float64)
    passed = tf.clip_by_value(tf.math.divide_no_nan(total - sums[:-1], np.diff(sums)), 0, 1)
    exact = table[0] + tf.reduce_sum(passed[:, None] * rises, 0)
    ends = tf.cast(tf.floor(tf.cumsum(exact) + 0.5), tf.int64)  # Rounded so that they add up.
    counts = tf.unstack(ends - tf.pad(ends[:-1], [(1, 0)]))
    return [shrink(member, kept) for member, kept in zip(members, counts, strict=True)]
