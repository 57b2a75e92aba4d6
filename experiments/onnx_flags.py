"""The flags with which a command reads an ONNX file. They are the arguments of `cp.from_onnx`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for an ONNX file (each may be repeated)").add_argument
    for flag, (form, read, description) in _FLAGS.items():
        add(
            f"--{flag}",
            action="append",
            default=[],
            type=_pair(form, read),
            metavar=form,
            help=description,
        )
    add("--output", action="append", default=[], metavar="NAME", help="keep only such outputs")


def is_onnx(path: Path) -> bool:
    """Unlike the library's own test, this runs before TensorFlow has loaded."""
    return path.suffix.lower() == ".onnx"


def check(options: argparse.Namespace, *paths: Path | None) -> None:
    given = [flag for flag in (*_FLAGS, "output") if getattr(options, flag)]
    if given and not any(path and is_onnx(path) for path in paths):
        raise ValueError(f"--{given[0]} is for an .onnx file; remove it.")


def model(path: Path, options: argparse.Namespace) -> Any:
    from compressproj.importers.onnx.arguments import Arguments
    from compressproj.importers.onnx.importing import imported

    constants, shapes, state = (dict(getattr(options, flag)) for flag in _FLAGS)
    try:
        return imported(Arguments(path, constants, shapes, state, options.output, as_flags=True))
    except ImportError as error:
        raise ValueError(error) from None


def _sizes(text: str) -> tuple[int | None, ...]:
    return tuple(None if size.strip() in ("_", "None") else int(size) for size in text.split(","))


def _pair(form: str, read: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def parsed(text: str) -> tuple[str, Any]:
        try:
            name, value = text.split("=")
            return name, read(value)
        except ValueError:
            raise argparse.ArgumentTypeError(f"give {form}, got {text!r}") from None

    return parsed


_FLAGS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "constant": ("INPUT=VALUE", json.loads, "a fixed value, as in sr=16000"),
    "shape": ("INPUT=SIZES", _sizes, "a shape with _ for a free axis, as in input=_,576"),
    "state": ("INPUT=OUTPUT", str, "an input that is a state, and the output that it gets back"),
}
