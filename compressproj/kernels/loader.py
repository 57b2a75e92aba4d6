"""Finds and loads the kernel library, and reads the settings that its ops run with."""

import ctypes
import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

import tensorflow as tf

from compressproj.kernels import build, cores

_FOLDER = Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class Library:
    """The loaded ops, or else the `problem`: the reason and the remedy."""

    problem: str | None = None
    file: Path | None = None
    ops: Any = None
    instruction_sets: tuple[str, ...] = ()  # those that this processor runs, the fastest last

    @property
    def instruction_set(self) -> str:
        """The fastest, unless the environment variable `COMPRESSPROJ_ISA` names another."""
        name = os.environ.get("COMPRESSPROJ_ISA") or self.instruction_sets[-1]
        if name not in self.instruction_sets:
            raise ValueError(
                f"COMPRESSPROJ_ISA={name} cannot run on this processor; "
                f"unset it, or use one of {', '.join(self.instruction_sets)}."
            )
        return name

    @property
    def threads(self) -> int:
        """TensorFlow's number of threads within an op if one is set, or else one for each core."""
        setting = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
        chosen = tf.config.threading.get_intra_op_parallelism_threads()
        chosen = chosen or (int(setting) if setting.isdigit() else 0)
        return chosen if chosen > 0 else cores.usable()

    def settings(self) -> dict[str, int]:
        """The attributes that every op takes."""
        isa = list(build.INSTRUCTION_SETS).index(self.instruction_set)
        return {"isa": isa, "threads": self.threads}


@functools.cache
def load() -> Library:
    remedy = (
        "Install a C++17 compiler (g++ or clang++), then reinstall compressproj or run "
        f"`python {_FOLDER / 'build.py'}`."
    )
    file = _find()
    if file is None:
        return Library(f"the kernel library is not built for these sources. {remedy}")
    try:
        ops = tf.load_op_library(str(file))
        library = ctypes.CDLL(str(file))
        library.compressproj_problem.restype = ctypes.c_char_p
        problem = library.compressproj_problem().decode()
    except (tf.errors.OpError, OSError, AttributeError) as error:
        problem = " ".join(str(error).split())
    if problem:
        where = f"with TensorFlow {tf.__version__}"
        return Library(f"the kernel library {file} does not load {where} ({problem}). {remedy}")
    best = library.compressproj_best_isa()
    return Library(None, file, ops, tuple(build.INSTRUCTION_SETS)[: best + 1])


def _find() -> Path | None:
    if chosen := os.environ.get("COMPRESSPROJ_LIBRARY"):
        return Path(chosen).absolute()
    # In a checkout, the sources hide an installed copy of themselves; its library serves both.
    folders = [_FOLDER, *(Path(entry, "compressproj", "kernels") for entry in sys.path)]
    name = build.library_name()
    return next(((f / name).absolute() for f in folders if os.path.exists(f / name)), None)
