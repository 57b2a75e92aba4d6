"""The file from which a search is resumed. It holds JSON and arrays, and no code."""

import contextlib
import hashlib
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.core import files
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.models import tree
from compressproj.reporting.rows import Row
from compressproj.searching import moves
from compressproj.searching.costs import Layout
from compressproj.searching.evaluation import Evaluator, ScoredFile
from compressproj.searching.matrix_forms import Form
from compressproj.searching.moves import Move, Step, Version
from compressproj.searching.search import MARGIN, State

FORMAT = 1
FILE = "search.npz"

_OPTIMIZER = "adam by fan-in"
_VERSIONS = ("base", "best", "pending")
_NUMBERS = ("tolerance", "share", "rate", "doubts", "history")
_REMEDY = "remove it to start again, or choose another folder"


class Folder:
    """Writes and reads the state of a search of one given model, with one set of `settings`.

    A setting of None, as `higher_is_better` may be, matches any that the folder holds.
    """

    def __init__(self, path: Path, given: Layer, settings: Row) -> None:
        digest = hashlib.sha256()
        for weight in given.weights:
            array = np.ascontiguousarray(weight)  # A folder may be from when masks were int32.
            digest.update((array.astype(np.int32) if array.dtype == np.int64 else array).tobytes())
        self._file, self._settings = path / FILE, {"model": digest.hexdigest()[:16]} | settings
        if path.exists() and not path.is_dir():
            raise ValueError(f"The folder {path} is a file; give a folder for the search.")
        self._paths: list[str] = []

    def write(self, state: State) -> None:
        versions = {key: own for key in _VERSIONS if (own := getattr(state, key))}
        record = {key: getattr(state, key) for key in (*_NUMBERS, "step", "banned", "metric")} | {
            "format": FORMAT,
            "optimizer": _OPTIMIZER,
            "settings": self._settings | {"higher_is_better": state.higher_is_better},
            "layers": self._paths,
            "layouts": {key: vars(own.layout) for key, own in versions.items()},
        }
        arrays: dict[str, Any] = {
            f"{key}/{index}": np.asarray(weight)
            for key, own in versions.items()
            for index, weight in enumerate(own.model.weights)
        }
        if winner := state.winner:
            record["winner"] = [winner.quality, winner.lost, winner.file.is_int8]
            arrays["winner"] = np.frombuffer(winner.file.content, np.uint8)
        with files.replacing(self._file) as draft:
            np.savez(draft, record=np.frombuffer(json.dumps(record).encode(), np.uint8), **arrays)

    def read(self, evaluator: Evaluator) -> State | None:
        """The stored state, or None if there is no file yet. Call this before `write`."""
        self._paths = [path for path, _ in tree.walk(evaluator.dense)]
        if not self._file.exists():
            return None
        with self._reading(), self._file.open("rb") as stream, np.load(stream) as archive:
            stored = dict(archive)
            record = json.loads(stored["record"].tobytes())
            found = record["format"]
        files.check_format(self._file, found, FORMAT)
        with self._reading():
            differing = self._differing(record)
            if not differing:
                return _state(record, stored, evaluator, self._renaming(record))
        raise ValueError(
            f"{self._file} is of a search with another {' and '.join(differing)}; give the same "
            f"again, {_REMEDY}."
        )

    def _differing(self, record: Row) -> list[str]:
        """What the stored search differs in from this one, in words."""
        theirs, own = record["settings"], self._settings
        keys = [
            key for key in own if theirs[key] != own[key] and None not in (theirs[key], own[key])
        ]
        if keys:
            return keys
        if "layers" in record:
            return [] if len(record["layers"]) == len(self._paths) else ["model"]
        layouts = record["layouts"].values()  # An older file can be matched by its names alone.
        names = {name for layout in layouts for name in layout["widths"]}
        names |= {name.rpartition("/")[0] for layout in layouts for name in layout["forms"]}
        return [] if names <= {*self._paths} else [f"naming of the layers ({', '.join(names)})"]

    def _renaming(self, record: Row) -> Callable[[str], str]:
        """Maps stored paths to present ones. A model that is built again has new layer names."""
        paths = dict(zip(record.get("layers", self._paths), self._paths, strict=True))

        def renamed(name: str) -> str:
            path, _, matrix = name.rpartition("/")
            return paths[name] if name in paths else f"{paths[path]}/{matrix}"

        return renamed

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, EOFError, OSError, zipfile.BadZipFile) as error:
            raise ValueError(f"{self._file} is damaged, or of no search; {_REMEDY}.") from error


def _state(record: Row, stored: Row, evaluator: Evaluator, renamed: Callable[[str], str]) -> State:
    def move(name: str, value: int | list) -> Move:
        return Move(renamed(name), value if isinstance(value, int) else Form(*value))

    versions: dict[str, Any] = {}
    for key, own in record["layouts"].items():
        layout = Layout()
        for pair in (own["widths"] | own["forms"]).items():
            layout = layout.changed(*move(*pair))
        model = moves.rebuilt(evaluator.dense, evaluator.sample, layout)
        model.set_weights([stored[f"{key}/{index}"] for index in range(len(model.weights))])
        versions[key] = Version(model, layout)
    step = record["step"]
    state = State(
        **versions,
        **{key: record[key] for key in _NUMBERS},
        step=step and Step([move(*pair) for pair in step[0]], *step[1:]),
        banned=[move(*pair) for pair in record["banned"]],
        higher_is_better=record["settings"]["higher_is_better"],
    )
    if record.get("optimizer") != _OPTIMIZER:  # Its learning rate is of another optimizer.
        state.rate = None
    model = compressing.freeze(state.best.model, check=False) if state.best else evaluator.given
    if "winner" in record:
        quality, lost, is_int8 = record["winner"]
        file = RuntimeFile(model, stored["winner"].tobytes(), is_int8)
        state.metric, state.winner = record["metric"], ScoredFile(file, quality, lost)
    elif state.best:  # An older file has the scores in its history, but not the metric's name.
        limit = MARGIN * record["settings"]["max_loss"]
        quality, lost = [(r["quality"], r["lost"]) for r in state.history if r["lost"] <= limit][-1]
        given = quality + (lost if state.higher_is_better else -lost)
        state.metric = {"name": None, "valid": given, "test": None}
        state.winner = ScoredFile(evaluator.exported(model, record["tolerance"]), quality, lost)
    return state
