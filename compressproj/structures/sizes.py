"""The error for sizes that a structure cannot cut evenly."""

import math
from collections.abc import Sequence

from compressproj.core.shapes import Shape
from compressproj.structures.base import Structure


def require_divisible(
    structure: Structure, shape: Shape, sizes: Sequence[int], divisor: int, argument: str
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
