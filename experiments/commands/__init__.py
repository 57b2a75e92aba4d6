"""One file a command, whose `define` adds its arguments to a parser, and whose `execute` runs it.

No command imports TensorFlow before it has checked what it can without.
"""

from pathlib import Path


def path(text: str) -> Path:
    """The type of an argument that names a file. A shell leaves the ~ in `--data=~/x` as it is."""
    return Path(text).expanduser()


def check_range(flag: str, value: int | None, least: int, most: int = 2**31 - 1) -> None:
    if value is not None and not least <= value <= most:
        raise ValueError(f"--{flag}={value} is out of range; give {least:,} to {most:,}.")
