"""The `compressproj` command: parses its arguments, runs it, and turns errors into a line."""

import argparse
import atexit
import difflib
import errno
import io
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from . import startup, stopping
from .commands import bench, export, info, report, run, shrink

COMMANDS = {
    "run": run,
    "report": report,
    "shrink": shrink,
    "export": export,
    "bench": bench,
    "info": info,
}
_REMEDIES = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "make room, and repeat the command"),
    **dict.fromkeys([errno.EROFS, errno.EACCES], "mend the permissions, and repeat the command"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A wrong argument ends in one line and status 1, as all bad input does."""
        raise ValueError(f"{message}; see {self.prog} --help.")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command, by default that of this process. One that fails raises `SystemExit`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale has no ± or ×.
        sys.stdout.reconfigure(errors="backslashreplace")
    with stopping.handled():
        try:
            _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        except KeyboardInterrupt as stop:
            _interrupted(str(stop))
        except Exception as error:
            # Libraries turn an interrupt into errors of their own. A failed write is reported even
            # after an interrupt.
            if stopping.asked() and not isinstance(error, OSError):
                _interrupted("")
            if _passed_through_users_task(error) or (message := _message(error)) is None:
                raise
            sys.exit(f"compressproj: {' '.join(message.split())}")
    if arguments is None:  # TensorFlow is slow to exit, and the command has succeeded by then.
        atexit.register(stopping.ignore)


def _interrupted(detail: str) -> NoReturn:
    print(f"\ncompressproj: interrupted. {detail}".rstrip(), file=sys.stderr)
    sys.exit(130)


def _passed_through_users_task(error: Exception) -> bool:
    """Says whether code in the user's own task file is in the traceback, which the user needs."""
    module = sys.modules.get(startup.TASK_MODULE)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return module is not None and any(frame.f_globals is vars(module) for frame in frames)


def _message(error: Exception) -> str | None:
    """Returns a line for a fault of the input or the machine. Our own faults keep a traceback."""
    if isinstance(error, OSError) and error.errno in _REMEDIES:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}. What was saved is whole; {_REMEDIES[error.errno]}."
    tf = sys.modules.get("tensorflow")  # TensorFlow raises nothing until it has been imported.
    if isinstance(error, MemoryError) or (
        tf and isinstance(error, tf.errors.ResourceExhaustedError)
    ):
        return "Out of memory. What was saved is whole; use a smaller model, batch or data set."
    if tf and isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError):
        return "A worker was lost. What was saved is whole; repeat the command on all workers."
    return str(error) if isinstance(error, ValueError | OSError) else None


def _dispatch(arguments: list[str]) -> None:
    parser = _Parser("compressproj")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        about = command.__doc__
        command.define(
            subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    if not arguments or arguments[0] == "help":
        arguments = ["--help"]
    try:
        options, unknown = parser.parse_known_args(arguments)
    except SystemExit:  # The parser has printed the help, which is no failure.
        return
    name = options.command
    if unknown:  # They may be further paths, after a flag.
        arguments.remove(name)
        options, unknown = subparsers.choices[name].parse_known_intermixed_args(arguments)
    if unknown:
        flags = [key.replace("_", "-") for key in vars(options)]
        nearest = difflib.get_close_matches(unknown[0].lstrip("-").partition("=")[0], flags, n=1)
        remedy = f"See compressproj {name} --help."
        if nearest and unknown[0].startswith("-"):
            remedy = f"Did you mean: {nearest[0]}?"
        raise ValueError(f"Unknown argument {unknown[0]!r}. {remedy}")
    COMMANDS[name].execute(options)
