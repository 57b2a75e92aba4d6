"""Compiles the kernel library. `setup.py` runs this file, so it needs the standard library only.

To rebuild in place: `python compressproj/kernels/build.py`. `CXX` names the compiler, and
`CXXFLAGS` adds flags.
"""

import argparse
import concurrent.futures
import hashlib
import os
import platform
import runpy
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
SOURCES = FOLDER / "src"  # The TensorFlow ops.
INSTALLED_RUNTIME = FOLDER / "runtime"  # An installed package has its copy of runtime/src here.
RUNTIME = INSTALLED_RUNTIME if INSTALLED_RUNTIME.is_dir() else FOLDER.parents[1] / "runtime" / "src"
# The ops use nothing in these folders of runtime/src.
FOR_FROZEN_MODELS = ("fetches", "int8", "inference", "model")


class BuildError(Exception):
    pass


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


def build(folder: Path, extra_flags: Sequence[str] = ()) -> Path:
    """Writes the library into `folder`, in place of older ones, and returns its path."""
    found = next(filter(shutil.which, ["c++", "g++", "clang++"]), "")
    compiler = shlex.split(os.environ.get("CXX") or found)
    if not compiler:
        raise BuildError("no C++ compiler was found")
    common, instruction_sets = _flags()
    command = [*compiler, *common, f"-I{RUNTIME}", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    command += extra_flags
    units = _units(instruction_sets)
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / library_name()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        objects = [f"{scratch}/{number}.o" for number in range(len(units))]
        jobs = [[*command, "-c", *u, "-o", o] for u, o in zip(units, objects, strict=True)]
        with concurrent.futures.ThreadPoolExecutor(_cores()) as pool:
            list(pool.map(_run, reversed(jobs)))  # The slowest first.
        _run([*command, "-shared", *objects, "-ldl", "-o", f"{scratch}/library"])
        os.replace(f"{scratch}/library", library)
    for older in set(folder.glob("libcompressproj-*.so")) - {library}:
        older.unlink()
    return library


def _flags() -> tuple[list[str], dict[str, list[str]]]:
    """The flags of every file, and those of each instruction set. CMake reads the same table."""
    lines = (RUNTIME / "flags.txt").read_text("utf-8").splitlines()
    pairs = (line.split(":", 1) for line in lines if line and not line.startswith("#"))
    table = {name: flags.split() for name, flags in pairs}
    return table.pop("all"), table


def _units(instruction_sets: dict[str, list[str]]) -> list[list[str]]:
    """The arguments that compile each object, in the order of linking that `flags.txt` explains."""
    engine = RUNTIME / "engine" / "engine.cc"
    files = [*sources(SOURCES), *sources(RUNTIME)]
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return [[str(file)] for file in files if file.suffix == ".cc" and file != engine] + [
        [str(engine), f"-DCOMPRESSPROJ_ISA={name}", *flags]
        for name, flags in instruction_sets.items()
        if x86 or name == "portable"
    ]


def _cores() -> int:
    """An import would load the whole package, and TensorFlow with it."""
    return runpy.run_path(str(FOLDER / "cores.py"))["usable"]()


def _run(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the compiler {command[0]!r} failed ({error})") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    try:
        print(build(parser.parse_args().folder))
    except BuildError as error:
        raise SystemExit(f"Cannot build the kernels: {error}.") from None
