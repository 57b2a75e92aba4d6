"""The public names, which the reference shows and which every later release must keep."""

import inspect

import compressproj_runtime as rt

import compressproj as cp
import experiments
import recurrent as rc
from compressproj.reporting.report import Report
from compressproj.searching.result import Result
from compressproj.searching.sensitivity import Sensitivity
from recurrent.layers.base import RecurrentLayer

METHODS = {
    cp.ProjectionLayer: ["fprop"],
    cp.BlockSparse: ["of", "from_scipy", "to_scipy"],
    cp.Structure: ["variables", "to_dense", "from_dense", "stages", "product"],
    cp.Score: ["blocks"],
    Report: ["write", "to_dict"],
    Result: ["export"],
    Sensitivity: ["plan"],
    rc.Cell: ["init", "update", "step", "step_gradient"],
    rc.AttentionLSTMCell: ["attend"],
    rt.Model: ["__call__", "stream", "seconds"],
    experiments.Task: ["model", "loss", "evaluate", "batch", "steps_in_epoch", "inputs", "facts"],
}


def _exported(prefix, package):
    values = {prefix + name: getattr(package, name) for name in sorted(package.__all__)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


# Users call these.
NAMES = {
    **_exported("cp.", cp),
    **_exported("cp.stages.", cp.stages),
    "cp.testing.check_structure": cp.testing.check_structure,
    **_exported("rc.", rc),
    "RecurrentLayer": RecurrentLayer,
    **_exported("rt.", rt),
    **_exported("", experiments),
}
# Users get these from a call, and never build one.
RETURNED = {"Report": Report, "Result": Result, "Sensitivity": Sensitivity}
MEMBERS = {
    f"{name}.{method}": getattr(value, method)
    for name, value in (NAMES | RETURNED).items()
    for method in METHODS.get(value, [])
}


def parameters(value):
    """Without annotations, which print differently from one Python to the next."""
    own = value.__init__ if inspect.isclass(value) and inspect.isfunction(value.__init__) else value
    given = inspect.signature(own).parameters.values()
    return [p.replace(annotation=p.empty) for p in given if p.name != "self"]


def signatures():
    lines = [f"{name}{inspect.Signature(parameters(v))}" for name, v in (NAMES | MEMBERS).items()]
    return "\n".join(sorted(lines)) + "\n"


if __name__ == "__main__":
    print(signatures(), end="")
