"""Report on a model file, an export, a checkpoint or a run folder; or merge several runs."""

from pathlib import Path

from absl import flags

from .. import startup

USAGE = "(RUN_DIR... | MODEL_FILE) [--baseline FILE] [--sample FILE.npy] [--out DIR]"
POSITIONAL = range(1, 1000)


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_string("baseline", None, "a file of the same kind to compare with", options)
    flags.DEFINE_string("sample", None, "a batch of inputs to time; else one is made up", options)
    startup.define_output(options, "a folder for the report's files; else it is only printed")


def execute(options: flags.FlagValues, *given: str) -> None:
    folder = startup.output_folder(options, "report.*")
    startup.start_tensorflow()
    from compressproj.reporting import sources

    from ..study import merging

    paths = [Path(each).expanduser() for each in given]
    others = [Path(p).expanduser() if p else None for p in (options.baseline, options.sample)]
    if len(paths) > 1 and any(others):
        raise ValueError("A merge of runs takes no --baseline or --sample; remove it.")
    report = merging.merged(paths) if len(paths) > 1 else sources.report_on(paths[0], *others)
    if folder:
        report.write(folder)
    print(report)
