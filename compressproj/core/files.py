"""Writes files whole or not at all, and checks those that are read.

A draft is written in a hidden folder beside its target. Its writer holds a lock for as long as that
folder exists. The system frees the lock of a killed process, which tells its draft from a live one.

Libraries for atomic writes hand out an open file. Keras and TensorFlow need a path, and a
SavedModel is a folder, so this module builds on `filelock` and the standard library instead.
"""

import contextlib
import lzma
import os
import re
import shutil
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock

# The readers of JSON, zip archives and arrays raise these for bytes that they cannot follow.
READ_ERRORS = (
    *(ValueError, LookupError, TypeError, EOFError, RuntimeError, SyntaxError, OSError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
)

_SCRATCH = re.compile(r"\.writing-[0-9a-f]{32}")
_CANNOT_LOCK = (OSError, NotImplementedError)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields the path of a draft, which takes the place of `path` if no error follows.

    The draft may become a file or a folder, and gets the permissions of what it replaces. A
    symbolic link stays, and its target is replaced.
    """
    target = Path(os.path.realpath(path))
    # Writers go by the suffix, which a link's target need not share.
    name = Path(path).name if os.path.islink(path) else target.name
    try:
        with contextlib.suppress(FileNotFoundError):
            target.stat()  # This raises for a loop of links.
            if not target.is_file() and not target.is_dir():
                raise ValueError(f"{path} is a device, a pipe or a socket; give a file's name.")
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_stale_drafts(target)
        with _scratch(target.parent) as scratch:
            yield scratch / name
            _put_in_place(scratch / name, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(target)) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8", "backslashreplace", newline="")


def check_format(file: Path, found: object, known: int) -> None:
    if found != known:
        raise ValueError(f"{file} has the format {found!r}, not {known}; upgrade compressproj.")


def unpacked_bytes(file: Path, suffix: str = "") -> int:
    """The size that a zip archive states for its members whose names end in `suffix`."""
    with zipfile.ZipFile(file) as archive:
        return sum(each.file_size for each in archive.infolist() if each.filename.endswith(suffix))


def remove_stale_drafts(beside: Path) -> None:
    """Removes what killed writers have left in the folder of that file."""
    for scratch in list(beside.parent.glob(".writing-*")):
        if _SCRATCH.fullmatch(scratch.name):
            # A draft that is locked, or that is another user's, stays.
            with contextlib.suppress(*_CANNOT_LOCK):
                with filelock.FileLock(_lock_file(scratch), timeout=0):
                    _discard(scratch)
                _lock_file(scratch).unlink()


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    scratch = parent / f".writing-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        stack.callback(_lock_file(scratch).unlink, missing_ok=True)
        # Some network drives have no locks. Nobody can then take this one and remove the draft.
        with contextlib.suppress(*_CANNOT_LOCK):
            stack.enter_context(filelock.FileLock(_lock_file(scratch), timeout=0))
        stack.callback(_discard, scratch)
        scratch.mkdir(0o700)
        yield scratch


def _lock_file(scratch: Path) -> Path:
    return scratch.with_name(f"{scratch.name}.lock")


def _aside(scratch: Path) -> Path:
    """Where a replaced folder waits while the draft is moved in. No draft has this name."""
    return scratch / scratch.name


def _discard(scratch: Path) -> None:
    for old in list(_aside(scratch).glob("*")):
        place = scratch.with_name(old.name)
        if not os.path.lexists(place):  # The draft never took its place.
            old.rename(place)
    shutil.rmtree(scratch, ignore_errors=True)


def _put_in_place(draft: Path, target: Path) -> None:
    for member in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
        if member.is_file():
            _flush(member)
        _inherit(member, target / member.relative_to(draft))
    if draft.is_dir() and target.is_dir():  # A folder can be renamed only onto an empty one.
        _aside(draft.parent).mkdir()
        target.rename(_aside(draft.parent) / target.name)
    draft.replace(target)
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        _flush(target.parent)


def _inherit(new: Path, old: Path) -> None:
    """Copies the group, the owner, the mode and any access list, as far as the system lets us."""
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    status = old.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):  # Only root can give a file away.
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with contextlib.suppress(OSError):  # Some drives keep no permissions.
        try:
            shutil.copystat(old, new)
        finally:
            os.utime(new)  # The old file's times have been copied too.


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
