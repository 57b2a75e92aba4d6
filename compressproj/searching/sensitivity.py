"""What compressing each layer alone costs and saves, and the plan that follows from that."""

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from compressproj.models import tree
from compressproj.models.internals import Layer
from compressproj.models.recording import Call
from compressproj.reporting import inventory, measuring, state, text, timing
from compressproj.reporting.inventory import Row
from compressproj.reporting.tables import Table, figure
from compressproj.searching.trials import Exchanges, Trials
from compressproj.structures import Structure
from compressproj.structures.parsing import as_structure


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

    `evaluate` is handed an uncompiled copy, which is good for that call: `model` never changes.
    """
    tree.check_model(model)
    structures = [
        as_structure(s)
        for s in (structures if isinstance(structures, list | tuple) else [structures])
    ]
    trials, rows, misfits = Trials(model), [], []

    def quality(exchanges: Exchanges, remembered: bool = False) -> float:
        if remembered:
            return measuring.quality(evaluate, trials.copied(exchanges))["valid"]
        with trials.trying(exchanges) as tried:
            return measuring.quality(evaluate, tried)["valid"]

    total, calls = {"quality": quality([]), "bytes": _bytes(trials.contents)}, {}
    remembered = trials.is_remembered()
    if sample is not None:
        sample = measuring.as_tensors(sample)
        with state.preserved(model):
            total["ms"] = timing.interleaved({"": timing.Traced(model, sample)})[""].median
            calls = measuring.layer_calls(model, sample)
    paths = [path for path, (matrices, _) in trials.contents.items() if matrices]
    for path, structure in itertools.product(paths, structures):
        exchanges, old = trials.compressed(path, structure), trials.contents[path][0]
        replacement = exchanges[0][1]
        new = {name: held for name, held in tree.matrices(replacement).items() if name in old}
        if all(held.structure == old[name].structure for name, held in new.items()):
            misfits.append(f"{structure} leaves {path} as it is.")
            continue
        row = {"layer": path, "structure": structure, "quality": quality(exchanges, remembered)}
        row["lost"] = (row["quality"] - total["quality"]) * (-1 if higher_is_better else 1)
        row["saved_bytes"] = _matrix_bytes(old) - _matrix_bytes(new)
        row["saved_ms"] = _saved_ms(calls[path], replacement) if path in calls else None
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
        from scipy import optimize, sparse

        budgets = {
            unit: b for unit, b in {"bytes": max_bytes, "ms": max_ms}.items() if b is not None
        }
        if not budgets or not budgets.keys() <= self._total.keys():
            raise ValueError("Give max_bytes, or max_ms if sensitivity was given a sample.")
        rows = [row for row in self._rows if math.isfinite(row["lost"])]
        needed = {unit: self._total[unit] - budget for unit, budget in budgets.items()}
        if max(needed.values()) <= 0:
            return {}
        owners = np.unique([row["layer"] for row in rows], return_inverse=True)[1]
        layers = (
            sparse.csr_array((np.ones(len(rows)), (owners, range(len(rows))))) if rows else None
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
            least = [f"{self._total[u] - _most(saved[u], owners):,.6g} {u}" for u in budgets]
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
        table = Table.of(self._rows, columns, labels=2).text()
        return "\n".join([head, table, *map(text.line, self._notes)])


def _most(saved: np.ndarray, owners: np.ndarray) -> float:
    """What is saved if each layer takes the row that saves most, or none."""
    best = np.zeros(len(saved))
    np.maximum.at(best, owners, saved)
    return best.sum()


def _saved_ms(calls: list[Call], replacement: Layer) -> float:
    after = [call._replace(layer=replacement) for call in calls]
    with state.preserved(calls[0].layer):
        pair = {"before": measuring.alone(calls), "after": measuring.alone(after)}
        times = timing.interleaved(pair, 5, 0.02)
    return times["before"].median - times["after"].median


def _bytes(contents: inventory.Contents) -> int:
    return sum(
        _matrix_bytes(matrices) + sum(np.asarray(vector).nbytes for vector in vectors)
        for matrices, vectors in contents.values()
    )


def _matrix_bytes(matrices: Mapping[str, tree.Held]) -> int:
    return sum(m.structure.cost(m.theta, m.shape).stored_bytes for m in matrices.values())
