"""Prune and regrow: some blocks move, and the sparsity stays."""

import abc
import dataclasses
import math
from typing import ClassVar

import tensorflow as tf

from compressproj.core.checks import fraction, whole_number
from compressproj.core.parsable import Parsable, fitted_default
from compressproj.core.theta import Number, Theta
from compressproj.pruning import masks
from compressproj.pruning.budgets import Member
from compressproj.pruning.grid import Grid
from compressproj.pruning.schedules import frequency_for

_SWAPS = 10  # by default; new blocks start at zero, and need steps to grow before the next swap


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Regrowth(Parsable, abc.ABC):
    """Every `frequency` steps before `end_step`, the blocks of lowest score give way to others.

    Their share falls from `fraction` to 0 along a cosine. New blocks start at zero.
    """

    NEEDS_GRADIENT: ClassVar[bool] = False
    MAY_RETURN_AT_ONCE: ClassVar[bool] = False  # whether a block just dropped is a candidate

    end_step: int
    frequency: int = fitted_default(formerly=100)
    fraction: float = 0.3

    def __post_init__(self) -> None:
        end_step = whole_number("end_step", self.end_step)
        frequency = self._or_default("frequency", frequency_for(end_step, _SWAPS))
        self._set(
            end_step=end_step,
            frequency=whole_number("frequency", frequency),
            fraction=fraction("fraction", self.fraction),
        )

    @abc.abstractmethod
    def promise(self, theta: Theta, grid: Grid, step: tf.Tensor) -> tf.Tensor:
        """One number a block: the candidates with the highest are grown."""

    def due(self, theta: Theta, step: Number) -> tf.Tensor:
        coming = (tf.cast(theta["regrown"], tf.int64) // self.frequency + 1) * self.frequency
        return (coming < self.end_step) & (tf.cast(step, tf.int64) >= coming)

    def moved(self, theta: Theta, member: Member, step: tf.Tensor) -> tf.Tensor:
        """The new flags."""
        grid, flags, kept = member.grid, member.flags(), masks.count(member.mask)
        angle = math.pi * tf.minimum(tf.cast(step, tf.float64) / self.end_step, 1)
        share = self.fraction / 2 * (1 + tf.cos(angle))
        count = tf.cast(share * tf.cast(kept, tf.float64), tf.int64)
        count = tf.minimum(count, tf.maximum(kept - member.protected, 0))
        if not self.MAY_RETURN_AT_ONCE:
            count = tf.minimum(count, grid.rows * grid.columns - kept)
        survivors = masks.keep_largest(member.scores(), kept - count, flags)
        candidates = ~survivors if self.MAY_RETURN_AT_ONCE else ~flags
        return survivors | masks.keep_largest(self.promise(theta, grid, step), count, candidates)


@dataclasses.dataclass(frozen=True, repr=False)
class RigL(Regrowth):
    """This method swaps the weakest blocks for those of largest gradient (Evci et al., 2020).

    Give it to `Pruned` as `regrow`. Each swap drops the blocks of lowest score, and grows as many
    where the last step's gradient is largest, so the sparsity stays the same. New blocks start at
    zero. The blocks just dropped compete too: one that is chosen again stays, with its weights.

    The gradient arrives through a Keras optimizer, which `cp.update` needs as `optimizer`.

    Args:
        end_step: The training step from which there are no more swaps.
        frequency: The number of steps between swaps. By default it is a tenth of `end_step`, but at
            least 1 and at most 100.
        fraction: The share of the kept blocks that a swap drops at first, in `[0, 1)`. At step t
            the share has fallen to `fraction · (1 + cos(π t / end_step)) / 2`.

    Raises:
        ValueError: If `end_step` or `frequency` is not a positive whole number, or `fraction` is
            out of its range.

    Examples:
        >>> cp.Pruned(0.9, block=(4, 16), regrow=cp.RigL(end_step=5000))
        Pruned(0.9, block=(4, 16), regrow=RigL(end_step=5000, frequency=100))
    """

    NEEDS_GRADIENT: ClassVar[bool] = True
    MAY_RETURN_AT_ONCE: ClassVar[bool] = True

    def promise(self, theta: Theta, grid: Grid, step: tf.Tensor) -> tf.Tensor:
        return grid.magnitudes(theta["gradient"])


@dataclasses.dataclass(frozen=True, repr=False)
class SET(Regrowth):
    """This method swaps the weakest blocks for random ones (Mocanu et al., 2018).

    Give it to `Pruned` as `regrow`. Each swap drops the blocks of lowest score, and grows as many
    of those that were absent, so the sparsity stays the same. New blocks start at zero, with new
    optimizer state, so `cp.update` needs its `optimizer` argument.

    Args:
        end_step: The training step from which there are no more swaps.
        frequency: The number of steps between swaps. By default it is a tenth of `end_step`, but at
            least 1 and at most 100.
        fraction: The share of the kept blocks that a swap drops at first, in `[0, 1)`. At step t
            the share has fallen to `fraction · (1 + cos(π t / end_step)) / 2`.

    Raises:
        ValueError: If `end_step` or `frequency` is not a positive whole number, or `fraction` is
            out of its range.

    Examples:
        >>> cp.Pruned(0.9, regrow=cp.SET(end_step=500, fraction=0.2))
        Pruned(0.9, regrow=SET(end_step=500, frequency=50, fraction=0.2))
    """

    def promise(self, theta: Theta, grid: Grid, step: tf.Tensor) -> tf.Tensor:
        own = tf.reduce_sum(tf.cast(theta["mask"], tf.int32) % 1021)  # No two layers share a seed.
        return tf.random.stateless_uniform([grid.rows, grid.columns], tf.stack([step, own]))
