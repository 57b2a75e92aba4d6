"""Whether each compressed arm beats its control, a narrower dense model of the same cost."""

import math
import statistics
from collections.abc import Sequence

from compressproj.reporting import standings
from compressproj.reporting.rows import Row

MATCHED = 0.1  # A control counts as being of the same cost within this share.
BETTER, WORSE, UNKNOWN = "better", "worse", "cannot tell"


def of(rows: Sequence[Row]) -> list[Row]:
    """The `verdicts` of a report from its standings, with the best arm by validation first."""
    widest = max(row.get("dense_parameters") or 0 for row in rows)
    narrow = [row for row in rows[1:] if _is_narrow(row, widest)]
    found = [
        _verdict(arm, control, by)
        for arm in standings.ranked(rows)
        if standings.is_compressed(arm)
        for control, by in _controls(arm, rows, narrow)
    ]
    return [verdict for verdict in found if verdict]


def interval(differences: Sequence[float]) -> list[float] | None:
    """Student's 95% interval for the mean of paired differences, or None with only one."""
    from scipy import special

    if (count := len(differences)) < 2:
        return None
    error = statistics.stdev(differences) / math.sqrt(count)
    mean, half = statistics.fmean(differences), float(special.stdtrit(count - 1, 0.975)) * error
    return [mean - half, mean + half]


def paired(arm: Row, control: Row) -> tuple[str, list[tuple[float, float]]]:
    """The split that is compared, and the two scores on it for each seed that both finished."""
    if arm.get("seeds") and control.get("seeds"):
        own, other = (
            {trial["seed"]: trial["metric"]["test"] for trial in row["seeds"] if trial["metric"]}
            for row in (arm, control)
        )
        return "test", [(own[seed], other[seed]) for seed in own if seed in other]
    for key in ("metric", "shipped_metric"):
        for split in ("test", "valid"):
            ours, theirs = ((row[key] or {}).get(split) for row in (arm, control))
            if ours is not None and theirs is not None:
                return split, [(ours, theirs)]
    return "test", []


def means(pairs: Sequence[tuple[float, float]]) -> list[float]:
    return [statistics.fmean(side) for side in zip(*pairs, strict=True)]


def is_matched(cost_ratio: float | None) -> bool:
    return cost_ratio is not None and abs(cost_ratio - 1) <= MATCHED


def _controls(arm: Row, rows: Sequence[Row], narrow: Sequence[Row]) -> list[tuple[Row, str]]:
    """The controls that were matched to `arm`, or else the nearest narrow model of its recipe.

    A model that was matched to another arm serves only if it happens to match this one too.
    """
    if own := arm.get("controls"):
        return [(row, each["by"]) for each in own for row in rows if row["name"] == each["name"]]
    alike = [
        row for row in narrow if _recipe(row.get("definition")) == _recipe(arm.get("definition"))
    ]
    nearest = []
    for by in ("time", "size"):
        ratios = [(ratio, row) for row in alike if (ratio := _cost_ratio(arm, row, by))]
        ratios.sort(key=lambda pair: abs(math.log(pair[0])))
        if ratios and is_matched(ratios[0][0]):
            return [(ratios[0][1], by)]
        nearest += [(row, by) for _, row in ratios if "width" not in row]
    return nearest[:1]


def _is_narrow(row: Row, widest: int) -> bool:
    if "role" in row:  # It is only a file.
        return row["role"] == "narrow"
    return not standings.is_compressed(row) and 0 < (row["dense_parameters"] or 0) < widest


def _recipe(definition: Row | None) -> Row | None:
    """All that decides how an arm of a run trains, without its model."""
    if definition is None:
        return None
    recipe = {key: definition.get(key) for key in ("training", "teacher", "distill", "train")}
    return recipe | {"branch": _recipe(definition["branch"])}


def _cost_ratio(arm: Row, control: Row, by: str) -> float | None:
    size, time = standings.costs(arm, control)
    key = size if by == "size" else f"{time}_ms"
    return control[key] / arm[key] if control.get(key) and arm.get(key) else None


def _verdict(arm: Row, control: Row, by: str) -> Row | None:
    """There is none if the two have no score in common."""
    split, pairs = paired(arm, control)
    if not pairs:
        return None
    differences = [own - other for own, other in pairs]
    verdict = {
        "arm": arm["name"],
        "control": control["name"],
        "by": by,
        "cost_ratio": _cost_ratio(arm, control, by),
        "difference": statistics.fmean(differences),
        "interval": interval(differences),
        "split": split,
        "seeds": len(pairs),
        "qualities": means(pairs),
        "shipped_difference": _shipped_difference(arm, control, split),
    }
    return verdict | {"conclusion": _conclusion(verdict, arm["metric"].get("higher_is_better"))}


def _shipped_difference(arm: Row, control: Row, split: str) -> float | None:
    own, other = ((row["shipped_metric"] or {}).get(split) for row in (arm, control))
    return None if own is None or other is None else own - other


def _conclusion(verdict: Row, higher_is_better: bool | None) -> str:
    """An arm does not win against a cheaper control, nor lose against a dearer one."""
    bounds, ratio = verdict["interval"], verdict["cost_ratio"]
    if not bounds or bounds[0] <= 0 <= bounds[1] or ratio is None:
        return UNKNOWN
    is_better = (verdict["difference"] > 0) == bool(higher_is_better)
    if not is_matched(ratio) and is_better == (ratio < 1):
        return UNKNOWN
    return BETTER if is_better else WORSE
