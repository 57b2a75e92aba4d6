"""Finds the width at which a dense control costs what the arm that it matches does."""

import dataclasses
import sys
from collections.abc import Callable
from typing import NamedTuple

import keras

import compressproj as cp
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.reporting import inventory, shipped, timing, widths

from ..config import schema
from ..config.arms import Arm, Match
from . import models
from .study import Study

_WIDEST = 2  # A control is at most this many times as wide as its arm.


class _Costs(NamedTuple):
    size: int
    call: Callable[[], object]


def unmatched(study: Study) -> list[tuple[Arm, Match]]:
    return [(arm, arm.match) for arm in study.arms if arm.match and arm.name not in study.widths]


def matched(study: Study) -> Study:
    """Returns the study with a width for each control."""
    found = dict(study.widths)
    for control, match in unmatched(study):
        start = control.model[match.key]
        with models.released():
            ratio_of = _cost_ratios(study, control, match)
            found[control.name], ratio = widths.closest(ratio_of, start, _WIDEST * start)
        print(
            f"{control.name}: {match.key} = {found[control.name]}, at {ratio:.2f}× the {match.by} "
            f"of {match.arm}",
            file=sys.stderr,
        )
    return study.with_widths(found)


def _cost_ratios(study: Study, control: Arm, match: Match) -> Callable[[int], float | None]:
    """Returns the function from a width to the control's cost over that of its arm.

    The cost is the one that the report leads with: the shipped file's, if the arm can be exported.
    """
    task = study.task
    (arm,) = (arm for arm in study.arms if arm.name == match.arm)
    target, measure = cp.freeze(models.at_end(task, arm), warn=False), _of_file
    try:
        wanted = measure(study, target)
    except (ValueError, ImportError):
        measure = _in_tensorflow
        wanted = measure(study, target)

    given = study.config.model

    def ratio_of(width: int) -> float | None:
        options = control.model | {match.key: width}
        try:
            schema.arguments(task.model, given | {match.key: width}, "[model]")
            model = models.untrained(task, dataclasses.replace(control, model=options, branch=None))
        except Exception:  # The task's own code may refuse a width in any way.
            if width == control.model[match.key]:
                raise
            return None
        own = measure(study, model)
        if match.by == "size":
            return own.size / wanted.size
        return timing.ratio(own.call, wanted.call)

    return ratio_of


def _of_file(study: Study, model: keras.Model) -> _Costs:
    sample = study.task.inputs(study.batch)
    file = RuntimeFile.of(model, sample=sample, **shipped.ALL_IN_INT8)
    return _Costs(
        len(file.content), file.timed(shipped.resized(model, sample, study.shipping.batch))
    )


def _in_tensorflow(study: Study, model: keras.Model) -> _Costs:
    size = inventory.totals(inventory.rows(inventory.contents(model)))["stored_bytes"]
    sample = study.task.inputs(study.batch)
    return _Costs(size, timing.Traced(model, sample, autograph=not study.task.built_in))
