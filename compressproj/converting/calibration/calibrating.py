"""Fits a compressed model's matrices again, layer after layer, to a sample of its inputs."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
from keras.layers import Layer

from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin, places
from compressproj.core.nests import Nest


def calibrate(
    small: Layer,
    survey: Survey,
    batches: Iterable[Nest],
    names: Collection[str],
    unpruned: Mapping[str, np.ndarray | None] | None = None,
) -> dict[str, float]:
    """Changes those matrices of `small`, a compressed copy of the model that was surveyed.

    Each is given the inputs that the layers before it make once they are compressed, and is asked
    for the outputs that it had in the original. So it makes up for some of their error too. It
    keeps only weights that the original has, or else those flagged in `unpruned`.

    Returns the relative error of the outputs of each matrix that the sample reached.
    """
    original, working = survey.twin, Twin(survey.twin.model)
    after, errors = places(small), dict[str, float]()
    if unpruned is None:
        before = places(original.original).items()
        unpruned = {n: layer.held(matrix).unpruned() for n, (layer, matrix) in before if n in names}
    for some in original.passes(n for n in survey.moments if n in names and n in after):
        moments = working.moments(batches, some, original) if errors else {}
        for name in some:
            errors[name] = survey.fit(name, after[name], moments.get(name), unpruned.get(name))
            working.assign(name, after[name])
    return errors
