"""What a user says about an ONNX file, and how an error spells that out for them."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np


class Blank(str):
    """Stands in a suggested call where only the user knows the value."""

    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Those of `from_onnx`. With `as_flags`, they have come from the command line."""

    path: Path
    constants: Mapping[str, Any]
    shapes: Mapping[str, Sequence[Any]]
    state: Mapping[str, str]
    outputs: Sequence[str]
    as_flags: bool = False

    def call(self, outputs: Sequence[str] = (), **more: Mapping[str, Any]) -> str:
        """These arguments and `more`, as a user would type them."""
        short = {k: v if np.size(v) == 1 else Blank("...") for k, v in self.constants.items()}
        own = {"constants": short, "shapes": self.shapes, "state": self.state}
        named = {name: {**given, **more.get(name, {})} for name, given in own.items()}
        outputs = list(outputs or self.outputs)
        if not self.as_flags:
            texts = [f"{k}={v!r}" for k, v in {**named, "outputs": outputs}.items() if v]
            return f"cp.from_onnx({', '.join([repr(str(self.path)), *texts])})"
        named["shapes"] = {
            k: ",".join(str(n or "_") for n in v) for k, v in named["shapes"].items()
        }
        flags = [
            (name.removesuffix("s"), f"{k}={v}") for name in named for k, v in named[name].items()
        ]
        flags += [("output", name) for name in outputs]
        return " ".join(f"--{flag} {shlex.quote(text)}" for flag, text in flags)
