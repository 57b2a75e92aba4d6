"""Exports a model for the runtime, and scores the file with the user's own function."""

import math
from typing import NamedTuple

from keras.layers import Layer

from compressproj.models import checking
from compressproj.models.nests import Nest
from compressproj.reporting import measuring
from compressproj.reporting.measuring import Evaluate
from compressproj.reporting.rows import Row
from compressproj.shipping.running import RuntimeFile, Shipped

# From the fastest down: all in int8; with the matrices in floats whose rounding moves the outputs
# by more than each tolerance; all in floats.
PRECISIONS = (math.inf, 0.02, 0.005, 0.001, 0.0)


class Verdict(NamedTuple):
    file: RuntimeFile
    quality: float
    lost: float  # against the given model; infinite for NaN


class Judge:
    def __init__(
        self, given: Layer, evaluate: Evaluate, higher_is_better: bool, sample: Nest
    ) -> None:
        self.given, self.evaluate, self.sample = given, evaluate, sample
        self.sign = -1 if higher_is_better else 1
        self.metric = measuring.quality(evaluate, given)
        if not math.isfinite(self.metric["valid"]):
            raise ValueError(
                f"evaluate gives {self.metric['valid']} for the model as it is; mend the model, "
                "the data or evaluate."
            )

    def exported(self, model: Layer, tolerance: float) -> RuntimeFile:
        """`tolerance` is one of `PRECISIONS`."""
        options: Row = {"quantize": "int8", "tolerance": tolerance} if tolerance else {}
        return RuntimeFile.of(model, sample=self.sample, check=False, **options)

    def verdict(self, file: RuntimeFile) -> Verdict:
        quality = self.score(file, self.evaluate, "evaluate")
        lost = self.sign * (quality - self.metric["valid"])
        return Verdict(file, quality, lost if math.isfinite(lost) else math.inf)

    def score(self, file: RuntimeFile, function: Evaluate, name: str) -> float:
        shipped = Shipped(file.model, file.loaded, self.given)
        remedy = "It must only call its model, or use that one's predict or evaluate."
        try:
            quality = measuring.quality(function, shipped)["valid"]
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise ValueError(
                f"{name} cannot score an exported file ({checking.one_line(error)}). {remedy}"
            ) from error
        if not shipped.has_run:
            raise ValueError(f"{name} never ran the model that it was handed. {remedy}")
        return quality
