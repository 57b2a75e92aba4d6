"""A run folder: what it holds, and which run may write to it. `docs/formats.md` describes it."""

import contextlib
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import keras

import compressproj as cp
from compressproj.core import files
from compressproj.core.parsable import former_defaults
from compressproj.reporting import report
from compressproj.structures.parsing import parse_plan

from .. import outputs
from ..config.arms import without_addresses
from ..config.schema import ADDED_KEYS
from ..data.text import MANUAL_COPY
from . import stored

RECORD, SAMPLE, MANUAL = "run.json", "sample.npz", MANUAL_COPY
RESULT, CHECKPOINT, EVENTS = "result.json", "checkpoint.npz", "events.out.tfevents.*"
MODEL, TRAINABLE = "model.keras", "trainable.keras"
_CODE, _EARLIER_CODE = "task_sha256", "earlier_task_sha256"
_TRIAL = re.compile(r"arms/.*-[0-9a-f]{8}/seed-\d+")
_NO_RECORD = "repeat the run with another --out"
_NO_MODEL = f"remove the {RESULT} of its folder and repeat the run, which trains it again"


def trial(folder: Path, arm: str, seed: int) -> Path:
    """Returns the folder in which one seed of one arm keeps its files."""
    readable = "-".join(re.findall(r"[a-z0-9]+(?:\.\d+)?", arm.lower().replace("×", "x")))[:48]
    digest = hashlib.sha256(arm.encode("utf-8", "backslashreplace")).hexdigest()[:8]
    return folder / "arms" / f"{readable or 'arm'}-{digest}" / f"seed-{seed}"


def record(folder: Path) -> dict[str, Any]:
    found = stored.read_json(folder / RECORD, stored.RecordSchema, _NO_RECORD)
    for definition in found["arms"].values():
        _complete(definition)
    return {"controls": {}, "shipping": {}} | found


def _complete(definition: dict[str, Any]) -> None:
    """Adds to an arm's definition what an earlier release left out of it."""
    definition["training"] = dict.fromkeys(ADDED_KEYS, 0) | definition["training"]
    definition["model"] = without_addresses(definition["model"])
    with contextlib.suppress(ValueError):  # A class of the user's may not have been imported.
        with former_defaults():
            structure = parse_plan(definition["structure"])
        definition["structure"] = repr(structure)
    for other in filter(None, [definition["branch"], definition.get("teacher")]):
        _complete(other)


def record_if_whole(folder: Path) -> dict[str, Any] | None:
    try:
        return record(folder)
    except ValueError:
        return None


def same_data(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Says whether the runs of two records have the same data and the same metric."""
    return one["data"]["sha256"] == other["data"]["sha256"] and one["metric"] == other["metric"]


def notes(folder: Path) -> list[str]:
    """Returns what a reader of the results must know about the run as a whole."""
    changed = (
        f"The code of the task was changed after {folder.resolve().name} had begun, so some of its "
        "training ran other code. If that matters, start anew with --overwrite."
    )
    return [changed] if record(folder).get(_EARLIER_CODE) else []


def result(folder: Path, arm: str, seed: int) -> dict[str, Any] | None:
    """Reads the result of one seed of an arm, or returns None if that has not finished."""
    if not (file := trial(folder, arm, seed) / RESULT).exists():
        return None
    remedy = "remove it and repeat the run, which trains that seed again"
    found = stored.read_json(file, stored.ResultSchema, remedy)
    with stored.reading(file, remedy):
        if found["seed"] != seed:
            raise ValueError(f"it is that of seed {found['seed']}")
        if found["metric"] and not found["history"]:
            raise ValueError("it lacks its history")
        if not found["metric"] and (not found["notes"] or file.with_name(MODEL).exists()):
            raise ValueError("it lacks its metric")
    return found


def has_begun(place: Path) -> bool:
    """Says whether the folder of a trial holds any of its training."""
    return bool(outputs.present(place, [RESULT, CHECKPOINT]))


def check_model(file: Path, needed: bool) -> None:
    """Names a model that is missing or damaged. That is an error if the command needs it."""
    try:
        stored.check_archive(file, _NO_MODEL, "config.json", "model.weights.h5")
    except ValueError as error:
        if needed:
            raise
        print(f"{error} This command goes on without it.", file=sys.stderr)


def load_model(file: Path) -> keras.Model:
    try:
        return cp.load(file)
    except ValueError as error:
        raise ValueError(f"{error} Or else {_NO_MODEL}.") from error


@contextlib.contextmanager
def claimed(
    folder: Path, new: Mapping[str, Any], overwrite: bool, check: Callable[[], None] | None = None
) -> Iterator[None]:
    """Locks the folder, and records the run `new` in it. Any results there must be of that run.

    `check` may still refuse the results that are kept. The run counts as interrupted until the
    block has ended.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise ValueError(
            f"Another run is writing to {folder}; wait for it, or choose another --out."
        ) from None
    with lock:
        _spare_users_files(folder)
        if overwrite and not interrupted(folder, new):
            _clear(folder, new)
        else:
            _check_same_run(folder, new)
        for place in _trials(folder):
            files.remove_stale_drafts(place / CHECKPOINT)
        if check:
            check()
        write_record(folder, new)
        yield
        outputs.unfinished(folder, "run").unlink(missing_ok=True)


def write_record(folder: Path, new: Mapping[str, Any]) -> None:
    """Records the run `new` as unfinished, in a folder that it has `claimed`."""
    stored.write_json(folder / RECORD, {**new, _EARLIER_CODE: _earlier_code(folder, new)})
    files.write_text(outputs.unfinished(folder, "run"), _identity(new))


def _trials(folder: Path) -> list[Path]:
    found = sorted(folder.glob("arms/*/seed-*"))
    return [place for place in found if _TRIAL.fullmatch(place.relative_to(folder).as_posix())]


def _listed(folder: Path, run: Mapping[str, Any]) -> set[Path]:
    return {trial(folder, name, seed) for name in run["arms"] for seed in run["seeds"]}


def _spare_users_files(folder: Path) -> None:
    if not record_if_whole(folder) and not _trials(folder):
        foreign = [*outputs.foreign_curves(folder), *outputs.foreign_plots(folder)]
        outputs.check_not_users(folder, [RECORD, SAMPLE, MANUAL, *foreign])


def _earlier_code(folder: Path, new: Mapping[str, Any]) -> list[str]:
    """Returns the digests of the task's file under which the folder has been trained before."""
    if not any(map(has_begun, _listed(folder, new))):
        return []
    old = record(folder)
    before = old.get(_CODE)
    return old.get(_EARLIER_CODE, []) + ([before] if before and before != new[_CODE] else [])


def _identity(run: Mapping[str, Any]) -> str:
    """A digest of all that decides the results. The machine and the paths do not."""
    decisive = [run["arms"], run["seeds"], run["data"]["sha256"], run["metric"], run.get(_CODE)]
    return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()


def interrupted(folder: Path, new: Mapping[str, Any]) -> bool:
    """Says whether this very run was interrupted in `folder`. If so, --overwrite resumes too."""
    mark = outputs.unfinished(folder, "run")
    if mark.is_file() and mark.read_bytes() == _identity(new).encode():
        return True  # A damaged record then raises an error, and no results are removed.
    old = record_if_whole(folder)
    ended = (folder / report.FILES[0]).exists() and not mark.exists()
    return old is not None and _identity(old) == _identity(new) and not ended


def _clear(folder: Path, new: Mapping[str, Any]) -> None:
    """Removes the files that a run writes, and no others.

    A result is removed before the files that it stands for.
    """
    old = record_if_whole(folder)
    earlier = _listed(folder, old) if old else set(_trials(folder))
    for place in sorted(earlier | _listed(folder, new)):
        if link := next((path for path in (place.parent, place) if path.is_symlink()), None):
            link.unlink()  # The link's target may belong to another run.
        files.remove_stale_drafts(place / CHECKPOINT)
        own = [place / name for name in (RESULT, CHECKPOINT, MODEL, TRAINABLE)]
        for file in [*own, *place.glob(EVENTS)]:
            file.unlink(missing_ok=True)
        for emptied in (place, place.parent):
            with contextlib.suppress(OSError):  # A folder stays if the user has files in it.
                emptied.rmdir()
    for name in (*report.FILES, outputs.CURVES, SAMPLE):
        (folder / name).unlink(missing_ok=True)


def _check_same_run(folder: Path, new: Mapping[str, Any]) -> None:
    begun = set(filter(has_begun, _trials(folder)))
    if not begun and not (folder / RECORD).exists():
        if found := outputs.present(folder, report.FILES):
            raise outputs.taken(folder, ", ".join(found))
        return
    old = record(folder)
    with stored.reading(folder / RECORD, _NO_RECORD):
        if unknown := begun & _listed(folder, new) - _listed(folder, old):
            raise ValueError(f"it does not list {min(unknown).relative_to(folder)}")
    if difference := _difference(folder, old, new, begun):
        raise outputs.taken(folder, f"{RECORD}: {difference}")


def _difference(
    folder: Path, old: Mapping[str, Any], new: Mapping[str, Any], begun: set[Path]
) -> str | None:
    for name, definition in old["arms"].items():
        for seed in (s for s in old["seeds"] if trial(folder, name, s) in begun):
            if not same_data(old, new):
                return "of other data"
            if name not in new["arms"] or seed not in new["seeds"]:
                return f"of the arm {name} with seed {seed}, which this run lacks"
            if change := _change(definition, new["arms"][name], name):
                return change
    return None


def _change(old: object, new: object, name: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        changes = (_change(value, new.get(key), f"{name}, {key}") for key, value in old.items())
        if "teacher" in new.keys() - old.keys():
            return f"{name} had no teacher, and now has one"
        return next(filter(None, changes), None)
    return None if old == new else f"{name} was {old}, and is now {new}"
