"""Fits a compressed model's matrices again, layer after layer, to a sample of its inputs."""

from collections.abc import Collection, Iterable

from keras.layers import Layer

from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin, places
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
            allowed = (
                before[name].layer.held(after[name].matrix).unpruned() if name in before else None
            )
            errors[name] = survey.fit(name, after[name], moments.get(name), allowed)
            working.assign(name, after[name])
    return errors
