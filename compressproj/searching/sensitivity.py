"""What compressing each layer or matrix alone costs and saves, and the plan that follows."""

import copy
import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from compressproj.compat.tracking import Layer
from compressproj.core.values import one_of
from compressproj.models import tree
from compressproj.models.batches import Batches
from compressproj.models.recording import Call
from compressproj.reporting import inventory, measuring, state, text, timing
from compressproj.reporting.measuring import Evaluate, Nest
from compressproj.reporting.tables import Table, figure
from compressproj.searching import direction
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
            handed an uncompiled copy, which is valid only during that call.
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
    trials, rows, misfits = Trials(model), [], []

    def quality(exchanges: Exchanges, remembered: bool = False) -> float:
        if remembered:
            return measuring.quality(evaluate, trials.copied(exchanges))["valid"]
        with trials.trying(exchanges) as tried:
            return measuring.quality(evaluate, tried)["valid"]

    total, calls = {"quality": quality([]), "bytes": _bytes(trials.contents)}, {}
    remembered = trials.is_remembered()
    if sample is not None:
        sample = Batches(model, sample).first(cut=False)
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
    if np.nansum([row["lost"] for row in rows]) < 0:
        copies = direction.damaged(trials.copied([]))
        scores = (measuring.quality(evaluate, copy)["valid"] for copy in copies)
        found, _ = direction.found(scores, total["quality"], lambda _: False, higher_is_better)
        for row in rows if found and higher_is_better is None else ():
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
