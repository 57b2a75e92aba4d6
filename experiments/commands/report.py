"""Report on a run folder, a model file, an export or a checkpoint."""

from pathlib import Path

from absl import flags

from .. import startup

USAGE = "(RUN_DIR | MODEL_FILE) [--baseline FILE] [--sample FILE.npy] [--out DIR]"
POSITIONAL = ("source",)


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_string("baseline", None, "a file of the same kind to compare with", options)
    flags.DEFINE_string("sample", None, "a batch of inputs to time; else one is made up", options)
    startup.define_output(options, "a folder for the report's files; else it is only printed")


def execute(options: flags.FlagValues, source: str) -> None:
    folder = startup.output_folder(options, "report.*")
    startup.start_tensorflow()
    from compressproj.reporting import sources

    others = (Path(p).expanduser() if p else None for p in (options.baseline, options.sample))
    report = sources.report_on(Path(source).expanduser(), *others)
    if folder:
        report.write(folder)
    print(report)
