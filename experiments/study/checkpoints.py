"""A trial's progress and its trainer's state in one file, which is replaced whole."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from compressproj.core import files

from . import stored
from .trainer import Trainer

_REMEDY = "remove it to train that seed from its start"


@dataclasses.dataclass
class TrialProgress:
    """How far a trial has come. `losses` are those of the steps since the last point.

    `globs` are those of its arm when it began, since they decide which variables its model has.
    """

    step: int = 0
    seconds: float = 0.0
    processor_seconds: float = 0.0
    history: list[stored.Point] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    globs: list[str] = dataclasses.field(default_factory=list)


def save(file: Path, trainer: Trainer, progress: dict[str, Any]) -> None:
    arrays: dict[str, Any] = trainer.state()
    with files.replacing(file) as draft:
        np.savez(draft, progress=json.dumps({"format": stored.FORMAT, **progress}), **arrays)


def read(file: Path) -> tuple[TrialProgress, dict[str, np.ndarray]]:
    """Returns the progress, and the arrays of the trainer."""
    arrays = stored.read_arrays(file, _REMEDY)
    with stored.reading(file, _REMEDY):
        text = str(arrays.pop("progress"))
    found = stored.parse(text, file, stored.ProgressSchema, _REMEDY)
    keys = found.keys() & stored.ProgressSchema.model_fields.keys()
    return TrialProgress(**{key: found[key] for key in keys}), arrays


def load(file: Path, trainer: Trainer) -> TrialProgress:
    """Restores the trainer, and returns the progress."""
    progress, arrays = read(file)
    with stored.reading(file, _REMEDY):
        trainer.restore(arrays, progress.step)
    return progress
