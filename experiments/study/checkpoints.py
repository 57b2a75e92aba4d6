"""A trial's state in one file, which is replaced whole."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from compressproj.core import files

from . import stored
from .trainer import Trainer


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
