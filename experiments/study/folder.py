"""A run folder: what it holds, and which run may write to it. `docs/formats.md` describes it."""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from compressproj import files
from compressproj.reporting import report

FORMAT = 1
RECORD, SAMPLE = "run.json", "sample.npz"
RESULT, CHECKPOINT = "result.json", "checkpoint.npz"
MODEL, TRAINABLE = "model.keras", "trainable.keras"
_CODE, _EARLIER_CODE = "task_sha256", "earlier_task_sha256"
_ARMS = "arms/*-" + "[0-9a-f]" * 8


def trial(folder: Path, arm: str, seed: int) -> Path:
    """Where one seed of one arm keeps its files."""
    readable = "-".join(re.findall(r"[a-z0-9]+(?:\.\d+)?", arm.lower().replace("×", "x")))[:48]
    digest = hashlib.sha256(arm.encode("utf-8", "backslashreplace")).hexdigest()[:8]
    return folder / "arms" / f"{readable or 'arm'}-{digest}" / f"seed-{seed}"


def write_json(file: Path, data: Mapping[str, Any]) -> None:
    files.write_text(file, json.dumps({"format": FORMAT, **data}, indent=1) + "\n")


def read_json(file: Path, *keys: str) -> dict[str, Any]:
    """`keys` are those that it must have."""
    try:
        data = json.loads(file.read_bytes())
        found = data["format"]
        if found == FORMAT and (missing := set(keys) - set(data)):
            raise ValueError(f"it lacks {min(missing)!r}")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is damaged ({error}); restore or remove it.") from None
    files.check_format(file, found, FORMAT)
    return data


def record(folder: Path) -> dict[str, Any]:
    found = read_json(folder / RECORD, "arms", "seeds", "data", "metric", "title", "about")
    for definition in found["arms"].values():
        while definition:  # A key that a record lacks had no effect on its run.
            definition["training"].setdefault("average_last", 0)
            definition = definition["branch"]
    return found


def notes(folder: Path) -> list[str]:
    """What a reader of the results must know about the run as a whole."""
    changed = (
        f"The code of the task was changed after {folder.resolve().name} had begun, so some of its "
        "training ran other code. If that matters, start anew with --overwrite."
    )
    return [changed] if record(folder).get(_EARLIER_CODE) else []


def result(folder: Path, arm: str, seed: int) -> dict[str, Any] | None:
    """None, if that seed of the arm has not finished."""
    file = trial(folder, arm, seed) / RESULT
    return (
        read_json(file, "seed", "metric", "history", "seconds", "notes") if file.exists() else None
    )


@contextlib.contextmanager
def claimed(folder: Path, new: Mapping[str, Any], overwrite: bool) -> Iterator[None]:
    """Locks the folder, and records the run in it. What it holds must be a part of that run."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"Another run is writing to {folder}; wait for it, or choose another --out."
        ) from None
    try:
        if overwrite and not _interrupted(folder, new):
            _clear(folder)
        elif difference := _difference(folder, new):
            raise ValueError(
                f"{folder} already holds results ({difference}); "
                "choose another --out, or add --overwrite."
            )
        for draft in list(folder.glob(f"{_ARMS}/seed-*/.writing-*")):  # What a killed run left.
            shutil.rmtree(draft)
        write_json(folder / RECORD, {**new, _EARLIER_CODE: _earlier_code(folder, new)})
        yield
    finally:
        lock.release()


def _begun(folder: Path) -> list[Path]:
    found = folder.glob(f"{_ARMS}/seed-*")
    return [path for path in found if (path / RESULT).exists() or (path / CHECKPOINT).exists()]


def _earlier_code(folder: Path, new: Mapping[str, Any]) -> list[str]:
    """The digests of the task's file under which the folder has been trained before."""
    if not _begun(folder):
        return []
    old = record(folder)
    before = old.get(_CODE)
    return old.get(_EARLIER_CODE, []) + ([before] if before and before != new[_CODE] else [])


def _interrupted(folder: Path, new: Mapping[str, Any]) -> bool:
    """Whether this very run has stopped short there: a command with --overwrite resumes too."""
    try:
        old = record(folder)
    except (ValueError, OSError):
        return False
    same = all(old.get(key) == value for key, value in json.loads(json.dumps(new)).items())
    return same and not (folder / "report.json").exists()


def _clear(folder: Path) -> None:
    """Only what a run writes."""
    for arm in list(folder.glob(_ARMS)):
        shutil.rmtree(arm)
    for pattern in (*report.FILES, "curves.csv"):
        (folder / pattern).unlink(missing_ok=True)


def _difference(folder: Path, new: Mapping[str, Any]) -> str | None:
    if not (folder / RECORD).exists():
        return next(
            (file.name for file in [*sorted(folder.glob("report.*")), *_begun(folder)]), None
        )
    old, begun = record(folder), set(_begun(folder))
    if begun and (old["data"]["sha256"], old["metric"]) != (new["data"]["sha256"], new["metric"]):
        return "of other data"
    for name, definition in old["arms"].items():
        for seed in (s for s in old["seeds"] if trial(folder, name, s) in begun):
            if name not in new["arms"] or seed not in new["seeds"]:
                return f"of the arm {name} with seed {seed}, which this run lacks"
            if change := _change(definition, new["arms"][name], name):
                return change
    return None


def _change(old: Any, new: Any, name: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        changes = (_change(value, new.get(key), f"{name}, {key}") for key, value in old.items())
        return next(filter(None, changes), None)
    return None if old == new else f"{name} was {old}, and is now {new}"
