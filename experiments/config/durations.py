"""Numbers of steps, written as such, as "30%" of the run, or as "2 epochs"."""

import re
from typing import Annotated, NamedTuple

import pydantic

from compressproj.core.checks import within_limit

from .. import limits

_SPELT = r"(?<![\w.])(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12}) ?(%|epochs?\b)"
_SPARSITY = r"\b(?:(?:Pruned|BlockSparse|Polynomial|OneShot)\(|(?:sparsity|final|initial)\s*=)\s*"


def _duration(value: object) -> int | str:
    if type(value) is int and value > limits.STEPS:
        raise ValueError(f"the limit is {limits.STEPS:,} steps, so give fewer")
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and re.fullmatch(_SPELT, value):
        return value
    raise ValueError('it should be a number of steps, or such as "30%" or "2 epochs"')


Duration = Annotated[int | str, pydantic.BeforeValidator(_duration)]


class Clock(NamedTuple):
    """The steps in a run and in an epoch."""

    run: int
    epoch: int

    def steps(self, duration: int | str) -> int:
        """Rounds a duration to the nearest step. A duration above zero is at least one step."""
        if isinstance(duration, int):
            return duration
        number, unit = re.findall(_SPELT, duration)[0]
        exact = float(number) * (self.run / 100 if unit == "%" else self.epoch)
        steps = max(round(exact), int(exact > 0))
        within_limit(f"The steps in {duration!r}", steps, limits.STEPS, "give fewer")
        return steps

    def spell_out(self, structure: str) -> str:
        """Returns the text of a structure, with its durations as steps."""
        if found := re.search(_SPARSITY + _SPELT, structure):
            raise ValueError(
                f"In {structure!r}, {found[1]}{found[2]} would count steps; write a sparsity as a "
                f"fraction, such as {float(found[1]) / 100:g}."
            )
        if not self.run:  # All shares of no steps are 0, which a frequency cannot be.
            structure = re.sub(r"(frequency\s*=\s*)[\d.]+\s*%", r"\g<1>1", structure)
        return re.sub(_SPELT, lambda found: str(self.steps(found[0])), structure)
