"""The mean of a model's weights over the last steps of its training (Polyak and Juditsky, 1992)."""

import contextlib
import math
from collections.abc import Iterator

import keras
import numpy as np

from compressproj.models import isolation

from ..config.schema import Training

_SAMPLES = 1000  # A long stretch is thinned out, since a sample reads every weight.


class Average:
    """`arrays` is empty until the first sample. Samples are evenly spaced, up to the last step."""

    def __init__(self, model: keras.Model, training: Training) -> None:
        self.variables = [v for v in model.trainable_variables if not v.overwrite_with_gradient]
        self.arrays: list[np.ndarray] = []
        steps, last = int(training.steps), int(training.average_last)
        stride = max(math.ceil(last / _SAMPLES), 1)
        self._steps = range(steps, steps - last, -stride)[::-1]

    def has_begun(self, step: int) -> bool:
        return bool(self._steps) and step >= self._steps[0]

    def add(self, step: int) -> None:
        """Takes a sample if one is due. Call it after each step, with the number of steps taken."""
        if step not in self._steps:
            return
        if not self.arrays:
            self.arrays = [np.array(np.asarray(variable)) for variable in self.variables]
        for mean, variable in zip(self.arrays, self.variables, strict=True):
            mean += (np.asarray(variable) - mean) / (self._steps.index(step) + 1)

    def apply(self) -> None:
        for variable, array in zip(self.variables, self.arrays, strict=False):
            variable.assign(array.copy())  # TensorFlow may keep the very memory that it is given.

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the model the mean weights inside the block, and its own weights afterwards."""
        own = isolation.Snapshot(self.variables if self.arrays else [])
        self.apply()
        try:
            yield
        finally:
            own.restore()
