"""Reads the times of the runtime's int8 kernels on one machine, and interpolates between them."""

import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compressproj.core import files
from compressproj.core.checks import within_limit
from compressproj.searching.matrix_forms import BLOCK, FAST_BITS, Form

PROFILE_FORMAT = 1
MAX_PROFILE_BYTES = 1_000_000

_PATTERNS = ("dense", "blocks", "runs", "single")
_PROBED_NUMBERS = 32 * 512  # The profile times an activation on this many numbers.
_REMEDY = "write one with python -m compressproj_runtime --profile FILE"


class Profile:
    """Predicts times from what `compressproj_runtime.profile` measured, as a dict or as a file."""

    def __init__(self, given: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        name = "The profile" if isinstance(given, Mapping) else str(given)
        if not isinstance(given, Mapping):
            if not isinstance(given, str | os.PathLike) or not Path(given).is_file():
                raise ValueError(f"The profile {name[:200]} is not a file; {_REMEDY}.")
            size = Path(given).stat().st_size
            within_limit(f"The bytes of {name}", size, MAX_PROFILE_BYTES, _REMEDY)
        try:
            data = given if isinstance(given, Mapping) else json.loads(Path(given).read_bytes())
            if (found := data["format"]) == PROFILE_FORMAT:
                self._read(data)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{name} is not a whole profile ({cause}); {_REMEDY}.") from None
        files.check_format(Path(name), found, PROFILE_FORMAT)
        self.product = functools.cache(self._product)

    def activation(self, count: int) -> float:
        """The seconds of the activation after a product, for one row of `count` outputs."""
        return self._function * count

    def cell(self, gates: int, units: int) -> float:
        """The seconds of a recurrent layer's gates, for one step of one row."""
        return self._units.get(gates, self._units[4]) * units

    def _read(self, data: Mapping[str, Any]) -> None:
        self._weights, self._many = _positive(data["weights"]), float(_positive(data["rows"])[1])
        self._units = {n: float(_positive(data["unit_seconds"][str(n)])) for n in (1, 3, 4)}
        self._function = float(_positive(data["function_seconds"])) / _PROBED_NUMBERS
        self._tables = {}
        optional = ["codes"] if "codes" in data["products"] else []  # An older profile has none.
        for pattern in [*_PATTERNS, *optional]:
            own = data["products"][pattern]
            densities = _positive(own["densities"])
            seconds = _positive(own["seconds"]).reshape(len(densities), len(self._weights), 2)
            for axis in (0, 1):  # More work never takes less time: that would be noise.
                seconds = np.flip(np.minimum.accumulate(np.flip(seconds, axis), axis), axis)
            self._tables[pattern] = densities, seconds

    def _product(self, form: Form, inputs: int, outputs: int, rows: float) -> float:
        """The seconds of one call. A density that was not measured counts as endlessly slow."""
        if form.pattern == "rank":
            sizes = (inputs, int(form.level)), (int(form.level), outputs)
            return sum(self.product(Form(), *each, rows) for each in sizes)
        if form.pattern in ("codes", "scaled"):
            # Codes must save a tenth, or what looks like a saving may be the noise of two timings.
            dense = self.product(Form(), inputs, outputs, rows)
            is_timed = form.level <= FAST_BITS and "codes" in self._tables
            coded = self._timed(Form("codes"), inputs, outputs, rows) if is_timed else dense
            return coded if coded < 0.9 * dense else dense
        return self._timed(form, inputs, outputs, rows)

    def _timed(self, form: Form, inputs: int, outputs: int, rows: float) -> float:
        densities, seconds = self._tables[form.pattern]
        if form.level > densities[-1]:
            return math.inf
        weights = inputs * (outputs + -outputs % BLOCK[1])
        share = (max(rows, 1) - 1) / (self._many - 1)
        at_rows = seconds @ ([1 - share, share] if share <= 1 else [0, rows / self._many])
        at_size = [_between(weights, self._weights, own) for own in at_rows]
        return float(np.interp(form.level, densities, at_size))


def _between(weights: int, sizes: np.ndarray, seconds: np.ndarray) -> float:
    """Interpolates the time of a matrix of `weights` between the measured `sizes`.

    Above the largest size, the time grows in proportion to the size. Below the smallest, half of
    the time is taken to be fixed, and the other half shrinks in proportion.
    """
    found = math.exp(np.interp(math.log(weights), np.log(sizes), np.log(seconds)))
    return found * max(weights / sizes[-1], 1) * min((1 + weights / sizes[0]) / 2, 1)


def _positive(given: object) -> np.ndarray:
    values = np.array(given, float)
    if not values.size or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"{str(given)[:60]} are not numbers above 0")
    return values
