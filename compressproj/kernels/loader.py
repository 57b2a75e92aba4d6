"""Finds and loads the kernel library, and hands it the settings that its ops run with."""

import ctypes
import dataclasses
import functools
import itertools
import os
import sys
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from compressproj.kernels import build, cores

_FOLDER = Path(__file__).parent
_MOST_THREADS = 256


@dataclasses.dataclass(frozen=True)
class Library:
    """The loaded ops, or else the `problem`: the reason and the remedy."""

    problem: str | None = None
    file: Path | None = None
    ops: ModuleType | None = None
    instruction_sets: tuple[str, ...] = ()  # Those that this processor runs, the fastest last.
    _functions: ctypes.CDLL | None = dataclasses.field(default=None, repr=False)

    @property
    def instruction_set(self) -> str:
        """The fastest, unless the environment variable `COMPRESSPROJ_ISA` names another."""
        name = self._wanted_instruction_set()
        if name not in self.instruction_sets:
            raise ValueError(
                f"COMPRESSPROJ_ISA={name} cannot run on this processor; "
                f"unset it, or use one of {', '.join(self.instruction_sets)}."
            )
        return name

    @property
    def threads(self) -> int:
        """`COMPRESSPROJ_THREADS`, else TensorFlow's threads within an op, else one a core."""
        if own := os.environ.get("COMPRESSPROJ_THREADS"):
            if not (own.isascii() and own.isdigit() and 1 <= int(own) <= _MOST_THREADS):
                raise ValueError(
                    f"COMPRESSPROJ_THREADS must be a whole number from 1 to {_MOST_THREADS}, got "
                    f"{own!r}; correct it, or unset it for one thread on each core."
                )
            return int(own)
        setting = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
        chosen = tf.config.threading.get_intra_op_parallelism_threads()
        chosen = chosen or (int(setting) if setting.isdigit() else 0)
        return chosen if chosen > 0 else cores.usable()

    @property
    def can_update(self) -> bool:
        """Whether this TensorFlow lets the ops write into variables."""
        return self._functions is not None and bool(self._functions.compressproj_can_update())

    def _wanted_instruction_set(self) -> str:
        return os.environ.get("COMPRESSPROJ_ISA") or self.instruction_sets[-1]

    def _configure(self, instruction_set: str) -> None:
        """An instruction set that cannot run makes the ops fail, in whatever graph they are."""
        assert self._functions is not None
        known = instruction_set in self.instruction_sets
        number = self.instruction_sets.index(instruction_set) if known else -1
        self._functions.compressproj_configure(number, self.threads)


def load() -> Library:
    """Loads the library once. Each call hands it the instruction set and the number of threads.

    Those two belong to the process, and the ops read them as they run, so no graph holds them.
    """
    library = _open()
    if not library.problem:
        library._configure(library._wanted_instruction_set())
    return library


def ops() -> ModuleType:
    """Like `load().ops`, for a call that is about to be made: a bad setting raises here."""
    library = _open()
    if library.ops is None:
        raise RuntimeError(f"The native ops cannot run: {library.problem}")
    library._configure(library.instruction_set)
    return library.ops


@functools.cache
def _open() -> Library:
    remedy = (  # Without these flags, pip keeps what it has installed from a git URL.
        "Install a C++17 compiler (g++ or clang++), and repeat your pip install with "
        "--force-reinstall --no-deps --no-cache-dir."
    )
    file = _find()
    if file is None:
        return Library(f"the kernel library is not built for these sources. {remedy}")
    try:
        module = tf.load_op_library(str(file))
        functions = ctypes.CDLL(str(file))
        functions.compressproj_problem.restype = ctypes.c_char_p
        functions.compressproj_instruction_set.restype = ctypes.c_char_p
        problem = functions.compressproj_problem().decode()
    except (tf.errors.OpError, OSError, AttributeError) as error:
        problem = " ".join(str(error).split())
    if problem:
        where = f"with TensorFlow {tf.__version__}"
        return Library(f"the kernel library {file} does not load {where} ({problem}). {remedy}")
    names = itertools.takewhile(
        bool, map(functions.compressproj_instruction_set, itertools.count())
    )
    return Library(None, file, module, tuple(name.decode() for name in names), functions)


def _find() -> Path | None:
    if chosen := os.environ.get("COMPRESSPROJ_LIBRARY"):
        return Path(chosen).absolute()
    # In a checkout, the sources hide an installed copy of themselves; its library serves both.
    folders = [_FOLDER, *(Path(entry, "compressproj", "kernels") for entry in sys.path)]
    name = build.library_name()
    return next(((f / name).absolute() for f in folders if os.path.exists(f / name)), None)
