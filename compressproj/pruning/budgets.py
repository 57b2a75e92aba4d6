"""How much to remove where: one sparsity, shared out among several matrices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from compressproj.pruning import masks
from compressproj.pruning.grid import Grid

BUDGETS = ("uniform", "global", "erdos_renyi")


class Member(NamedTuple):
    """One matrix. Its scores and flags are computed only when they are needed."""

    grid: Grid
    mask: tf.Tensor
    scores: Callable[[], tf.Tensor]

    def flags(self) -> tf.Tensor:
        return masks.unpack(self.mask, self.grid.columns)


def shrink(member: Member, kept: Any) -> tf.Tensor:
    """The mask with at most `kept` blocks.

    Counts decide, not steps, so an update that fell between two calls is made up for.
    """

    def prune() -> tf.Tensor:
        return masks.pack(masks.keep_largest(member.scores(), kept, member.flags()))

    return tf.cond(kept < masks.count(member.mask), prune, lambda: member.mask)


def by_gate(member: Member, sparsities: Sequence[Any]) -> tf.Tensor:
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


def total_kept(grids: Sequence[Grid], sparsity: Any) -> Any:
    return Grid(sum(grid.rows * grid.columns for grid in grids), 1, 1, (1, 1)).kept(sparsity)


def globally(members: Sequence[Member], sparsity: Any) -> list[tf.Tensor]:
    """Ranks the blocks of all matrices together."""
    kept = total_kept([member.grid for member in members], sparsity)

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


def erdos_renyi(members: Sequence[Member], sparsity: Any) -> list[tf.Tensor]:
    """Densities in proportion to (inputs + outputs) / (inputs · outputs), and at most 1."""
    grids = [member.grid for member in members]
    blocks = np.array([grid.rows * grid.columns for grid in grids], np.float64)
    shares = blocks * [1 / grid.inputs + 1 / (grid.groups * grid.units) for grid in grids]
    total = tf.cast(total_kept(grids, sparsity), tf.float64)
    # Σ min(blocks, ε · shares) is concave in ε, so ε is the largest of its pieces' solutions.
    order = np.argsort(blocks / shares)
    full, others = np.cumsum(blocks[order]) - blocks[order], np.cumsum(shares[order][::-1])[::-1]
    exact = tf.minimum(blocks, tf.reduce_max((total - full) / others) * shares)
    ends = tf.cast(tf.floor(tf.cumsum(exact) + 0.5), tf.int64)  # Rounded so that they add up.
    counts = tf.unstack(ends - tf.pad(ends[:-1], [(1, 0)]))
    return [shrink(member, kept) for member, kept in zip(members, counts, strict=True)]
