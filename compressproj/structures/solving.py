"""Minimises an `Objective` under a constraint, such as a count of weights.

Both solvers work on the weights times `objective.scales`, where the error's Hessian has a diagonal
of ones.
"""

from collections.abc import Callable

import numpy as np

from compressproj.core import deadline
from compressproj.structures.objective import Objective

_FIRST_PULL, _LAST_PULL = 0.05, 3.0
_TINY = 1e-200


def alternating(objective: Objective, nearest: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A matrix of small error among those that `nearest` can give, by ADMM (Boyd et al., 2011).

    `nearest(matrix)` is the permitted matrix closest to it, when weighed by `objective.scales`.
    Each round solves for the best free matrix under a pull towards the last permitted one. The pull
    grows, so that the two meet.
    """
    scales, gram = objective.scales, objective.gram
    permitted = nearest(objective.target)
    if gram.correlation is None:
        return permitted
    target = objective.target * scales
    multiplier = np.zeros_like(target)
    for pull in np.geomspace(_FIRST_PULL, _LAST_PULL, objective.rounds, dtype=np.float32):
        deadline.check()
        anchor = permitted * scales - multiplier / pull
        free = target + gram.through(lambda v, pull=pull: pull / (v + pull), anchor - target)  # type: ignore[misc]
        permitted = nearest((free + multiplier / pull) / scales)
        multiplier += pull * (free - permitted * scales)
    return permitted


def on_mask(objective: Objective, kept: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
    """The matrix of least error that is zero outside `kept`.

    This is the optimal brain surgeon's correction (Hassibi and Stork, 1993) for all the removed
    weights at once. Each output has a linear system of its own, so conjugate gradients solve them
    side by side.
    """
    norms, gram = objective.gram.norms, objective.gram
    w = (objective.target if start is None else start) * norms * kept
    residual = gram.correlated(objective.target * norms - w) * kept
    direction, size = residual, np.sum(residual**2, 0)
    enough = 1e-20 * np.sum((objective.target * norms) ** 2, 0)
    for _ in range(2 * objective.rounds):
        if (size <= enough).all():
            break
        deadline.check()
        curved = gram.correlated(direction) * kept
        step = size / (np.sum(direction * curved, 0) + _TINY)
        w, residual = w + step * direction, residual - step * curved
        size, before = np.sum(residual**2, 0), size
        direction = residual + size / (before + _TINY) * direction
    return (w / norms).astype(objective.target.dtype)


def pruned(objective: Objective, choose: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Finds which weights to keep, and corrects those. The last answer of `choose` is the mask.

    `choose` is given a score for each weight, and flags those that its pattern would keep.
    """
    kept = np.zeros(0, bool)

    def nearest(matrix: np.ndarray) -> np.ndarray:
        nonlocal kept
        kept = choose(np.square(matrix * objective.scales))
        return matrix * kept

    start = alternating(objective, nearest)
    return on_mask(objective, kept, start)
