"""Time our layers beside Keras, PyTorch and tfmot."""

import json

from absl import flags

from .. import startup

USAGE = "[--case GLOB]... [--rounds N] [--out DIR]"
POSITIONAL = range(1)


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("case", [], "the cases to run, such as 'train-*'; else all", options)
    flags.DEFINE_integer("rounds", 7, "turns that each contender gets", 1, None, options)
    startup.define_output(options, "a folder for bench.json and bench.md")


def execute(options: flags.FlagValues) -> None:
    folder = startup.output_folder(options, "bench.*")
    startup.start_tensorflow()
    from compressproj import files

    from ..benchmarks import results, suite

    measured = suite.run(options.case, options.rounds, show=lambda c: print(results.text(c)))
    if folder:
        files.write_text(folder / "bench.json", json.dumps(measured, indent=1) + "\n")
        files.write_text(folder / "bench.md", results.markdown(measured))
