"""Train a dense model and compressed ones, and report on them. The same command resumes."""

import argparse
from pathlib import Path
from typing import Any

from .. import limits, outputs, startup
from . import check_range, path

# Each flag that takes a number has a help text, a least value and a greatest.
_NUMBERS = {
    "steps": ("training steps of each arm (600 without a config)", 0, limits.STEPS),
    "hidden": ("units of a layer (256 without a config)", 1, limits.HIDDEN),
    "seed": ("of the weights and of the order of the data (0 without a config)", 0, 2**31 - 1),
    "mirrored": ("train each arm on this many GPUs, or parts of the CPU", 1, 1024),
}


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", nargs="?", type=path, metavar="CONFIG.toml", help="else the default study")
    add("--text", type=path, help="modelled by character; else Python's own manual")
    arm = "a structure such as 'Pruned(0.9, block=(4, 16))'; repeat it for more arms"
    add("--arm", action="append", default=[], help=arm)
    for name, (description, _, _) in _NUMBERS.items():
        add(f"--{name}", type=int, metavar="N", help=description)
    add("--set", action="append", default=[], help="any key of the config, as in training.batch=64")
    add("--data", type=path, help="where the config's paths start; else beside it")
    add("--ray", help="spread the arms over a Ray cluster: its address, or auto")
    add("--dry-run", action="store_true", help="list the arms, their sizes and the time needed")
    outputs.define(parser, "the folder for the models and the report")


def execute(options: argparse.Namespace) -> None:
    for name, (_, least, most) in _NUMBERS.items():
        check_range(name, getattr(options, name), least, most)
    out = outputs.folder(options)
    if out is None and not options.dry_run:
        raise ValueError(
            "--out is missing; name the folder for the report, as in --out runs/first."
        )
    startup.start_tensorflow()
    from ..config import reading
    from ..study import estimate, running
    from ..study.replicas import Replicas, is_chief
    from ..study.study import Study

    if options.ray is not None and (options.mirrored or is_chief() is not None):
        raise ValueError("--ray gives each arm one process; drop it, or --mirrored and TF_CONFIG.")
    config = reading.read(options.config, reading.assignments(options.set) | _overrides(options))
    home = options.config.parent if options.config else Path()
    study = Study(config, home.absolute(), (options.data or home).absolute())
    if out is not None:
        study = study.into(out.absolute(), options.overwrite)
    if out is None or options.dry_run:
        print(estimate.listing(study, out))
        return
    with startup.quiet():
        replicas = Replicas.start(options.mirrored)
    running.run(study, out, options.overwrite, replicas, options.ray)


def _overrides(options: argparse.Namespace) -> dict[str, Any]:
    given = {
        "training.steps": options.steps,
        "model.hidden": options.hidden,
        "seeds": None if options.seed is None else [options.seed],
    }
    overrides = {key: value for key, value in given.items() if value is not None}
    if options.arm:
        others = [text for text in options.arm if text.strip().removeprefix("cp.") != "Dense()"]
        overrides["arm"] = [{}, *({"structure": text} for text in others)]
    if options.text is not None:
        overrides |= dict.fromkeys(["data.train", "data.valid", "data.test"])
        overrides["data.text"] = str(options.text.absolute())
    return overrides
