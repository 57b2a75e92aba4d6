"""What compressing each layer or matrix alone costs and saves, and the plan that follows."""

import copy
import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from compressproj.core.values import one_of
from compressproj.models import tree
from compressproj.models.internals import Layer
from compressproj.models.recording import Call
from compressproj.reporting import inventory, measuring, state, text, timing
from compressproj.reporting.measuring import Evaluate, Nest
from compressproj.reporting.tables import Table, figure
from compressproj.searching.planning import Finding, least_loss, most_saved
from compressproj.searching.trials import Exchanges, Trials
from compressproj.structures import Structure
from compressproj.structures.matrices import Held
from compressproj.structures.parsing import as_structure


def sensitivity(
    model: Layer,
    structures: Structure | str | Sequence[Structure | str],
    evaluate: Evaluate,
    *,
    sample: Nest = None,
    higher_is_better: bool = False,
    by: str = "layer",
) -> "Sensitivity":
    """Tries each of `structures` on each layer alone, or with `by="matrix"` on each matrix.

    There is no further training. `evaluate(model)` gives a loss, or with `higher_is_better` a
    score. With a `sample` of inputs, the time that each trial saves is measured too.

    `evaluate` is handed an uncompiled copy, which is good for that call: `model` never changes.
    """
    tree.check_model(model)
    one_of("by", by, ["layer", "matrix"])
    given = structures if isinstance(structures, list | tuple) else [structures]
    candidates = [as_structure(structure) for structure in given]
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
    for (label, path, old), structure in itertools.product(_parts(trials.contents, by), candidates):
        exchanges = trials.compressed(path, list(old), structure)
        replacement = exchanges[0][1]
        new = {name: held for name, held in tree.matrices(replacement).items() if name in old}
        if all(held.structure == old[name].structure for name, held in new.items()):
            misfits.append(f"{structure} leaves {label} as it is.")
            continue
        tried = quality(exchanges, remembered)
        rows.append(
            Finding(
                layer=label,
                structure=structure,
                quality=tried,
                lost=(tried - total["quality"]) * (-1 if higher_is_better else 1),
                saved_bytes=_matrix_bytes(old) - _matrix_bytes(new),
                saved_ms=_saved_ms(calls[path], replacement) if path in calls else None,
            )
        )
    return Sensitivity(total, rows, misfits)


class Sensitivity:
    """Print it, read its `rows`, or ask it for a `plan`."""

    def __init__(
        self, total: Mapping[str, float], rows: Sequence[Finding], notes: Sequence[str]
    ) -> None:
        self._total, self._rows, self._notes = total, list(rows), notes

    @property
    def rows(self) -> list[Finding]:
        """Dicts with the keys layer, structure, quality, lost, saved_bytes and saved_ms."""
        return copy.deepcopy(self._rows)

    def plan(
        self,
        *,
        max_bytes: float | None = None,
        max_ms: float | None = None,
        max_loss: float | None = None,
    ) -> dict[str, Structure]:
        """The plan for `cp.compress` that meets the budgets, and loses least.

        With `max_loss` alone, it is the fastest plan within that loss, or the smallest if nothing
        was timed. `plan` assumes that the layers' losses add up, and their times too, as their
        sizes do. So check the result with a report.
        """
        budgets = {
            unit: b for unit, b in {"bytes": max_bytes, "ms": max_ms}.items() if b is not None
        }
        if max_loss is not None and not (isinstance(max_loss, numbers.Real) and max_loss >= 0):
            raise ValueError(f"max_loss must be a number from 0 up, got {max_loss!r}.")
        if max_loss is not None and not budgets:
            return most_saved(self._rows, "ms" if "ms" in self._total else "bytes", max_loss)
        if not budgets or not budgets.keys() <= self._total.keys():
            raise ValueError(
                "Give max_bytes, or max_ms if sensitivity was given a sample, or max_loss."
            )
        return least_loss(self._rows, self._total, budgets, max_loss)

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
        table = Table.of([dict(row) for row in self._rows], columns, labels=2).text()
        return "\n".join([head, table, *map(text.line, self._notes)])


def _parts(contents: inventory.Contents, by: str) -> Iterator[tuple[str, str, Mapping[str, Held]]]:
    """What each trial compresses: its glob, its layer's path, and its matrices."""
    for path, (matrices, _) in contents.items():
        if by == "matrix":
            yield from ((f"{path}/{name}", path, {name: held}) for name, held in matrices.items())
        elif matrices:
            yield path, path, matrices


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


def _matrix_bytes(matrices: Mapping[str, Held]) -> int:
    return sum(m.structure.cost(m.theta, m.shape).stored_bytes for m in matrices.values())
