"""Train a dense LSTM language model and compressed ones, and report on them."""

from absl import flags

from .. import startup
from ..language import text
from ..language.settings import Settings

USAGE = "[--text FILE] [--arm STRUCTURE]... [--steps N] [--hidden N] [--seed N] --out DIR"
POSITIONAL = ()


def define(options: flags.FlagValues) -> None:
    flags.DEFINE_string("text", None, "modelled by character; else Python's own manual", options)
    arm = "a structure such as 'Pruned(0.9, block=(1, 16))'; repeat it for more arms"
    flags.DEFINE_multi_string("arm", [], arm, options)
    for name, description, least, most in [
        ("steps", "training steps of each arm", 1, 2**31 - 1),
        ("hidden", "units of the LSTM, and the size of the embedding", 1, 16_384),
        ("seed", "of the weights and of the order of the data", 0, 2**31 - 1),
    ]:
        flags.DEFINE_integer(name, getattr(Settings, name), description, least, most, options)
    startup.define_output(options, "the folder for the report")


def execute(options: flags.FlagValues) -> None:
    folder = startup.output_folder(options, "report.*")
    if folder is None:
        raise ValueError(
            "--out is missing; name the folder for the report, as in --out runs/first."
        )
    settings = Settings(options.steps, options.hidden, options.seed)
    corpus = text.load(options.text, settings.window)
    startup.start_tensorflow()
    from ..language import arms, study

    chosen = arms.choose(options.arm, settings, len(corpus.vocabulary))
    folder.mkdir(parents=True, exist_ok=True)
    report = study.run(corpus, chosen, settings)
    report.write(folder)
    print(f"{report}\n\nThe full report is {folder / 'report.html'}")
