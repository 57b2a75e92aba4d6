"""Say which path and instruction set are in use, or why not."""

import argparse

from .. import startup


def define(parser: argparse.ArgumentParser) -> None:
    """The command takes no arguments."""


def execute(options: argparse.Namespace) -> None:
    startup.start_tensorflow()
    from compressproj import kernels
    from compressproj.backend import paths
    from compressproj.reporting import machine

    library, lines = kernels.load(), machine.describe()
    if library.problem:
        path = f"einsum, because {library.problem}"
    elif paths.accelerators():
        path = "einsum, because an accelerator is visible; the native path is for the CPU"
    else:
        path = "native"
    found = {"available": ", ".join(library.instruction_sets), "library": library.file}
    head = {"path": path, "instruction_set": lines["instruction_set"]}
    for key, value in (head | found | lines).items():
        print(f"{key.replace('_', ' '):17}{value or 'none'}")
