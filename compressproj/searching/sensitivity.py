"""`sensitivity`: what compressing each layer alone costs and saves, and the plan that follows."""

import copy
import gc
import itertools
import math
import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import numpy as np
from keras.layers import Layer

from compressproj.converting.compressing import freeze
from compressproj.converting.conversion import Conversion
from compressproj.core.checks import one_of
from compressproj.core.nests import Nest
from compressproj.models import copying, isolation, tree
from compressproj.models.batches import Batches
from compressproj.models.recording import Call
from compressproj.reporting import inventory, measuring, text, timing
from compressproj.reporting.measuring import Evaluate
from compressproj.reporting.tables import Table, figure
from compressproj.searching import direction
from compressproj.structures import Structure
from compressproj.structures.matrices import Held
from compressproj.structures.parsing import as_structure
from compressproj.training import updates

# A Keras model holds reference cycles, so only the garbage collector frees a trial's copy. It
# counts objects and not bytes, so it is called once the copies add up to this many bytes.
_MOST_GARBAGE = 2**26


class Finding(TypedDict):
    """What one structure does to the model when one layer, or one matrix, alone has it."""

    layer: str
    structure: Structure
    quality: float
    lost: float
    saved_bytes: int
    saved_ms: float | None  # None unless the layer was timed


def sensitivity(
    model: Layer,
    structures: Structure | str | Sequence[Structure | str],
    evaluate: Evaluate,
    *,
    sample: Nest = None,
    higher_is_better: bool | None = None,
    by: str = "layer",
) -> "Sensitivity":
    """Measures the quality lost and the bytes and time saved by compressing each layer alone.

    Each trial gives one structure to one layer or matrix, with no further training, and scores the
    whole model. `model` never changes.

    Args:
        model: A built Keras 3 model.
        structures: The structure to try, or a list of them. Each may be given as its text.
        evaluate: A function from a model to its quality, as a number or as `{name: number}`. It is
            handed a new, uncompiled copy for each trial.
        sample: A batch of inputs, or a dataset whose first batch is taken. The time that each trial
            saves in TensorFlow is measured on it. Without one, nothing is timed.
        higher_is_better: Whether `evaluate` gives a score such as accuracy, and not a loss. If the
            trials seem to make the model better, deliberately damaged copies are scored. They
            decide if this is None, and a value that they contradict is refused.
        by: `"layer"` to compress all of a layer's matrices in one trial, or `"matrix"` to try each
            matrix alone.

    Returns:
        A `Sensitivity`, with a row for each trial, from which `plan` chooses what to compress.

    Raises:
        ValueError: If `model` is not a built Keras 3 model, `by` is unknown, `evaluate` returns no
            single number, `higher_is_better` is wrong, or two layers with matrices have the same
            path.

    Examples:
        >>> model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(32, name="hidden")])
        >>> x = np.ones((1, 32), "float32")
        >>> def error(other):
        ...     return np.mean((other(x) - model(x)) ** 2)
        >>> table = cp.sensitivity(model, [cp.LowRank(2), cp.LowRank(8)], error)
        >>> [(row["layer"], row["structure"], row["saved_bytes"]) for row in table.rows]
        [('hidden', LowRank(2), 3584), ('hidden', LowRank(8), 2048)]
    """
    tree.check_model(model)
    one_of("by", by, ["layer", "matrix"])
    given = structures if isinstance(structures, list | tuple) else [structures]
    candidates = [as_structure(structure) for structure in given]
    frozen = freeze(model, warn=False, check=False)
    _check_paths(frozen)
    contents = inventory.contents(frozen)

    def quality(tried: Layer) -> float:
        return measuring.quality(evaluate, tried)["valid"]

    total = {"quality": quality(copying.replaced(frozen, {})), "bytes": _bytes(contents)}
    calls: dict[str, list[Call]] = {}
    if sample is not None:
        sample = Batches(model, sample).first(cut=False)
        with isolation.preserved(isolation.state_of(model)):
            total["ms"] = timing.median_ms(timing.Traced(model, sample))
            calls = measuring.layer_calls(model, sample)
    rows, misfits = list[Finding](), list[str]()

    def run_trial(label: str, path: str, old: Mapping[str, Held], structure: Structure) -> None:
        trial = _compressed(frozen, {f"{path}/{name}": structure for name in old})
        layer = next(lr for own, lr in tree.walk(trial) if own == path and tree.matrices(lr))
        new = {name: held for name, held in tree.matrices(layer).items() if name in old}
        if all(held.structure == old[name].structure for name, held in new.items()):
            misfits.append(f"{structure} leaves {label} as it is.")
            return
        saved_bytes, tried = _matrix_bytes(old) - _matrix_bytes(new), quality(trial)
        rows.append(
            Finding(
                layer=label,
                structure=structure,
                quality=tried,
                lost=(tried - total["quality"]) * (-1 if higher_is_better else 1),
                saved_bytes=saved_bytes,
                saved_ms=_saved_ms(calls[path], layer) if path in calls else None,
            )
        )

    garbage = 0.0
    for (label, path, old), structure in itertools.product(_parts(contents, by), candidates):
        run_trial(label, path, old, structure)
        garbage += total["bytes"]
        if garbage > _MOST_GARBAGE:
            gc.collect()
            garbage = 0
    if np.nansum([row["lost"] for row in rows]) < 0:
        scores = map(quality, direction.damaged(frozen))
        found, _ = direction.found(scores, total["quality"], lambda _: False, higher_is_better)
        if found and higher_is_better is None:
            for row in rows:
                row["lost"] = -row["lost"]
    return Sensitivity(total, rows, misfits)


class Sensitivity:
    """This table shows what each structure costs and saves on each layer alone.

    `cp.sensitivity` returns one. Print it, read its `rows`, or ask it for a `plan`.

    Attributes:
        rows: A list with one dict for each trial. `layer` is the path of the layer or matrix, and
            `structure` is what it was given. `quality` is the result of `evaluate`, and `lost` is
            how much worse that is than the original's. `saved_bytes` and `saved_ms` are the
            savings, and `saved_ms` is None if the layer was not timed.

    Examples:
        >>> hidden, head = keras.layers.Dense(32, name="hidden"), keras.layers.Dense(4, name="head")
        >>> model, x = keras.Sequential([keras.Input((32,)), hidden, head]), tf.ones((1, 32))
        >>> def error(other):
        ...     return np.mean((other(x) - model(x)) ** 2)
        >>> cp.sensitivity(model, cp.LowRank(2), error).plan(max_bytes=2000)
        {'hidden': LowRank(2)}
    """

    def __init__(
        self, total: Mapping[str, float], rows: Sequence[Finding], notes: Sequence[str]
    ) -> None:
        self._total, self._rows, self._notes = total, list(rows), notes

    @property
    def rows(self) -> list[Finding]:
        """Each trial is a dict, with the keys that the class describes. The list is a copy."""
        return copy.deepcopy(self._rows)

    def plan(
        self,
        *,
        max_bytes: float | None = None,
        max_ms: float | None = None,
        max_loss: float | None = None,
    ) -> dict[str, Structure]:
        """Chooses the structures that meet a budget of bytes or time, and lose the least quality.

        With `max_loss` alone, it chooses the fastest plan within that loss, or the smallest if
        nothing was timed. `plan` assumes that the layers' losses add up, and their times too, as
        their sizes do. So check the result with `cp.report`.

        Args:
            max_bytes: The most bytes that the whole model's weights may take, once frozen.
            max_ms: The most milliseconds that the whole model may take on the `sample` that
                `cp.sensitivity` was given.
            max_loss: The most quality that the plan may lose, in `evaluate`'s units.

        Returns:
            A dict from the paths of layers or matrices to structures, for `cp.compress`. It is
                empty if the model already meets the budgets, or nothing saves within `max_loss`.

        Raises:
            ValueError: If no limit is given, `max_loss` is negative, `max_ms` is given although
                nothing was timed, or no plan meets all the limits.
        """
        limits = {"bytes": max_bytes, "ms": max_ms}
        budgets = {unit: limit for unit, limit in limits.items() if limit is not None}
        if max_loss is not None and not (isinstance(max_loss, numbers.Real) and max_loss >= 0):
            raise ValueError(f"max_loss must be a number from 0 up, got {max_loss!r}.")
        if max_loss is not None and not budgets:
            return self._saving_most("ms" if "ms" in self._total else "bytes", max_loss)
        if not budgets or not budgets.keys() <= self._total.keys():
            raise ValueError(
                "Give max_bytes, or max_ms if sensitivity was given a sample, or max_loss."
            )
        return self._losing_least(budgets, max_loss)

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

    def _saving_most(self, unit: str, max_loss: float) -> dict[str, Structure]:
        knapsack = _Knapsack([row for row in self._rows if row["lost"] <= max_loss])
        within_loss = (-knapsack.losses / (max_loss or 1), -1)
        taken = knapsack.solve(-knapsack.saved[unit], [within_loss])
        return {} if taken is None else knapsack.plan(taken)

    def _losing_least(
        self, budgets: Mapping[str, float], max_loss: float | None
    ) -> dict[str, Structure]:
        needed = {unit: self._total[unit] - budget for unit, budget in budgets.items()}
        if max(needed.values()) <= 0:
            return {}
        knapsack = _Knapsack(self._rows)
        savings = [(knapsack.saved[unit], least) for unit, least in needed.items()]
        taken = knapsack.solve(knapsack.losses, savings)
        if taken is None:
            best = [f"{self._total[u] - knapsack.most_saved(u):,.6g} {u}" for u in budgets]
            raise ValueError(
                f"No plan meets {budgets}: these structures reach at best {' and '.join(best)}; "
                "raise the budget, or try smaller structures."
            )
        if max_loss is not None and (lost := knapsack.losses[taken].sum()) > max_loss:
            raise ValueError(
                f"The best plan that meets {budgets} loses {lost:.3g}, which is over max_loss="
                f"{max_loss}; raise one of them, or try other structures."
            )
        return knapsack.plan(taken)


class _Knapsack:
    """Chooses at most one finding for each layer, by an integer program."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        self._rows = rows = [finding for finding in findings if math.isfinite(finding["lost"])]
        self._layers = np.unique([row["layer"] for row in rows], return_inverse=True)[1]
        self.saved = {
            "bytes": np.array([row["saved_bytes"] for row in rows], float),
            "ms": np.array([row["saved_ms"] or 0 for row in rows], float),
        }
        # A gain in quality is noise, and no reason to compress.
        self.losses = np.maximum([row["lost"] for row in rows], 0)

    def solve(
        self, costs: np.ndarray, needs: Sequence[tuple[np.ndarray, float]]
    ) -> np.ndarray | None:
        """The indices of the rows of least total cost, or None if no rows meet the needs.

        A need is a value for each row, and the least that those of the chosen rows may add up to.
        """
        from scipy import optimize, sparse

        if not (count := len(self._rows)):
            return None
        by_layer = sparse.csr_array((np.ones(count), (self._layers, range(count))))
        limits = [optimize.LinearConstraint(values, least) for values, least in needs]
        found = optimize.milp(
            costs / (np.abs(costs).max() or 1) + 1e-6,  # Of two equal plans, the shorter wins.
            constraints=[*limits, optimize.LinearConstraint(by_layer, ub=1)],
            integrality=1,
            bounds=(0, 1),
        )
        return np.flatnonzero(found.x > 0.5) if found.success else None

    def most_saved(self, unit: str) -> float:
        """What is saved if each layer takes the finding that saves most, or none."""
        best = np.zeros(len(self._rows))
        np.maximum.at(best, self._layers, self.saved[unit])
        return best.sum()

    def plan(self, taken: np.ndarray) -> dict[str, Structure]:
        return {self._rows[index]["layer"]: self._rows[index]["structure"] for index in taken}


def _check_paths(model: Layer) -> None:
    paths = [path for path, layer in tree.walk(model) if tree.matrices(layer)]
    for path in paths:
        if paths.count(path) > 1:
            raise ValueError(f"A plan cannot tell two layers {path!r} apart; rename one.")


def _compressed(model: Layer, plan: Mapping[str, Structure]) -> Layer:
    """`freeze(compress(model, plan))` for a frozen model, in one copy instead of two."""
    conversion = Conversion(model)
    with warnings.catch_warnings(action="ignore"):  # The table shows a poor fit.
        conversion.apply(plan)
        new = {key: own for key, own in conversion.replacements.items() if isinstance(own, Layer)}
        updates.start(list(new.values()))
        frozen = {key: freeze(layer, warn=False, check=False) for key, layer in new.items()}
    return copying.replaced(model, frozen)


def _parts(contents: inventory.Contents, by: str) -> Iterator[tuple[str, str, Mapping[str, Held]]]:
    """For each layer or matrix to try: its key in a plan, its layer's path, and its matrices."""
    for path, (matrices, _) in contents.items():
        if by == "matrix":
            yield from ((f"{path}/{name}", path, {name: held}) for name, held in matrices.items())
        elif matrices:
            yield path, path, matrices


def _saved_ms(calls: list[Call], replacement: Layer) -> float:
    after = [call._replace(layer=replacement) for call in calls]
    with isolation.preserved(isolation.state_of(calls[0].layer)):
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
