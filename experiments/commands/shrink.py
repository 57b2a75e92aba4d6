"""Search for the fastest or smallest form of a trained model that is still good enough."""

import os
from pathlib import Path

from absl import flags

from .. import outputs, startup, stopping

USAGE = "MODEL.keras --data FILE.npz (--valid FILE.npz | --evaluate FILE.py) --out DIR [flags]"
POSITIONAL = range(1, 2)

_RUNTIME_FILE, _KERAS_FILE = "model.cprt", "model.keras"


def define(options: flags.FlagValues) -> None:
    for name, description in {
        "data": "the arrays to train on: x, or x0, x1, ...; and any targets, y or y0, y1, ...",
        "valid": "such arrays, on which the search scores models by --metric",
        "test": "such arrays, which only score the given model and the winner",
        "metric": "one that the model was compiled with; else its loss",
        "evaluate": "in place of those three, a file that defines evaluate(model), and any test",
        "profile": "to search for another machine, the profile that the runtime wrote there",
    }.items():
        flags.DEFINE_string(name, None, description, options)
    flags.DEFINE_enum(
        "better", None, ["higher", "lower"], "a check on which way scores run", options
    )
    flags.DEFINE_float("max-loss", None, "how much worse the score may get", flag_values=options)
    flags.DEFINE_float("minutes", 30, "for the search, without the report", flag_values=options)
    flags.DEFINE_enum("goal", "speed", ["speed", "size"], "what to search for", options)
    flags.DEFINE_integer("batch", 1, "the examples in one call", flag_values=options)
    flags.DEFINE_integer("seed", 0, "of the order of the data", flag_values=options)
    outputs.define(options, "a folder for the model, its export, the report and the search")


def execute(options: flags.FlagValues, model_file: str) -> None:
    out = _checked(options, source := Path(model_file).expanduser())
    startup.start_tensorflow()
    import compressproj as cp
    from compressproj.export import saving
    from compressproj.reporting.report import FILES
    from compressproj.searching.folder import FILE

    from ..data import examples

    if not (out / FILE).exists():
        outputs.check_free(out, "shrink", [_RUNTIME_FILE, _KERAS_FILE, *FILES], options.overwrite)
        outputs.check_not_users(out, outputs.foreign_plots(out))
    scores = examples.users_scores(_path(options.evaluate)) if options.evaluate else {}
    model = saving.load_compiled(source)
    data = examples.read(_path(options.data), model)
    for role, given in {"evaluate": options.valid, "test": options.test}.items():
        if given:
            scores[role] = examples.compiled_score(_path(given), model, options.metric or "loss")
    if options.overwrite:
        (out / FILE).unlink(missing_ok=True)
    result = cp.shrink(
        model,
        data,
        scores["evaluate"],
        test=scores.get("test"),
        max_loss=options["max-loss"].value,
        higher_is_better=options.better and options.better == "higher",
        profile=options.profile and _path(options.profile),
        folder=out,
        **{name: options[name].value for name in ("minutes", "goal", "batch", "seed")},
    )
    result.export(out / _RUNTIME_FILE)
    cp.save(result.model, out / _KERAS_FILE)
    for name in FILES:  # They would be of an earlier model.
        (out / name).unlink(missing_ok=True)
    if stopping.asked():
        raise KeyboardInterrupt(f"{out} has the best model so far; repeat the command to go on.")
    result.report.write(out)
    stopping.let_finish()
    print(f"\n{result.report}\n\nThe model for the runtime is {out / _RUNTIME_FILE}.", flush=True)


def _checked(options: flags.FlagValues, source: Path) -> Path:
    """Returns the folder of `--out`."""
    out = outputs.folder(options)
    missing = [name for name in ("data", "max-loss", "out") if options[name].value is None]
    if missing or out is None:
        raise ValueError(f"Give --{' and --'.join(missing)}; see compressproj shrink --help.")
    if not options.evaluate and not options.valid:
        raise ValueError("Give --valid or --evaluate, by which the search scores its models.")
    if options.evaluate and (options.valid or options.test or options.metric):
        raise ValueError(
            "--evaluate takes the place of --valid, --test and --metric; give one kind."
        )
    if os.path.realpath(source) == os.path.realpath(out / _KERAS_FILE):
        raise ValueError(f"The result would replace {source}; choose another --out.")
    return out


def _path(given: str) -> Path:
    return Path(given).expanduser()
