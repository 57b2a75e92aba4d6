"""A trial's state in one file, which is replaced whole."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from compressproj import files

from .trainer import Trainer

FORMAT = 1


def save(file: Path, trainer: Trainer, progress: dict[str, Any]) -> None:
    arrays: dict[str, Any] = trainer.state()
    with files.replacing(file) as draft:
        np.savez(draft, progress=json.dumps({"format": FORMAT, **progress}), **arrays)


def load(file: Path, trainer: Trainer) -> dict[str, Any]:
    """Restores the trainer, and returns the progress."""
    try:
        with np.load(file) as stored:
            arrays = dict(stored)
        progress = json.loads(str(arrays.pop("progress")))
        if (found := progress.pop("format")) == FORMAT:
            trainer.restore(arrays)
    except (ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"Cannot resume from {file}: {error}; remove it to start that arm anew."
        ) from None
    files.check_format(file, found, FORMAT)
    return progress
