"""The keys of a config, and how a TOML table is checked against them.

The keys of [data] and [model] are the arguments of the task.
"""

import inspect
import json
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from compressproj.core.checks import suggestion

from .. import limits
from .durations import Duration

Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
_Batch = Annotated[int, Field(ge=1, le=limits.BATCH)]
_NotNegative = Annotated[float, Field(ge=0)]
DURATIONS = ("steps", "warmup", "hold", "decay_every", "average_last", "validate_every")


class TomlTable(pydantic.BaseModel):
    """A table of a config. It takes no unknown key, and converts no value to another type."""

    model_config = pydantic.ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=()
    )


class Training(TomlTable):
    steps: Duration = 600
    batch: _Batch = 32
    optimizer: Literal["adam", "sgd", "rmsprop"] = "adam"
    learning_rate: Positive = 0.01
    fan_in: Annotated[int, Field(ge=0)] = 0  # 0 gives all weights one rate.
    momentum: Share | None = None  # For Adam, this is beta_1.
    beta_2: Share | None = None  # For RMSprop, this is rho.
    weight_decay: _NotNegative = 0.0
    clip_norm: _NotNegative = 1.0
    warmup: Duration = 0
    hold: Duration = 0
    decay: Literal["cosine", "linear", "staircase", "none"] = "cosine"
    decay_to: Annotated[float, Field(ge=0, le=1)] = 0.1
    decay_every: Duration = "1 epoch"
    average_last: Duration = 0
    validate_every: Duration = 0


ADDED_KEYS = ("average_last", "fan_in")  # An earlier release's record lacks these; they were 0.


class ArmTable(Training):
    """One [[arm]], after its grid is expanded. Any key that it omits comes from [training]."""

    name: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    structure: str | dict[str, str] = "Dense()"
    model: dict[str, Any] = Field(default_factory=dict)
    branch: str | None = None
    teacher: str | None = None
    distill: Positive = 1.0
    train: bool = True
    match: str | None = None
    by: Literal["time", "size"] = "time"
    width: str = "hidden"
    grid: dict[str, Any] = Field(default_factory=dict)


class Shipping(TomlTable):
    batch: _Batch = 1


class Config(TomlTable):
    format: Literal[1] = 1
    title: str | None = None
    task: str = "language"
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] = [0]
    checkpoint_seconds: _NotNegative = 60
    data: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)
    shipping: dict[str, Any] = Field(default_factory=dict)
    arm: list[dict[str, Any]] = Field(default_factory=list)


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
    raise ValueError(f"{key} = {fault['input']!r} in {where} does not fit; {wording(fault)}.")


def wording(fault: Mapping[str, Any]) -> str:
    """Returns pydantic's message for a fault, as the end of one of our sentences."""
    return fault["msg"].replace("Input should", "it should").removeprefix("Value error, ")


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
