"""What each file of a run must hold. A reader gives all of it, or names the file as damaged."""

import contextlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import Field, FiniteFloat

from compressproj.core import files

from ..config.schema import ADDED_KEYS, Count, Shipping, Training, wording

FORMAT = 1

# A point of a trial's curves has the keys of `_PointSchema`.
Point = dict[str, float | None]


class _Schema(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, protected_namespaces=())


class _PointSchema(_Schema):
    model_config = pydantic.ConfigDict(extra="forbid")

    step: int
    loss: float | None
    valid: float | None
    learning_rate: float
    sparsity: float
    target: float | None


class _Curves(_Schema):
    seconds: float
    processor_seconds: float
    history: list[_PointSchema]


class ProgressSchema(_Curves):
    """The part of a checkpoint that is not an array."""

    step: Annotated[int, Field(ge=0)]
    losses: list[float]
    globs: list[str] = []


class _Quality(_Schema):
    valid: FiniteFloat
    test: FiniteFloat


class ResultSchema(_Curves):
    """The contents of a trial's `result.json`."""

    seed: int
    metric: _Quality | None
    notes: list[str]
    machine: dict[str, Any]


class _Definition(_Schema):
    structure: str
    model: dict[str, Any]
    training: Training
    branch: "_Definition | None"
    teacher: "_Definition | None" = None
    train: bool

    @pydantic.field_validator("training")
    @classmethod
    def _spelt_out(cls, training: Training) -> Training:
        if missing := Training.model_fields.keys() - training.model_fields_set - {*ADDED_KEYS}:
            raise ValueError(f"it lacks {min(missing)}")
        return training


class _Metric(_Schema):
    name: str
    higher_is_better: bool | int


class _Data(_Schema):
    sha256: str | int


class _Control(_Schema):
    arm: str
    by: Literal["time", "size"]
    key: str
    width: Count


class RecordSchema(_Schema):
    """The contents of a run's `run.json`."""

    title: str
    about: str
    metric: _Metric
    seeds: Annotated[list[int], Field(min_length=1)]
    arms: Annotated[dict[str, _Definition], Field(min_length=1)]
    data: _Data
    controls: dict[str, _Control] = {}
    shipping: Shipping = Shipping()
    task_sha256: str | None = None
    earlier_task_sha256: list[str] = []

    @pydantic.model_validator(mode="after")
    def _lists_its_controls(self) -> "RecordSchema":
        for name, control in self.controls.items():
            if missing := {name, control.arm} - self.arms.keys():
                raise ValueError(f"it lacks the arm {min(missing)}")
        return self


def write_json(file: Path, data: Mapping[str, Any]) -> None:
    files.write_text(file, json.dumps({"format": FORMAT, **data}, indent=1) + "\n")


def read_json(file: Path, kind: type[_Schema], remedy: str) -> dict[str, Any]:
    with reading(file, remedy):
        text = file.read_bytes()
    return parse(text, file, kind, remedy)


def parse(text: str | bytes, file: Path, kind: type[_Schema], remedy: str) -> dict[str, Any]:
    """`text` is the JSON that `file` holds."""
    with reading(file, remedy):
        data = json.loads(text)
        if not isinstance(data, dict) or type(data.get("format")) is not int:
            raise ValueError("it states no format")
        if data["format"] == FORMAT:
            check(data, kind)
    files.check_format(file, data["format"], FORMAT)
    return data


def check(data: Mapping[str, Any], kind: type[_Schema]) -> None:
    try:
        kind.model_validate(data)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        cause = f"it lacks {key}" if fault["type"] == "missing" else f"{key}: {wording(fault)}"
        raise ValueError(cause) from None


def read_arrays(file: Path, remedy: str) -> dict[str, np.ndarray]:
    check_archive(file, remedy)  # NumPy allocates what a header claims before it reads on.
    with reading(file, remedy), np.load(file) as arrays:
        return dict(arrays)


def check_archive(file: Path, remedy: str, *members: str) -> None:
    """Verifies every checksum, and that `members` are there."""
    with reading(file, remedy), zipfile.ZipFile(file) as archive:
        if member := archive.testzip():
            raise ValueError(f"{member} fails its checksum")
        if missing := set(members) - set(archive.namelist()):
            raise ValueError(f"it lacks {min(missing)}")


@contextlib.contextmanager
def reading(file: Path, remedy: str) -> Iterator[None]:
    """Reports any error inside as damage to `file`. `remedy` is for a user who has no copy."""
    try:
        yield
    except FileNotFoundError:
        raise ValueError(f"{file} is missing; restore it, or {remedy}.") from None
    except PermissionError:
        raise
    except files.READ_ERRORS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise ValueError(f"{file} is damaged ({cause}); restore it, or {remedy}.") from None
