"""Report on a Keras or ONNX model, an export, a checkpoint or a run folder, or merge runs."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from .. import onnx_flags, outputs, startup, stopping
from . import path


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=path, metavar="PATH", help="what to report on, or runs to merge")
    add("--baseline", type=path, help="a file of the same kind to compare with")
    add("--sample", type=path, help="a batch of inputs to time, as .npy; else one is made up")
    outputs.define(parser, "a folder for the report's files; else it is only printed")
    onnx_flags.define(parser)


def execute(options: argparse.Namespace) -> None:
    folder = outputs.folder(options)
    onnx_flags.check(options, *options.paths, options.baseline)
    startup.start_tensorflow()
    from compressproj.core import files
    from compressproj.reporting import sources
    from compressproj.reporting.report import FILES

    from ..study import merging

    if folder:
        outputs.check_free(folder, "report", FILES, options.overwrite)
    source, *others = options.paths
    if others:
        if options.baseline or options.sample:
            raise ValueError("A merge of runs takes no --baseline or --sample; remove it.")
        report = merging.merged(options.paths)
    else:
        report = sources.report_on(
            source, options.baseline, options.sample, lambda file: onnx_flags.model(file, options)
        )
        if outputs.unfinished(source, "run").exists():
            stale = f"The last run in {source} has not finished, so this report may be out of date."
            print(stale, file=sys.stderr)
    with _blaming_stored(options.paths):
        if folder:
            has_curves = any(arm.get("history") for arm in report.to_dict()["arms"])
            curves = outputs.foreign_curves(folder) if has_curves else []
            outputs.check_not_users(folder, [*curves, *outputs.foreign_plots(folder)])
            files.write_text(outputs.unfinished(folder, "report"), "")
            report.write(folder)
        stopping.let_finish()
        print(report, flush=True)
    if folder:
        outputs.unfinished(folder, "report").unlink(missing_ok=True)


@contextlib.contextmanager
def _blaming_stored(paths: list[Path]) -> Iterator[None]:
    """Blames a stored report for an error, since some of its keys are first read as it is drawn."""
    import jinja2

    try:
        yield
    except (LookupError, TypeError, AttributeError, jinja2.UndefinedError) as error:
        file = paths[0] / "report.json" if paths[0].is_dir() else paths[0]
        if paths[1:] or file.suffix.lower() != ".json" or not file.is_file():
            raise
        raise ValueError(
            f"{file} is damaged ({error!r}); restore it, or repeat the command that wrote it."
        ) from None
