"""Picks at most one finding for each layer or matrix, by an integer program."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from compressproj.structures import Structure


class Finding(TypedDict):
    """What one structure does to the model when one layer, or one matrix, alone has it."""

    layer: str
    structure: Structure
    quality: float
    lost: float
    saved_bytes: int
    saved_ms: float | None  # None unless the layer was timed


def least_loss(
    findings: Sequence[Finding],
    total: Mapping[str, float],
    budgets: Mapping[str, float],
    max_loss: float | None,
) -> dict[str, Structure]:
    """The plan. `total` and `budgets` give what the model has and may have, in "bytes" or "ms"."""
    needed = {unit: total[unit] - budget for unit, budget in budgets.items()}
    if max(needed.values()) <= 0:
        return {}
    table = _Table(findings)
    taken = table.solve(table.losses, [(table.saved[unit], own) for unit, own in needed.items()])
    if taken is None:
        least = [f"{total[unit] - table.most(unit):,.6g} {unit}" for unit in budgets]
        raise ValueError(
            f"No plan meets {budgets}: these structures reach at best {' and '.join(least)}; "
            "raise the budget, or try smaller structures."
        )
    if max_loss is not None and (lost := table.losses[taken].sum()) > max_loss:
        raise ValueError(
            f"The best plan that meets {budgets} loses {lost:.3g}, which is over max_loss="
            f"{max_loss}; raise one of them, or try other structures."
        )
    return table.plan(taken)


def most_saved(findings: Sequence[Finding], unit: str, max_loss: float) -> dict[str, Structure]:
    """The plan that saves most of the `unit`, and whose losses sum to `max_loss` or less."""
    table = _Table([finding for finding in findings if finding["lost"] <= max_loss])
    taken = table.solve(-table.saved[unit], [(-table.losses / (max_loss or 1), -1)])
    return {} if taken is None else table.plan(taken)


class _Table:
    """The findings whose loss is known, as arrays."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        self._rows = rows = [finding for finding in findings if math.isfinite(finding["lost"])]
        self._owners = np.unique([row["layer"] for row in rows], return_inverse=True)[1]
        self.saved = {
            "bytes": np.array([row["saved_bytes"] for row in rows], float),
            "ms": np.array([row["saved_ms"] or 0 for row in rows], float),
        }
        # A gain in quality is noise, and no reason to compress.
        self.losses = np.maximum([row["lost"] for row in rows], 0)

    def solve(
        self, costs: np.ndarray, needs: Sequence[tuple[np.ndarray, float]]
    ) -> np.ndarray | None:
        """The rows of least cost whose values sum to each need or more, or None if none do."""
        from scipy import optimize, sparse

        if not (count := len(self._rows)):
            return None
        by_owner = sparse.csr_array((np.ones(count), (self._owners, range(count))))
        limits = [optimize.LinearConstraint(values, least) for values, least in needs]
        found = optimize.milp(
            costs / (np.abs(costs).max() or 1) + 1e-6,  # Of two equal plans, the shorter wins.
            constraints=[*limits, optimize.LinearConstraint(by_owner, ub=1)],
            integrality=1,
            bounds=(0, 1),
        )
        return np.flatnonzero(found.x > 0.5) if found.success else None

    def most(self, unit: str) -> float:
        """What is saved if each owner takes the finding that saves most, or none."""
        best = np.zeros(len(self._rows))
        np.maximum.at(best, self._owners, self.saved[unit])
        return best.sum()

    def plan(self, taken: np.ndarray) -> dict[str, Structure]:
        return {self._rows[index]["layer"]: self._rows[index]["structure"] for index in taken}
