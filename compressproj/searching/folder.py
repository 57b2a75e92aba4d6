"""The file from which a search is resumed. It holds numbers and names, and no code."""

import hashlib
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from keras.layers import Layer

from compressproj.core import files
from compressproj.reporting.rows import Row
from compressproj.searching.costs import Layout
from compressproj.searching.forms import Form
from compressproj.searching.search import State
from compressproj.searching.stepping import Move, Step, Version

FORMAT = 1
FILE = "search.npz"

_VERSIONS = ("base", "best", "pending")
_NUMBERS = ("tolerance", "share", "rate", "doubts", "history")
_REMEDY = "remove it to start again, or choose another folder"


class Folder:
    """Belongs to one given model and its `settings`."""

    def __init__(self, path: Path, given: Layer, settings: Row) -> None:
        digest = hashlib.sha256()
        for weight in given.weights:
            digest.update(np.ascontiguousarray(weight).tobytes())
        self._file, self._settings = path / FILE, {"model": digest.hexdigest()[:16]} | settings
        if path.exists() and not path.is_dir():
            raise ValueError(f"The folder {path} is a file; give a folder for the search.")

    def write(self, state: State) -> None:
        versions = {key: own for key in _VERSIONS if (own := getattr(state, key))}
        record = {key: getattr(state, key) for key in (*_NUMBERS, "step", "banned")} | {
            "format": FORMAT,
            "settings": self._settings,
            "layouts": {key: vars(own.layout) for key, own in versions.items()},
        }
        weights: dict[str, Any] = {
            f"{key}/{index}": np.asarray(weight)
            for key, own in versions.items()
            for index, weight in enumerate(own.model.weights)
        }
        with files.replacing(self._file) as draft:
            np.savez(draft, record=np.frombuffer(json.dumps(record).encode(), np.uint8), **weights)

    def read(self, build: Callable[[Layout], Layer]) -> State | None:
        """`build` gives a model in a layout. Without a file there is nothing to resume."""
        if not self._file.exists():
            return None
        try:
            with self._file.open("rb") as stream, np.load(stream) as stored:
                record = json.loads(stored["record"].tobytes())
                if (found := record["format"]) == FORMAT and record["settings"] == self._settings:
                    return _state(record, stored, build)
                theirs = {} if found != FORMAT else dict(record["settings"])
        except (ValueError, LookupError, TypeError, EOFError, OSError, zipfile.BadZipFile):
            raise ValueError(f"{self._file} is damaged, or of no search; {_REMEDY}.") from None
        files.check_format(self._file, found, FORMAT)
        differing = [key for key, own in self._settings.items() if theirs.get(key) != own]
        raise ValueError(
            f"{self._file} is of a search with another {' and '.join(differing)}; give the same "
            f"again, {_REMEDY}."
        )


def _state(record: Row, stored: np.lib.npyio.NpzFile, build: Callable[[Layout], Layer]) -> State:
    versions: dict[str, Any] = {}
    for key, own in record["layouts"].items():
        layout = Layout(own["widths"], {name: Form(*form) for name, form in own["forms"].items()})
        model = build(layout)
        model.set_weights([stored[f"{key}/{index}"] for index in range(len(model.weights))])
        versions[key] = Version(model, layout)
    step = record["step"] and Step(list(map(_move, record["step"][0])), *record["step"][1:])
    banned = list(map(_move, record["banned"]))
    return State(**versions, **{key: record[key] for key in _NUMBERS}, step=step, banned=banned)


def _move(stored: list) -> Move:
    name, value = stored
    return Move(name, value if isinstance(value, int) else Form(*value))
