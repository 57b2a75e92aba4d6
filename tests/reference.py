"""Writes docs/reference.md from the public names: `python -m tests.reference`."""

import inspect
import textwrap

import compressproj_runtime as rt

import compressproj as cp
import experiments
import recurrent as rc
from compressproj.reporting.report import Report
from compressproj.searching.result import Result
from recurrent.layers.base import RecurrentLayer
from recurrent.layers.gated import GatedLayer
from tests.helpers import ROOT

PAGE = ROOT / "docs/reference.md"
HEAD = """# Reference

These names, their arguments, the keys of a config and the command line's flags keep working in
later releases. All else may change. `help(cp.Pruned)` says more than the first lines given here.

The commands are `run`, `report`, `shrink`, `bench` and `info`; each answers `--help`.
[`compressproj.lingvo`](lingvo.md) has `install`, `update`, `warm_start`, `ProjectionLayer` and
`LSTM`. Layers have `theta`, `to_dense()` and `load_dense(...)`, and take Keras' usual arguments.
"""
LAYERS = "A layer takes the options of its cell, an LSTM `unit_forget_bias=True` too, and `{}`."
METHODS = {
    cp.ProjectionLayer: ["fprop"],
    cp.BlockSparse: ["of", "from_scipy", "to_scipy"],
    cp.Structure: ["variables", "to_dense", "from_dense", "stages", "product"],
    cp.Score: ["blocks"],
    rc.Cell: ["init", "update", "step", "step_gradient"],
    rc.AttentionLSTMCell: ["attend"],
    rt.Model: ["__call__", "stream", "seconds"],
    experiments.Task: ["model", "loss", "evaluate", "batch", "steps_in_epoch", "inputs", "facts"],
}


def signature(value):
    """Without annotations, which print differently from one Python to the next."""
    own = value.__init__ if inspect.isclass(value) and inspect.isfunction(value.__init__) else value
    if value is not RecurrentLayer and own in (RecurrentLayer.__init__, GatedLayer.__init__):
        return "(units, structure=Dense(), **options)"
    given = [p.replace(annotation=p.empty) for p in inspect.signature(own).parameters.values()]
    return str(inspect.Signature([p for p in given if p.name != "self"]))


def entry(name, value, indent=""):
    summary = " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())
    if summary.startswith(f"{value.__name__}("):  # A dataclass without a docstring.
        summary = ""
    text = f"`{name}{signature(value)}` {summary}"
    lines = textwrap.wrap(
        text,
        100,
        initial_indent=f"{indent}- ",
        subsequent_indent=f"{indent}  ",
        break_on_hyphens=False,
        break_long_words=False,
    )
    members = [entry(method, getattr(value, method), "  ") for method in METHODS.get(value, [])]
    return "\n".join(lines + members)


def page():
    def entries(alias, package):
        values = {f"{alias}{name}": getattr(package, name) for name in sorted(package.__all__)}
        return [entry(name, value) for name, value in values.items() if not inspect.ismodule(value)]

    sections = {
        "compressproj": [
            *entries("cp.", cp),
            *entries("cp.stages.", cp.stages),
            entry("cp.testing.check_structure", cp.testing.check_structure),
            entry("report.write", Report.write),
            entry("report.to_dict", Report.to_dict),
            entry("result.export", Result.export),
        ],
        "recurrent": [
            textwrap.fill(LAYERS.format(signature(RecurrentLayer)), 100),
            "",
            *entries("rc.", rc),
        ],
        "compressproj_runtime": entries("rt.", rt),
        "compressproj_experiments": entries("", experiments),
    }
    return HEAD + "".join(
        f"\n## {title}\n\n" + "\n".join(lines) + "\n" for title, lines in sections.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
