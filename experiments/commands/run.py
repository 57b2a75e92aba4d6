"""Train a dense model and compressed ones, and report on them. The same command resumes."""

from pathlib import Path
from typing import Any

from absl import flags

from .. import limits, outputs, startup

USAGE = (
    "[CONFIG.toml] [--text FILE] [--arm STRUCTURE]... [--steps N] [--hidden N] [--seed N] --out DIR"
)
POSITIONAL = range(2)


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_string("text", None, "modelled by character; else Python's own manual", options)
    arm = "a structure such as 'Pruned(0.9, block=(4, 16))'; repeat it for more arms"
    flags.DEFINE_multi_string("arm", [], arm, options)
    for name, description, least, most in [
        ("steps", "training steps of each arm (600 without a config)", 0, limits.STEPS),
        ("hidden", "units of a layer (256 without a config)", 1, limits.HIDDEN),
        ("seed", "of the weights and of the order of the data (0 without a config)", 0, 2**31 - 1),
        ("mirrored", "train each arm on this many GPUs, or parts of the CPU", 1, 1024),
    ]:
        flags.DEFINE_integer(name, None, description, least, most, options)
    flags.DEFINE_multi_string("set", [], "any key of the config, as in training.batch=64", options)
    flags.DEFINE_string("data", None, "where the config's paths start; else beside it", options)
    flags.DEFINE_string(
        "ray", None, "spread the arms over a Ray cluster: its address, or auto", options
    )
    flags.DEFINE_bool("dry-run", False, "list the arms, their sizes and the time needed", options)
    outputs.define(options, "the folder for the models and the report")


def execute(options: flags.FlagValues, config: str | None = None) -> None:
    dry = options["dry-run"].value
    out = outputs.folder(options)
    if out is None and not dry:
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
    file = None if config is None else Path(config).expanduser()
    home = (file.parent if file else Path()).absolute()
    data = Path(options.data).expanduser().absolute() if options.data else home
    study = Study(
        reading.read(file, reading.assignments(options.set) | _overrides(options)), home, data
    )
    study = study if out is None else study.into(out.absolute(), options.overwrite)
    if out is None or dry:
        print(estimate.listing(study, out))
        return
    with startup.quiet():
        replicas = Replicas.start(options.mirrored)

    def show(report: object) -> None:
        print(f"{report}\n\nThe full report is {out / 'report.html'}", flush=True)

    running.run(study, out.absolute(), options.overwrite, replicas, options.ray, show)


def _overrides(options: flags.FlagValues) -> dict[str, Any]:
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
        overrides["data.text"] = str(Path(options.text).expanduser().absolute())
    return overrides
