"""Expands an arm's `grid`: one arm for each combination, with `$name` replaced by its value."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from compressproj.core.checks import suggestion, within_limit

from .. import limits

_PLACE = re.compile(r"\$([A-Za-z_]\w*)")


def size(arm: Mapping[str, Any]) -> int:
    return math.prod(map(len, _axes(arm).values()))


def expand(arm: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the arms of a grid. An arm's name gains the label of each axis that it omits."""
    axes, rest = _axes(arm), {key: value for key, value in arm.items() if key != "grid"}
    if not axes:
        return [rest]
    name, arms = str(rest.pop("name", "")), []
    if unused := axes.keys() - set(_PLACE.findall(repr([rest, axes]))):
        key = min(unused)
        remedy = "list seeds at the top, as seeds = [0, 1]" if "seed" in key else f"write ${key}"
        raise ValueError(f"The grid has {key!r}, which its arm does not use; {remedy}.")
    name = " ".join([name, *(f"${key}" for key in axes if key not in _PLACE.findall(name))])
    for choice in itertools.product(*axes.values()):
        values = {key: value for key, (_, value) in zip(axes, choice, strict=True)}
        values = _filled(values, values)  # A schedule may name the sparsity.
        labels = {k: label or values[k] for k, (label, _) in zip(axes, choice, strict=True)}
        arms.append(_filled(rest, values) | {"name": _filled(f"{name} ", labels).strip()})
    return arms


def _axes(arm: Mapping[str, Any]) -> dict[str, list[tuple[str | None, Any]]]:
    """Returns the labels and values of each axis."""
    grid = arm.get("grid", {})
    if not isinstance(grid, dict) or not all(
        v and isinstance(v, list | dict) for v in grid.values()
    ):
        raise ValueError(
            f"grid = {grid!r} needs a list for each name, such as grid.sparsity = [0.8, 0.9]."
        )
    return {
        key: list(given.items()) if isinstance(given, dict) else [(None, v) for v in given]
        for key, given in grid.items()
    }


def _filled(template: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(template, dict):
        return {key: _filled(item, values) for key, item in template.items()}
    if not isinstance(template, str):
        return template
    names = _PLACE.findall(template)
    if unknown := next((name for name in names if name not in values), None):
        raise ValueError(f"The grid has no {unknown!r}; {suggestion(unknown, values)}")
    if _PLACE.fullmatch(template):
        return values[names[0]]
    texts = {n: str(tuple(v) if isinstance(v := values[n], list) else v) for n in set(names)}
    length = len(template) + sum(len(texts[name]) for name in names)
    within_limit("The characters of a grid's entry", length, limits.CONFIG_BYTES, "shorten it")
    return _PLACE.sub(lambda found: texts[found[1]], template)
