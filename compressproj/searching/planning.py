"""Picks at most one finding for each layer, so that the budgets are met at the least loss."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from compressproj.structures import Structure


class Finding(TypedDict):
    """What one structure does to the model when one layer alone has it."""

    layer: str
    structure: Structure
    quality: float
    lost: float
    saved_bytes: int
    saved_ms: float | None  # None unless the layer was timed


def least_loss(
    findings: Sequence[Finding], total: Mapping[str, float], budgets: Mapping[str, float]
) -> dict[str, Structure]:
    """The plan. `total` and `budgets` give what the model has and may have, in "bytes" or "ms"."""
    needed = {unit: total[unit] - budget for unit, budget in budgets.items()}
    if max(needed.values()) <= 0:
        return {}
    usable = [finding for finding in findings if math.isfinite(finding["lost"])]
    owners = np.unique([finding["layer"] for finding in usable], return_inverse=True)[1]
    saved = {
        "bytes": np.array([finding["saved_bytes"] for finding in usable], float),
        "ms": np.array([finding["saved_ms"] or 0 for finding in usable], float),
    }
    # A gain in quality is noise, and no reason to compress.
    losses = np.maximum([finding["lost"] for finding in usable], 0)
    taken = _solve(losses, owners, saved, needed) if usable else None
    if taken is None:
        least = [f"{total[unit] - _most(saved[unit], owners):,.6g} {unit}" for unit in budgets]
        raise ValueError(
            f"No plan meets {budgets}: these structures reach at best {' and '.join(least)}; "
            "raise the budget, or try smaller structures."
        )
    return {usable[index]["layer"]: usable[index]["structure"] for index in taken}


def _solve(
    losses: np.ndarray,
    owners: np.ndarray,
    saved: Mapping[str, np.ndarray],
    needed: Mapping[str, float],
) -> np.ndarray | None:
    """The indices of the findings to take, by an integer program, or None if it has no solution."""
    from scipy import optimize, sparse

    by_layer = sparse.csr_array((np.ones(len(owners)), (owners, range(len(owners)))))
    limits = [optimize.LinearConstraint(saved[unit], least) for unit, least in needed.items()]
    found = optimize.milp(
        losses / (losses.max() or 1) + 1e-6,  # Of two plans that lose alike, the shorter wins.
        constraints=[*limits, optimize.LinearConstraint(by_layer, ub=1)],
        integrality=1,
        bounds=(0, 1),
    )
    return np.flatnonzero(found.x > 0.5) if found.success else None


def _most(saved: np.ndarray, owners: np.ndarray) -> float:
    """What is saved if each layer takes the finding that saves most, or none."""
    best = np.zeros(len(saved))
    np.maximum.at(best, owners, saved)
    return best.sum()
