"""Fits a compressed model's matrices again, layer after layer, to a sample of its inputs."""

import dataclasses
from collections.abc import Collection, Iterable

from keras.layers import Layer

from compressproj.backend.tracing import arrays
from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin, places
from compressproj.core.theta import prefixed
from compressproj.models.nests import Nest


def calibrate(
    small: Layer, survey: Survey, batches: Iterable[Nest], names: Collection[str]
) -> dict[str, float]:
    """Changes those matrices of `small`, a compressed copy of the model that was surveyed.

    Each is given the inputs that the layers before it make once they are compressed, and is asked
    for the outputs that it had in the original. So it makes up for some of their error too.

    Returns the relative error of the outputs of each matrix that the sample reached.
    """
    original, working = survey.twin, Twin(survey.twin.model)
    before, after, errors = places(original.original), places(small), dict[str, float]()
    for some in original.passes(n for n in survey.moments if n in names and n in after):
        moments = working.moments(batches, some, original) if errors else {}
        for name in some:
            objective, (layer, matrix) = survey.objective(name), after[name]
            if name in moments:
                target, _ = moments[name].regression(objective.target, objective.target)
                objective = dataclasses.replace(objective, target=target, gram=moments[name].gram())
            if name in before:
                allowed = before[name].layer.held(matrix).unpruned()
                objective = dataclasses.replace(objective, allowed=allowed)
            structure, shape, theta, _ = layer.held(matrix)
            layer.assign(prefixed(matrix, structure.calibrated(arrays(theta), shape, objective)))
            working.assign(name, after[name].dense())
            errors[name] = objective.relative_error(after[name].dense())
    return errors
