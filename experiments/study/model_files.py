"""Checks and loads the models of a finished trial. Its result says which must exist."""

import sys
from pathlib import Path

import keras

import compressproj as cp

from . import folder, stored


def check(file: Path, needed: bool) -> None:
    """Names a model that is missing or damaged. That is an error if the command needs it."""
    try:
        stored.check_archive(file, _remedy(file), "config.json", "model.weights.h5")
    except ValueError as error:
        if needed:
            raise
        print(f"{error} This command goes on without it.", file=sys.stderr)


def load(file: Path) -> keras.Model:
    try:
        return cp.load(file)
    except ValueError as error:
        raise ValueError(f"{error} Or else {_remedy(file)}.") from error


def _remedy(file: Path) -> str:
    return f"remove the {folder.RESULT} of its folder and repeat the run, which trains it again"
