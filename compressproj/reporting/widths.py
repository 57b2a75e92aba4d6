"""The search for the width at which a dense control has the cost of a compressed model."""

import math
from collections.abc import Callable

_CLOSE = 0.04  # A width whose cost is off by no more than this ends the search.
_MEASURED, _TRIED = 10, 40  # the most widths to measure, and to try, since a model may refuse some
_GRAINS = (16, 8, 4, 2, 1)  # The kernels work on whole vectors, so round widths are the fastest.


def closest(ratio_of: Callable[[int], float | None], start: int, most: int) -> tuple[int, float]:
    """Returns the width up to `most` whose ratio of costs is nearest to 1, and that ratio.

    The ratio grows with the width. It is None for a width that cannot be built, unlike `start`.
    """
    ratios: dict[int, float] = {}
    left, width = list(range(1, most + 1)), start
    for _ in range(_TRIED):
        left.remove(width)
        if (ratio := ratio_of(width)) is not None:
            ratios[width] = ratio
            left = [other for other in left if (other > width) == (ratio < 1)]
        nearest = sorted(ratios.items(), key=lambda pair: abs(pair[1] - 1))
        if abs(nearest[0][1] - 1) <= _CLOSE or len(ratios) == _MEASURED or not left:
            break
        width = _round_width(_guess(nearest), left)
    return nearest[0]


def _guess(nearest: list[tuple[int, float]]) -> float:
    """Takes the cost for a power of the width: the square, until two points show the power."""
    (width, ratio), power = nearest[0], 2.0
    for other, other_ratio in nearest[1:2]:
        power = min(max(math.log(ratio / other_ratio) / math.log(width / other), 0.5), 3)
    return width / ratio ** (1 / power)


def _round_width(guess: float, widths: list[int]) -> int:
    """The roundest of `widths` near `guess`, or else the nearest."""
    for grain in _GRAINS:
        near = [w for w in widths if w % grain == 0 and abs(w - guess) <= guess / 4]
        if near:
            break
    return min(near or widths, key=lambda width: abs(width - guess))
