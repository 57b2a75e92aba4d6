"""Makes the inputs of a matrix alike in size, so that one scale for a row serves them all.

    x W = ((x - centre) * factor) (W / factor) + centre W

The factors split each input's effect evenly between that input and its weights, so neither loses
more in the rounding. SmoothQuant (Xiao et al. 2023) does the same with its strength at 1/2.
"""

import numpy as np

# An input is centred only if it stays this many standard deviations clear of 0. Any other may
# fade with the signal, and then its mean would drown what is left.
_CLEAR = 3
_LEAST_EFFECT = 0.25  # An input that is calm in the sample gets room for this share of a usual one.
_WORTH = 2  # Equalization takes time on each call, so it must divide the error by this.
_UNLIKE = 4  # Raw inputs whose factors are so far apart are in different units.


def equalization(
    mean: np.ndarray, deviation: np.ndarray, weight: np.ndarray, raw: bool, may_scale: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """The centre and the factor of each input, or None if they are not worth their time.

    `weight` has, for each input, the largest magnitude among its weights. Raw inputs of unlike
    sizes are equalized even if the sample gains little, since a signal that is loud in the sample
    may be quiet later, beside an input that is not.
    """
    centre = np.where(np.abs(mean) > _CLEAR * deviation, mean, 0).astype(np.float32)
    level, used = np.hypot(deviation, mean - centre), weight > 0
    effect = level * weight
    if not effect.any():
        return None
    least = _LEAST_EFFECT * np.sqrt(np.mean(effect[used] ** 2))
    factor = weight / np.sqrt(np.maximum(effect, least)) if may_scale else np.ones_like(level)
    before = _error(np.hypot(deviation, mean), weight)
    after = _error(level * factor, weight[used] / factor[used])
    unlike = centre.any() or factor.max() > _UNLIKE * factor[used].min()
    if before > _WORTH * after or (raw and unlike):
        return centre, factor.astype(np.float32)
    return None


def _error(level: np.ndarray, weight: np.ndarray) -> float:
    """In proportion to what rounding the inputs and the weights adds to a product."""
    return np.hypot(level.max() * np.linalg.norm(weight), np.linalg.norm(level) * weight.max())
