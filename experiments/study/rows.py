"""An arm of a report, from the results of its seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from compressproj.reporting import inventory, shipped
from compressproj.reporting.measuring import describe
from compressproj.reporting.timing import Traced

from .stored import Point

Result = Mapping[str, Any]  # `stored.ResultSchema` lists the keys of a trial's result.


def row(
    name: str,
    definition: Mapping[str, Any],
    metric: Mapping[str, Any],
    results: Sequence[Result],
    model: keras.Model | None,
    inference: Traced | None,
) -> dict[str, Any]:
    """Quality and curves are means over the seeds that did not diverge."""
    whole = [result for result in results if result["metric"]]
    found = {**metric, **dict.fromkeys(["valid", "valid_spread", "test", "test_spread"])}
    found |= shipped.over_seeds([result["metric"] for result in whole]) or {}
    starts = [p["valid"] for result in results for p in result["history"] if not p["step"]]
    if known := [value for value in starts if value is not None]:
        found["before"] = statistics.fmean(known)
    sizes = describe(name, inventory.contents(model) if model else {}, inference=inference)
    if model is None:
        sizes |= dict.fromkeys([*inventory.TOTALS, "sparsity"])
    return sizes | {
        "structure": definition["structure"],
        "hidden": definition["model"].get("hidden"),
        "definition": definition,
        "metric": found,
        "diverged": bool(results) and not whole,
        "history": _mean_curve([result["history"] for result in whole or results[:1]]),
        "seeds": [{k: v for k, v in result.items() if k != "format"} for result in results],
    }


def link_controls(arms: Mapping[str, dict[str, Any]], controls: Mapping[str, Any]) -> None:
    """Tells each arm of its `controls`. Both are by their names in a run's record."""
    for name, control in controls.items():
        if name in arms and control["arm"] in arms:
            own = arms[control["arm"]].setdefault("controls", [])
            if (link := {"name": arms[name]["name"], "by": control["by"]}) not in own:
                own.append(link)
            arms[name]["width"] = f"{control['key']} = {control['width']}"


def flags(name: str, results: Sequence[Result]) -> list[str]:
    """Returns what went wrong in any seed. A note that all seeds share is given once."""
    seeds: dict[str, list[int]] = {}
    for result in results:
        for note in result["notes"]:
            seeds.setdefault(note, []).append(result["seed"])
    return [
        f"{name}: {note}" if len(own) == len(results) else f"{name}, seeds {own}: {note}"
        for note, own in seeds.items()
    ]


def _mean_curve(histories: Sequence[Sequence[Point]]) -> list[Point]:
    def mean(points: Sequence[Point], key: str) -> float | None:
        values = [point[key] for point in points]
        known = [value for value in values if value is not None]
        return statistics.mean(known) if len(known) == len(values) else None

    by_step = [{point["step"]: point for point in history} for history in histories]
    shared = [step for own in by_step[:1] for step in own if all(step in o for o in by_step)]
    columns = ([own[step] for own in by_step] for step in shared)
    return [{key: mean(points, key) for key in points[0]} for points in columns]
