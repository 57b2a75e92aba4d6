"""What the kernel library is built from, and the name that it has for those sources.

`setup.py` runs this file and hands both to CMake, so it needs the standard library only.
"""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
SOURCES = FOLDER / "src"  # The TensorFlow ops.
INSTALLED_RUNTIME = FOLDER / "runtime"  # An installed package has its copy of runtime/src here.
RUNTIME = INSTALLED_RUNTIME if INSTALLED_RUNTIME.is_dir() else FOLDER.parents[1] / "runtime" / "src"
# The ops use nothing in these folders of runtime/src.
FOR_FROZEN_MODELS = ("fetches", "int8", "inference", "model")


def sources(folder: Path) -> list[Path]:
    """The files in `folder` and below it that the library is built from."""
    files = (file for file in folder.rglob("*") if file.suffix in (".h", ".cc", ".txt"))
    return sorted(f for f in files if f.relative_to(folder).parts[0] not in FOR_FROZEN_MODELS)


def library_name() -> str:
    """Holds a digest of the sources, so that a library built from others is never loaded."""
    digest = hashlib.sha256()
    for source in [*sources(SOURCES), *sources(RUNTIME)]:
        digest.update(source.read_bytes())
    return f"libcompressproj-{digest.hexdigest()[:12]}.so"
