"""Finds which way a metric runs, from the scores of deliberately damaged copies of a model."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from keras.layers import Layer

from compressproj.models import copying, tree

_REVERSAL = -4.0
_NOISES = (2.0, 1.0, 0.3)  # as shares of each weight. The milder are for where others give NaN.
_ROUNDING = 1e-4  # A score that moves by less than this share of itself has not moved.
_NOISE_MARGIN = 3


def damaged(model: Layer) -> Iterator[Layer]:
    """Copies of `model` that are worse than it by any sensible metric.

    The first has its last layer reversed and amplified, and so is confidently wrong. A model that
    merely knows nothing can score better than a poor one, as it does when one class is rare.
    """
    copy = copying.replaced(model, {})
    if with_matrices := [layer for _, layer in tree.walk(copy) if tree.matrices(layer)]:
        for weight in with_matrices[-1].weights:
            if "float" in weight.dtype:
                weight.assign(_REVERSAL * weight.numpy())
    yield copy
    rng = np.random.default_rng(0)
    for noise in _NOISES:
        copy = copying.replaced(model, {})
        for weight in copy.weights:
            if "float" in weight.dtype and weight.ndim > 1:
                factors = 1 + noise * rng.standard_normal(weight.shape, np.float32)
                weight.assign(factors * weight.numpy())
        yield copy


def found(
    scores: Iterable[float], given: float, is_noise: Callable[[float], bool], stated: bool | None
) -> tuple[bool | None, float]:
    """Returns whether higher is better (None if nothing tells), and the worst score looked at.

    `scores` are those of damaged models, and `given` is the original's. Scores are taken until two
    agree, of which the `stated` direction counts as one. If they contradict that, this raises.
    """
    votes, seen = 0, [given]  # A vote is +1 for higher is better, and -1 for lower.
    stated_vote = {True: 1, False: -1, None: 0}[stated]
    for score in scores:
        if math.isnan(score):
            continue
        seen.append(score)
        if abs(score - given) > _ROUNDING * abs(given) and not is_noise(abs(score - given)):
            votes += 1 if score < given else -1
        if abs(votes + stated_vote) >= 2:
            break
    is_higher = votes > 0 if votes else stated
    worst = (min if is_higher else max)(seen) if seen[1:] else math.nan
    if stated is not None and is_higher != stated:
        raise ValueError(
            f"higher_is_better={stated} is the wrong way round: evaluate gives {given:.5g} for the "
            f"model and {worst:.5g} for a damaged copy, so "
            f"{'higher' if is_higher else 'lower'} is better. Leave it out, or mend evaluate."
        )
    return is_higher, worst


def noise_test(given: float, near: float, again: Callable[[], float]) -> Callable[[float], bool]:
    """Returns a function that says whether chance explains a change of the score.

    The first estimate of the noise is the distance from `given` to `near`, the score of a model
    much like the original. If a change is small beside that, the original is scored `again`, once.
    """
    noise, is_measured = abs(near - given), False

    def is_noise(change: float) -> bool:
        nonlocal noise, is_measured
        if not is_measured and not change > _NOISE_MARGIN * noise:
            noise, is_measured = abs(again() - given), True
        return change <= _NOISE_MARGIN * noise

    return is_noise
