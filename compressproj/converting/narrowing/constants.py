"""Finds, without a sample, the units that read nothing, as pruning leaves them."""

from collections.abc import Iterable

import numpy as np

from compressproj.converting.calibration.moments import Moments
from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.models import equivalence, tree


def survey(units: Units, groups: Iterable[Group]) -> Survey | None:
    """Takes all inputs of a matrix to vary alike, except those units. None if there are none.

    Their values do not depend on the model's inputs, so any made-up batch shows them.
    """
    constant = {g: _reads_nothing(units, g) for g in groups if g not in units.normalised}
    model = units.graph.model
    answer = any(flags.any() for flags in constant.values()) and equivalence.Answer.of(model)
    if not answer:
        return None
    twin, readers = Twin(model), {reader.name: reader for reader in units.readers}
    moments = twin.moments([answer.inputs], [name for name in readers if name in twin.places])
    for name, seen in moments.items():
        varies = np.ones(seen.inputs, bool)
        for group, flags in constant.items():
            varies[readers[name].rows_of(group)[flags]] = False
        moments[name] = Moments.assumed(seen.mean * ~varies, varies)
    return Survey(twin, moments, {n: np.ones(twin.places[n].dense().shape[1]) for n in moments})


def _reads_nothing(units: Units, group: Group) -> np.ndarray:
    makers = [use.layer for use in units.uses.values() if use.makes and use.makes.root is group]
    held = [matrix for layer in makers for matrix in tree.matrices(layer).values()]
    return ~np.any([each.dense().reshape(-1, group.width).any(0) for each in held], 0)
