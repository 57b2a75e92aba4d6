"""The order in which to remove a group's units, and what each removal costs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compressproj.core import deadline
from compressproj.structures.objective import Objective

_MOST_CORRELATED = 2048  # A matrix with more inputs takes them to be uncorrelated.
_MOST_ROUNDS = 256  # Of more units than these, several go in one round.


class Ranking(NamedTuple):
    order: np.ndarray  # the units, with the first to go first
    errors: np.ndarray  # `errors[n]` is the objectives' error once n units have gone

    def kept(self, width: int) -> np.ndarray:
        return np.sort(self.order[len(self.order) - width :])


def ranked(width: int, readers: Sequence[tuple[Objective, np.ndarray]]) -> Ranking:
    """Ranks a group's units by removing the cheapest one again and again.

    A unit is cheap if little depends on it, or if the units left can stand in for it. For each
    matrix that reads the group, `readers` has its objective, and its rows as `[unit, rows]`.
    """
    surgeons = [_Surgeon(objective, rows) for objective, rows in readers]
    left, order, errors = np.arange(width), list[int](), [0.0]
    while len(left):
        deadline.check()
        costs = sum((surgeon.costs(left) for surgeon in surgeons), np.zeros(len(left)))
        cheapest = np.argsort(costs, kind="stable")[: -(-width // _MOST_ROUNDS)]
        order += left[cheapest].tolist()
        errors += np.maximum(costs[cheapest], 0).tolist()
        for surgeon in surgeons:
            surgeon.remove(left[cheapest])
        left = np.delete(left, cheapest)
    return Ranking(np.array(order), np.cumsum(errors))


class _Surgeon:
    """The optimal brain surgeon for whole rows of one matrix W, whose inputs have the Gram H.

    With `P = H⁻¹` and `M = W diag(importance) Wᵀ`, removing the rows S and correcting the others
    costs `trace(P[S, S]⁻¹ M[S, S])`.
    """

    def __init__(self, objective: Objective, rows: np.ndarray) -> None:
        w = objective.target.astype(np.float64) * objective.gram.norms
        self._rows, self._alone = rows, (w**2 @ objective.importance)[rows].sum(1)
        correlation = objective.gram.correlation
        self._correlated = correlation is not None and len(w) <= _MOST_CORRELATED
        if correlation is not None and self._correlated:
            self._p = np.linalg.inv(correlation)
            self._m = (w * objective.importance) @ w.T

    def costs(self, units: np.ndarray) -> np.ndarray:
        if not self._correlated:
            return self._alone[units]
        blocks = self._rows[units, :, None], self._rows[units, None, :]
        return np.trace(np.linalg.solve(self._p[blocks], self._m[blocks]), axis1=1, axis2=2)

    def remove(self, units: np.ndarray) -> None:
        if not self._correlated:
            return
        s = self._rows[units].ravel()
        shares = np.linalg.solve(self._p[np.ix_(s, s)], self._p[s]).T
        half = self._m[s] - self._m[np.ix_(s, s)] @ shares.T / 2
        self._p -= shares @ self._p[s]
        self._m -= np.hstack([shares, half.T]) @ np.vstack([half, shares.T])
