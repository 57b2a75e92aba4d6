"""The `compressproj` command: picks a command, parses its flags, and turns errors into a line."""

import difflib
import sys
from collections.abc import Sequence

from absl import flags

from .commands import bench, info, report, run

COMMANDS = {"run": run, "report": report, "bench": bench, "info": info}


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (ValueError, OSError, flags.Error) as error:
        sys.exit(f"compressproj: {' '.join(str(error).split())}")
    except KeyboardInterrupt as stop:
        print(f"\ncompressproj: interrupted. {stop}".rstrip(), file=sys.stderr)
        sys.exit(130)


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
