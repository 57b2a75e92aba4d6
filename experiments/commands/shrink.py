"""Search for the fastest or smallest form of a trained model that is still good enough."""

import argparse
import os
from pathlib import Path

from .. import onnx_flags, outputs, startup, stopping
from . import path

_RUNTIME_FILE, _KERAS_FILE = "model.cprt", "model.keras"


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=path, metavar="MODEL", help="the trained model, as .keras or .onnx")
    for name, description in {
        "data": "the arrays to train on: x, or x0, x1, ...; and any targets, y or y0, y1, ...",
        "valid": "such arrays, on which the search scores models by --metric",
        "test": "such arrays, which only score the given model and the winner",
        "evaluate": "in place of --valid, a file that defines evaluate(model), and any test",
        "profile": "to search for another machine, the profile that the runtime wrote there",
    }.items():
        add(f"--{name}", type=path, metavar="FILE", help=description)
    add("--metric", help="one that the model was compiled with; else its loss")
    add("--loss", help="of Keras, for an ONNX file with targets (default mean_squared_error)")
    add("--better", choices=["higher", "lower"], help="a check on which way scores run")
    add("--max-loss", type=float, help="how much worse the score may get")
    add("--minutes", type=float, default=30.0, help="of search, without the report (default 30)")
    add("--goal", choices=["speed", "size"], default="speed", help="to search for (default speed)")
    add("--batch", type=int, default=1, help="the examples in one call (default 1)")
    add("--seed", type=int, default=0, help="of the order of the data (default 0)")
    outputs.define(parser, "a folder for the model, its export, the report and the search")
    onnx_flags.define(parser)


def execute(options: argparse.Namespace) -> None:
    out = _checked(options)
    startup.start_tensorflow()
    import compressproj as cp
    from compressproj.export import saving
    from compressproj.reporting.report import FILES
    from compressproj.searching.folder import FILE

    from ..data import examples

    if not (out / FILE).exists():
        outputs.check_free(out, "shrink", [_RUNTIME_FILE, _KERAS_FILE, *FILES], options.overwrite)
        outputs.check_not_users(out, outputs.foreign_plots(out))
    scores = examples.users_scores(options.evaluate) if options.evaluate else {}
    if is_onnx := onnx_flags.is_onnx(options.model):
        model = onnx_flags.model(options.model, options)
        if options.valid or options.loss:  # An ONNX file has no loss or metrics of its own.
            examples.compile_by_name(model, options.loss or "mean_squared_error", options.metric)
    else:
        model = saving.load_compiled(options.model)
    data = examples.read(options.data, model)
    for role, given in {"evaluate": options.valid, "test": options.test}.items():
        if given:
            scores[role] = examples.compiled_score(given, model, options.metric or "loss", is_onnx)
    if options.overwrite:
        (out / FILE).unlink(missing_ok=True)
    result = cp.shrink(
        model,
        data,
        scores["evaluate"],
        test=scores.get("test"),
        max_loss=options.max_loss,
        higher_is_better=None if options.better is None else options.better == "higher",
        minutes=options.minutes,
        goal=options.goal,
        batch=options.batch,
        seed=options.seed,
        profile=options.profile,
        folder=out,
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


def _checked(options: argparse.Namespace) -> Path:
    """Checks the flags that depend on each other, and returns the folder of `--out`."""
    out = outputs.folder(options)
    needed = {"data": options.data, "max-loss": options.max_loss, "out": out}
    missing = [name for name, value in needed.items() if value is None]
    if missing or out is None:
        raise ValueError(f"Give --{' and --'.join(missing)}; see compressproj shrink --help.")
    onnx_flags.check(options, options.model)
    if options.loss and not onnx_flags.is_onnx(options.model):
        raise ValueError(
            "--loss is for an .onnx file; a Keras model has the one it was compiled with."
        )
    if not options.evaluate and not options.valid:
        raise ValueError("Give --valid or --evaluate, by which the search scores its models.")
    if options.evaluate and (options.valid or options.test or options.metric):
        raise ValueError(
            "--evaluate takes the place of --valid, --test and --metric; give one kind."
        )
    if os.path.realpath(options.model) == os.path.realpath(out / _KERAS_FILE):
        raise ValueError(f"The result would replace {options.model}; choose another --out.")
    return out
