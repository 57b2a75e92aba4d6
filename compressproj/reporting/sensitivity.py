"""What compressing each layer alone costs and saves, and the plan that follows from that."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compressproj.models import tree
from compressproj.models.compressing import compress, freeze
from compressproj.models.internals import Layer
from compressproj.parsing import as_structure
from compressproj.reporting import inventory, measuring, timing
from compressproj.reporting.inventory import Row
from compressproj.reporting.tables import Table, figure
from compressproj.structures import Structure


def sensitivity(
    model: Layer,
    structures: Any,
    evaluate: Callable[[Any], Any],
    *,
    sample: Any = None,
    higher_is_better: bool = False,
) -> "Sensitivity":
    """Tries each of `structures` on each layer alone, with no further training.

    `evaluate(model)` gives a loss, or with `higher_is_better` a score. With a `sample` of inputs,
    the time that each layer saves is measured too.
    """
    tree.check_model(model)
    structures = [
        as_structure(s)
        for s in (structures if isinstance(structures, list | tuple) else [structures])
    ]
    sample = None if sample is None else measuring.as_tensors(sample)
    contents, rows, misfits = inventory.contents(model), [], []
    with measuring.preserved(model):
        total = {"quality": measuring.quality(evaluate, model)["valid"], "bytes": _bytes(contents)}
        if sample is not None:
            total["ms"] = timing.interleaved({"": timing.Traced(model, sample)})[""].median
        alone = {} if sample is None else measuring.layer_functions(model, sample)
        for path, structure in (
            (p, s) for p, (held, _) in contents.items() if held for s in structures
        ):
            with warnings.catch_warnings(action="ignore"):  # The table says how well it fits.
                trial = freeze(
                    compress(model, {f"{path}/{n}": structure for n in contents[path][0]})
                )
            changed = inventory.contents(trial)
            if [m.structure for m in changed[path][0].values()] == [
                m.structure for m in contents[path][0].values()
            ]:
                misfits.append(f"{structure} leaves {path} as it is.")
                continue
            quality = measuring.quality(evaluate, trial)["valid"]
            row = {"layer": path, "structure": structure, "quality": quality, "saved_ms": None}
            row["lost"] = (quality - total["quality"]) * (-1 if higher_is_better else 1)
            row["saved_bytes"] = _bytes({path: contents[path]}) - _bytes({path: changed[path]})
            if path in alone:
                pair = {
                    "before": alone[path],
                    "after": measuring.layer_functions(trial, sample, path)[path],
                }
                times = timing.interleaved(pair, 5, 0.02)
                row["saved_ms"] = times["before"].median - times["after"].median
            rows.append(row)
    return Sensitivity(total, rows, misfits)


class Sensitivity:
    """Print it, read its `rows`, or ask it for a `plan`."""

    def __init__(self, total: Row, rows: Sequence[Row], notes: Sequence[str]) -> None:
        self._total, self._rows, self._notes = total, list(rows), notes

    @property
    def rows(self) -> list[Row]:
        """With the keys layer, structure, quality, lost, saved_bytes and saved_ms."""
        return copy.deepcopy(self._rows)

    def plan(
        self, *, max_bytes: float | None = None, max_ms: float | None = None
    ) -> dict[str, Structure]:
        """The plan for `cp.compress` that meets the budgets, and loses least.

        It takes losses and times to add up over the layers. Sizes do; check the rest with a report.
        """
        from scipy import optimize

        budgets = {
            unit: b for unit, b in {"bytes": max_bytes, "ms": max_ms}.items() if b is not None
        }
        if not budgets or not budgets.keys() <= self._total.keys():
            raise ValueError("Give max_bytes, or max_ms if sensitivity was given a sample.")
        rows = [row for row in self._rows if math.isfinite(row["lost"])]
        needed = {unit: self._total[unit] - budget for unit, budget in budgets.items()}
        if max(needed.values()) <= 0:
            return {}
        layers = np.array(
            [[row["layer"] == other for row in rows] for other in {r["layer"] for r in rows}], float
        )
        saved = {
            unit: np.array([row[f"saved_{unit}"] or 0 for row in rows], float) for unit in budgets
        }
        limits = (
            [optimize.LinearConstraint(saved[unit], needed[unit]) for unit in budgets]
            if rows
            else []
        )
        losses = np.maximum(
            [row["lost"] for row in rows], 0
        )  # A gain is noise, and no reason to compress.
        costs = losses / (losses.max(initial=0) or 1) + 1e-6
        found = rows and optimize.milp(
            costs,
            constraints=[*limits, optimize.LinearConstraint(layers, ub=1)],
            integrality=1,
            bounds=(0, 1),
        )
        if not found or not found.success:
            least = [
                f"{self._total[u] - sum((own * saved[u]).max() for own in layers):,.6g} {u}"
                for u in budgets
            ]
            raise ValueError(
                f"No plan meets {budgets}: these structures reach at best {' and '.join(least)}; "
                "raise the budget, or try smaller structures."
            )
        return {r["layer"]: r["structure"] for r, x in zip(rows, found.x, strict=True) if x > 0.5}

    def __repr__(self) -> str:
        columns = {
            "layer": figure("layer", "{}"),
            "structure": figure("structure", "{}"),
            "quality": figure("quality", "{:.5g}"),
            "lost": figure("lost", "{:.3g}"),
            "bytes saved": figure("saved_bytes", "{:,}"),
            "ms saved": figure("saved_ms", "{:.3f}"),
        }
        total = self._total
        time = f", {total['ms']:.3g} ms" if "ms" in total else ""
        head = (
            f"The model as it is: quality {total['quality']:.5g}, {total['bytes']:,} bytes{time}."
        )
        return "\n".join([head, Table.of(self._rows, columns, labels=2).text(), *self._notes])


def _bytes(contents: inventory.Contents) -> int:
    return sum(
        sum(m.structure.cost(m.theta, m.shape).stored_bytes for m in matrices.values())
        + sum(np.asarray(vector).nbytes for vector in vectors)
        for matrices, vectors in contents.values()
    )
