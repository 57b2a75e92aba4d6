"""The keys of a config. Those of [data] and [model] are the arguments of the task."""

from typing import Annotated, Any, Literal

from pydantic import Field

from .. import limits
from .durations import Duration
from .tables import Positive, Share, TomlTable

_NotNegative = Annotated[float, Field(ge=0)]
DURATIONS = ("steps", "warmup", "hold", "decay_every", "average_last", "validate_every")


class Training(TomlTable):
    steps: Duration = 600
    batch: Annotated[int, Field(ge=1, le=limits.BATCH)] = 32
    optimizer: Literal["adam", "sgd", "rmsprop"] = "adam"
    learning_rate: Positive = 0.01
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


class ArmTable(Training):
    """One [[arm]], after its grid is expanded. Any key that it omits comes from [training]."""

    name: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    structure: str | dict[str, str] = "Dense()"
    model: dict[str, Any] = Field(default_factory=dict)
    branch: str | None = None
    teacher: str | None = None
    distill: Positive = 1.0
    train: bool = True
    grid: dict[str, Any] = Field(default_factory=dict)


class Config(TomlTable):
    format: Literal[1] = 1
    title: str | None = None
    task: str = "language"
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] = [0]
    checkpoint_seconds: _NotNegative = 60
    data: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)
    arm: list[dict[str, Any]] = Field(default_factory=list)
