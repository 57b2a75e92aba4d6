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

SOURCES = Path(__file__).parent / "src"
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-pthread"]
WARNINGS = ["-Wall", "-Wextra"]

# Linked in this order. Where builds share an inline function of the standard library, the linker
# takes the first copy, which then runs on every processor that can reach it.
INSTRUCTION_SETS = {
    "portable": [],
    "avx2": ["-mavx2", "-mfma", "-mbmi", "-mpopcnt"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mbmi", "-mpopcnt"],
}


class BuildError(Exception):
    pass


def library_name() -> str:
    """Holds a digest of the sources, so that a library built from others is never loaded."""
    digest = hashlib.sha256()
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")]):
        digest.update(source.read_bytes())
    return f"libcompressproj-{digest.hexdigest()[:12]}.so"


def build(folder: Path, extra_flags: Sequence[str] = ()) -> Path:
    """Writes the library into `folder`, in place of older ones, and returns its path."""
    found = next(filter(shutil.which, ["c++", "g++", "clang++"]), "")
    compiler = shlex.split(os.environ.get("CXX") or found)
    if not compiler:
        raise BuildError("no C++ compiler was found")
    command = [*compiler, *FLAGS, *WARNINGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    command += extra_flags
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    units = [[str(SOURCES / name)] for name in ("ops.cc", "team.cc", "layout.cc")] + [
        [str(SOURCES / "engine.cc"), f"-DCOMPRESSPROJ_ISA={name}", *flags]
        for name, flags in INSTRUCTION_SETS.items()
        if x86 or name == "portable"
    ]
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


def _cores() -> int:
    """An import would load the whole package, and TensorFlow with it."""
    return runpy.run_path(str(Path(__file__).with_name("cores.py")))["usable"]()


def _run(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the compiler {command[0]!r} failed ({error})") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent)
    try:
        print(build(parser.parse_args().folder))
    except BuildError as error:
        raise SystemExit(f"Cannot build the kernels: {error}.") from None
