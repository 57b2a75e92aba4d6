"""Time our layers beside Keras, PyTorch and tfmot."""

import argparse

from .. import outputs, startup
from . import check_range


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--case", action="append", default=[], help="the cases to run, such as 'train-*'; else all")
    add("--rounds", type=int, default=7, help="turns that each contender gets (default 7)")
    outputs.define(parser, "a folder for bench.json and bench.md")


def execute(options: argparse.Namespace) -> None:
    check_range("rounds", options.rounds, 1)
    if folder := outputs.folder(options):
        outputs.check_free(folder, "bench", ["bench.json", "bench.md"], options.overwrite)
    startup.start_tensorflow()
    from ..benchmarks import suite

    suite.run(options.case, options.rounds, folder)
