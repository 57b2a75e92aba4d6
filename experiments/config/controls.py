"""Spells out an arm with `match`: a dense model of another width, trained as that arm is."""

from collections.abc import Mapping
from typing import Any

from compressproj.core.checks import suggestion

from .schema import ArmTable

_NOT_RECIPE = {"name", "structure", "model", "branch", "grid"}


def named(table: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives a control without a name its default one, before any grid is expanded."""
    if "match" not in table:
        return table
    by = " by size" if table.get("by") == "size" else ""
    return {"name": f"control of {table['match']}{by}", **table}


def stages(
    name: str, tables: Mapping[str, ArmTable], model: Mapping[str, Any], width: int | None
) -> list[tuple[str, ArmTable]]:
    """Returns the arms that the table `name` stands for. Any but a control stands for itself.

    If the matched arm branches from others, its control first goes through their training, in an
    arm for each. `model` has all keys of [model].
    """
    table = tables[name]
    if table.match is None:
        if stray := table.model_fields_set & {"by", "width"}:
            raise ValueError(f"{name!r} has {min(stray)} and no match; name the arm to match.")
        return [(name, table)]
    lineage = _lineage(name, table.match, tables)
    options = tables[lineage[0]].model | table.model
    _check(name, table, {**model, **options})
    if width is not None:
        options[table.width] = width
    found: list[tuple[str, ArmTable]] = []
    for earlier in lineage:
        keys = tables[earlier].model_dump(exclude=_NOT_RECIPE, exclude_unset=True)
        keys |= {"branch": found[-1][0]} if found else {"model": options}
        if earlier == table.match:
            own = table.model_dump(exclude=_NOT_RECIPE, exclude_unset=True)
            found.append((name, ArmTable(**keys | own)))
        else:
            found.append((f"{name}, trained as {earlier}", ArmTable(**keys)))
    return found


def _lineage(name: str, matched: str, tables: Mapping[str, ArmTable]) -> list[str]:
    """The matched arm, after those from which it branches."""
    if matched not in tables:
        raise ValueError(f"No arm {matched!r} to match; {suggestion(matched, tables)}")
    lineage = [matched]
    # A branch that is unknown, or that goes in a circle, is refused with the arm that has it.
    while (parent := tables[lineage[0]].branch) and parent in tables and parent not in lineage:
        lineage.insert(0, parent)
    if all(tables[each].structure == "Dense()" for each in lineage):
        raise ValueError(f"{name!r} matches {matched!r}, which is dense; match a compressed arm.")
    if control := next((each for each in lineage if tables[each].match is not None), None):
        raise ValueError(
            f"{name!r} matches {matched!r}, which starts from the control {control!r}; match an "
            "arm whose width is known."
        )
    return lineage


def _check(name: str, table: ArmTable, model: Mapping[str, Any]) -> None:
    if stray := table.model_fields_set & {"structure", "branch"}:
        raise ValueError(
            f"{name!r} is dense, and trains as {table.match!r} does; remove its {min(stray)}."
        )
    if table.width in table.model:
        raise ValueError(f"The run finds the width of {name!r}; remove its model.{table.width}.")
    whole = [key for key, value in model.items() if type(value) is int and value > 0]
    if table.width not in whole:
        remedy = "give the task's method model an argument for its width, such as hidden: int = 64"
        if whole:
            remedy = f'name the key that sets the width, as in width = "{whole[0]}"'
        raise ValueError(
            f"{name!r} needs a width, and {table.width!r} is no whole number of [model]; {remedy}."
        )
