"""Exports a model for the runtime, and scores the file with the user's own function."""

import math
import warnings
from typing import NamedTuple

import tensorflow as tf
from keras.layers import Layer

from compressproj.core.nests import Nest
from compressproj.export.runtime.loaded import RuntimeFile, Shipped
from compressproj.models import recording
from compressproj.reporting import measuring
from compressproj.reporting.measuring import Evaluate
from compressproj.reporting.rows import Row

# From the fastest down: all in int8; with the matrices in floats whose rounding moves the outputs
# by more than each tolerance; all in floats.
PRECISIONS = (math.inf, 0.02, 0.005, 0.001, 0.0)


class ScoredFile(NamedTuple):
    file: RuntimeFile
    quality: float
    lost: float  # against the given model; infinite for NaN


class Scorer:
    """Calls the user's `evaluate` or `test`. Errors refer to the function by `name`."""

    def __init__(self, function: Evaluate, name: str, given: Layer) -> None:
        self.function, self.name, self._given = function, name, given
        self.metric: Row = {}  # what it says of the given model, once it has been asked

    def of_given(self) -> Row:
        metric = measuring.quality(self.function, self._given)
        if not math.isfinite(metric["valid"]):
            raise ValueError(
                f"{self.name} gives {metric['valid']} for the model as it is; mend the model, "
                f"the data or {self.name}."
            )
        self.metric = metric
        return metric

    def __call__(self, file: RuntimeFile) -> float:
        shipped = Shipped(file.model, file.loaded, self._given)
        try:
            quality = measuring.quality(self.function, shipped)["valid"]
        except tf.errors.OpError:
            if shipped.was_interrupted:  # Ctrl-C came while a graph ran the file.
                raise KeyboardInterrupt from None
            raise
        if not shipped.has_run:
            raise ValueError(f"{self.name} never ran the model that it was handed")
        return quality

    def with_retry(self, file: RuntimeFile) -> float:
        """Scores a file that the search cannot do without. One failure may be chance."""
        try:
            return self(file)
        except Exception as error:
            cause = recording.one_line(error)
        try:
            quality = self(file)
        except Exception as error:
            raise ValueError(
                f"{self.name} cannot score an exported file ({recording.one_line(error)}). It must "
                "only call its model, or use that one's predict or evaluate."
            ) from error
        warnings.warn(f"shrink: {self.name} failed once ({cause}).", stacklevel=2)
        return quality


class Evaluator(NamedTuple):
    """What it takes to export a candidate and to score its file."""

    given: Layer  # the user's model
    dense: Layer  # the same model with dense matrices
    sample: Nest
    score: Scorer

    def exported(self, model: Layer, tolerance: float) -> RuntimeFile:
        """`tolerance` is one of `PRECISIONS`."""
        options: Row = {"quantize": "int8", "tolerance": tolerance} if tolerance else {}
        return RuntimeFile.of(model, sample=self.sample, check=False, **options)


def lost(quality: float, given: float, higher_is_better: bool) -> float:
    """How much worse `quality` is. What is not finite counts as the worst."""
    if not math.isfinite(quality):
        return math.inf
    return given - quality if higher_is_better else quality - given
