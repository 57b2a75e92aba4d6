"""The `compressproj` command: picks a command, parses its flags, and turns errors into a line."""

import atexit
import difflib
import errno
import io
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from absl import flags

from . import startup, stopping
from .commands import bench, info, report, run, shrink

COMMANDS = {"run": run, "report": report, "shrink": shrink, "bench": bench, "info": info}
_REMEDIES = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "make room, and repeat the command"),
    **dict.fromkeys([errno.EROFS, errno.EACCES], "mend the permissions, and repeat the command"),
}


def main(arguments: Sequence[str] | None = None) -> None:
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
    return str(error) if isinstance(error, ValueError | OSError | flags.Error) else None


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print("usage: compressproj COMMAND [--help]\n")
        for name, command in COMMANDS.items():
            print(f"  {name:8}{command.__doc__}")
        return
    name = arguments[0]
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1) or list(COMMANDS)
        raise ValueError(f"Unknown command {name!r}; use {' or '.join(nearest)}.")
    command, options = COMMANDS[name], flags.FlagValues()
    command.define(options)
    if {"-h", "--help"} & set(arguments):
        print(f"usage: compressproj {name} {command.USAGE}\n\n{command.__doc__}\n")
        for flag in map(options.__getitem__, options):
            default = "" if flag.default in (None, [], False) else f" (default {flag.default})"
            print(f"  --{flag.name:11}{flag.help.partition(';' + chr(10))[0]}{default}")
        return
    positional = options(arguments)[1:]
    if len(positional) not in command.POSITIONAL:
        cause = f"Unexpected {positional[-1]!r}" if positional else "An argument is missing"
        raise ValueError(f"{cause}; usage: compressproj {name} {command.USAGE}")
    command.execute(options, *positional)
