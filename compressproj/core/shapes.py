"""The sizes of a matrix, and the error for sizes that a structure cannot cut evenly."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from compressproj.core.checks import whole_number, within_limit


class Patch(NamedTuple):
    """The positions that a convolution reads for one output, and their order in its matrix.

    "by_channel": the rows are all positions of one input channel, then those of the next.
    "by_position": the rows are all input channels at one position, then those at the next.
    "transposed": likewise with the output channels; the input channels are the columns.
    """

    size: tuple[int, ...]
    layout: str = "by_channel"


@dataclasses.dataclass(frozen=True)
class Shape:
    """A shape gives the sizes of a matrix, which a structure does not know by itself.

    The matrix is `[inputs, outputs]`. Its outputs are `groups` equal runs, such as the gates of a
    recurrent cell, and `shape.units` is the length of one run.

    Args:
        inputs: The number of rows.
        outputs: The number of columns, in all groups together.
        groups: The number of equal runs of outputs: 4 for an LSTM, and 1 for a plain layer.
        patch: For a convolution's matrix, the positions that one output reads, and their order in
            the matrix. The convolution layers set this; it plays no part in comparing shapes.

    Raises:
        ValueError: If a size is not a whole number from 1 to 2³⁰, or `groups` does not divide
            `outputs`.

    Examples:
        >>> shape = cp.Shape(32, 128, groups=4)
        >>> print(shape)
        32 → 4 × 32
        >>> shape.units
        32
    """

    inputs: int
    outputs: int
    groups: int = 1
    patch: Patch | None = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs", "groups"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))
            within_limit(f"A matrix's {name}", getattr(self, name), 2**30, "give a smaller size")
        if self.outputs % self.groups:
            raise ValueError(f"{self.outputs} outputs do not make {self.groups} equal groups.")

    @property
    def units(self) -> int:
        """The outputs of one group."""
        return self.outputs // self.groups

    def __str__(self) -> str:
        outputs = self.outputs if self.groups == 1 else f"{self.groups} × {self.units}"
        return f"{self.inputs} → {outputs}"


def require_divisible(
    structure: object, shape: Shape, sizes: Sequence[int], divisor: int, argument: str
) -> None:
    """Raises unless `divisor`, which the structure's `argument` sets, divides all `sizes`."""
    misfit = next((size for size in sizes if size % divisor), None)
    if misfit is None:
        return
    common = math.gcd(*sizes)
    small = [d for d in range(1, math.isqrt(common) + 1) if common % d == 0]
    divisors = sorted({*small, *(common // d for d in small)} - {1})
    nearest = sorted(sorted(divisors, key=lambda d: abs(d - divisor))[:2])
    below = misfit - misfit % divisor
    remedies = [f"{argument}={' or '.join(map(str, nearest))}"] if nearest else []
    neighbours = " or ".join(str(size) for size in (below, below + divisor) if size)
    remedies.append(f"a size of {neighbours} in place of {misfit}")
    raise ValueError(
        f"{structure} needs sizes divisible by {divisor}, got {shape}; "
        f"use {', or '.join(remedies)}."
    )
