"""Another name for a path that TensorFlow cannot open: it reads globs, and takes UTF-8 alone."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_ODD = re.compile(r"[*?\[\]\\\ud800-\udfff]")  # Python holds other bytes as surrogates.


@contextlib.contextmanager
def plainly_named(path: Path) -> Iterator[Path]:
    """Yields `path`, or else a link to it. It may be the prefix of a checkpoint's files."""
    if not _ODD.search(path.absolute().as_posix()):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        if _ODD.search(Path(folder).as_posix()):
            raise ValueError(
                f"TensorFlow cannot open {path}, whose path has brackets, *, ?, \\ or bytes that "
                "are not UTF-8; rename it, or set TMPDIR to a folder that has none."
            )
        alias, path = Path(folder, "alias" + _ODD.sub("_", path.suffix)), path.absolute()
        if path.exists():
            alias.symlink_to(path)
        for file in [] if path.is_file() else path.parent.iterdir():
            if file.name.startswith(f"{path.name}."):
                Path(f"{alias}{file.name.removeprefix(path.name)}").symlink_to(file)
        yield alias
