"""Time our layers beside Keras, PyTorch and tfmot."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import outputs, startup, stopping
from . import check_range

if TYPE_CHECKING:
    from ..benchmarks.results import MeasuredCase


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
    from compressproj.core import files
    from compressproj.reporting import machine

    from ..benchmarks import results, suite

    mark = outputs.unfinished(folder, "bench") if folder else None
    setting = {"machine": machine.describe(), "rounds": options.rounds}
    done = _measured_before(mark, setting) if mark else {}

    def keep(case: "MeasuredCase") -> None:
        done[case["name"]] = case
        if mark:
            files.write_text(mark, json.dumps({"setting": setting, "cases": done}))
        print(results.text(case), flush=True)

    measured = suite.run(options.case, options.rounds, keep, done)
    if folder and mark:
        files.write_text(folder / "bench.json", json.dumps(measured, indent=1) + "\n")
        files.write_text(folder / "bench.md", results.markdown(measured))
        stopping.let_finish()
        mark.unlink(missing_ok=True)


def _measured_before(mark: Path, setting: dict[str, Any]) -> dict[str, "MeasuredCase"]:
    """Returns the cases of an interrupted command, if it had the same machine and rounds."""
    from ..study import stored

    if not mark.exists():
        return {}
    with stored.reading(mark, "remove it to measure all cases again"):
        earlier = json.loads(mark.read_bytes())
        return dict(earlier["cases"]) if earlier["setting"] == setting else {}
