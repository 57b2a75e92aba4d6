"""Report on a model file, an export, a checkpoint or a run folder; or merge several runs."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from .. import outputs, startup, stopping

if TYPE_CHECKING:
    from compressproj.reporting.report import Report

USAGE = "(RUN_DIR... | MODEL_FILE) [--baseline FILE] [--sample FILE.npy] [--out DIR]"
POSITIONAL = range(1, 1000)


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_string("baseline", None, "a file of the same kind to compare with", options)
    flags.DEFINE_string("sample", None, "a batch of inputs to time; else one is made up", options)
    outputs.define(options, "a folder for the report's files; else it is only printed")


def execute(options: flags.FlagValues, *given: str) -> None:
    folder = outputs.folder(options)
    startup.start_tensorflow()
    from compressproj.core import files
    from compressproj.reporting.report import FILES

    if folder:
        outputs.check_free(folder, "report", FILES, options.overwrite)
    paths = [Path(each).expanduser() for each in given]
    others = [Path(p).expanduser() if p else None for p in (options.baseline, options.sample)]
    report = _report(paths, others)
    with _blaming_stored(paths):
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


def _report(paths: list[Path], others: list[Path | None]) -> "Report":
    from compressproj.reporting import sources
    from compressproj.reporting.report import FILES

    from ..study import folder, merging

    if len(paths) > 1:
        if any(others):
            raise ValueError("A merge of runs takes no --baseline or --sample; remove it.")
        return merging.merged(paths)
    (path,) = paths
    if (path / folder.RECORD).is_file() and not (path / FILES[0]).exists():
        raise ValueError(
            f"The run in {path} has not finished, or has lost its {FILES[0]}; "
            "repeat its command to resume it."
        )
    if outputs.unfinished(path, "run").exists():
        print(
            f"The last run in {path} has not finished, so this report may be out of date.",
            file=sys.stderr,
        )
    return sources.report_on(path, *others)
