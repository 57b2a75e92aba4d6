"""Writes files whole or not at all, and checks the versions of those that are read."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if no error follows."""
    path = Path(path).resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            yield draft
            _put_in_place(draft, path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


def _put_in_place(draft: Path, path: Path) -> None:
    if draft.is_file():
        with draft.open("rb") as file:
            os.fsync(file.fileno())
    old = draft.with_name(f"{path.name}.old")
    try:
        if draft.is_dir() and path.is_dir():  # A folder can be renamed only onto an empty one.
            path.rename(old)
        draft.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8", "backslashreplace", newline="")


def check_format(file: Path, found: object, known: int) -> None:
    if found != known:
        raise ValueError(f"{file} has the format {found!r}, not {known}; upgrade compressproj.")
