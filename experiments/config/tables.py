"""Checks a TOML table against a class, or against the arguments of a function."""

import inspect
import json
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import Field

from compressproj.core.values import suggestion

Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]


class TomlTable(pydantic.BaseModel):
    """A table of a config. It takes no unknown key, and converts no value to another type."""

    model_config = pydantic.ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=()
    )


Checked = TypeVar("Checked", bound=TomlTable)


def checked(kind: type[Checked], table: Mapping[str, Any], where: str) -> Checked:
    """Returns `table` as an instance of `kind`. An error names the table as `where`."""
    try:
        return kind.model_validate_json(json.dumps(table, default=str))
    except pydantic.ValidationError as error:
        faults = error.errors()
    fault = next((f for f in faults if f["type"] == "extra_forbidden"), faults[0])
    key = str(fault["loc"][0]) if fault["loc"] else "it"
    if fault["type"] == "extra_forbidden":
        raise ValueError(f"Unknown key {key!r} in {where}; {suggestion(key, kind.model_fields)}")
    if fault["type"] == "missing":
        raise ValueError(f"{where} lacks the key {key!r}; add it.")
    remedy = fault["msg"].replace("Input should", "it should").removeprefix("Value error, ")
    raise ValueError(f"{key} = {fault['input']!r} in {where} does not fit; {remedy}.")


def arguments(
    function: Callable[..., object], table: Mapping[str, Any], where: str, folder: Path = Path()
) -> dict[str, Any]:
    """Returns all arguments of `function`, from `table` or by default. Paths start at `folder`."""
    hints = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if given.default is given.empty else given.default)
        for name, given in inspect.signature(function).parameters.items()
        if name != "self" and given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD)
    }
    values = checked(pydantic.create_model("Arguments", __base__=TomlTable, **fields), table, where)
    return {k: folder / v.expanduser() if isinstance(v, Path) else v for k, v in values}
