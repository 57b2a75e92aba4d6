"""A trial's progress and its trainer's state in one file, which is replaced whole."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from compressproj.core import files

from . import stored
from .trainer import Trainer


@dataclasses.dataclass
class TrialProgress:
    """How far a trial has come. `losses` are those of the steps since the last point."""

    step: int = 0
    seconds: float = 0.0
    processor_seconds: float = 0.0
    history: list[stored.Point] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)


def save(file: Path, trainer: Trainer, progress: dict[str, Any]) -> None:
    arrays: dict[str, Any] = trainer.state()
    with files.replacing(file) as draft:
        np.savez(draft, progress=json.dumps({"format": stored.FORMAT, **progress}), **arrays)


def load(file: Path, trainer: Trainer) -> dict[str, Any]:
    """Restores the trainer, and returns the progress."""
    remedy = "remove it to train that seed from its start"
    arrays = stored.read_arrays(file, remedy)
    with stored.reading(file, remedy):
        text = str(arrays.pop("progress"))
    progress = stored.parse(text, file, stored.ProgressSchema, remedy)
    with stored.reading(file, remedy):
        trainer.restore(arrays, progress["step"])
    return {key: progress[key] for key in stored.ProgressSchema.model_fields}
