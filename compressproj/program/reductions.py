"""Sums and other statistics over any axes of a tensor."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from compressproj.program import operations as op
from compressproj.program.builder import Tensor, Unsupported, combine

Axes = int | Sequence[int] | None

_LARGEST = float(np.finfo(np.float32).max)  # An infinity less this is still one, and not NaN.


def positive_axes(x: Tensor, axes: Axes) -> list[int]:
    """The axes in order, counted from the batch, which must not be among them. None is all."""
    listed = range(x.rank) if axes is None else np.ravel(axes).tolist()
    found = sorted(axis % x.rank for axis in listed)
    if 0 in found:
        raise Unsupported("it works across the batch")
    return found


def reduced(x: Tensor, form: str, axes: Axes, keepdims: bool = False) -> Tensor:
    """`form` is "sum", "mean", "max", "min" or "argmax"."""
    axes = positive_axes(x, axes)
    if form == "argmax" and x.timed and 1 in axes:
        x = x.as_row()
    over_time = x.timed and 1 in axes
    own = [x.feature_axis(axis) for axis in axes if x.feature_axis(axis) >= 0]
    kept = [1 if axis in own else size for axis, size in enumerate(x.features)]
    left = [size for axis, size in enumerate(x.features) if axis not in own]
    if own:
        x = _reduced_features(x, form, own, left)
    if over_time:
        x, kept = x.summarised(op.Pool(form)), [1, *kept]
    return x.shaped(*kept) if keepdims else x


def variance(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    centred = x - reduced(x, "mean", axes, True)
    return reduced(centred * centred, "mean", axes, keepdims)


def log_sum_exp(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    def largest(keepdims: bool) -> Tensor:
        return reduced(x, "max", axes, keepdims).map("clip", -_LARGEST, _LARGEST)

    total = reduced((x - largest(True)).map("exp"), "sum", axes, keepdims)
    return total.map("log") + largest(keepdims)


def any_of(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return reduced(combine("not_equal", x, 0.0), "max", axes, keepdims)


def softmax(x: Tensor, form: str, axes: Axes) -> Tensor:
    if form == "sparsemax" and x.timed and 1 in positive_axes(x, axes):
        x = x.as_row()
    if result := _on_runs(x, axes, lambda size: op.Softmax(form, size)):
        return result
    shifted = x - reduced(x, "max", axes, True)
    powers = shifted.map("exp")
    total = reduced(powers, "sum", axes, True)
    return powers / total if form == "softmax" else shifted - total.map("log")


def normalized(
    x: Tensor,
    axes: Axes,
    epsilon: float,
    centred: bool,
    gain: ArrayLike | None,
    bias: ArrayLike | None,
) -> Tensor:
    """Layer normalisation, or without `centred` RMS. The gain and bias have the sizes of `axes`."""
    flat = [op.NO_FLOATS if v is None else np.ravel(v).astype(np.float32) for v in (gain, bias)]
    if result := _on_runs(x, axes, lambda size: op.Normalize(size, epsilon, centred, *flat)):
        return result
    x = x - reduced(x, "mean", axes, True) if centred else x
    x = x / (reduced(x * x, "mean", axes, True) + epsilon).map("sqrt")
    x = x if gain is None else x * along(x, axes, gain)
    return x if bias is None else x + along(x, axes, bias)


def along(x: Tensor, axes: Axes, weight: ArrayLike) -> np.ndarray:
    """A weight that has the sizes of some axes of `x`, in a shape that broadcasts to `x`."""
    own = positive_axes(x, axes)
    return np.expand_dims(weight, [axis for axis in range(x.rank) if axis not in own])


def _on_runs(x: Tensor, axes: Axes, operation: Callable[[int], op.Operation]) -> Tensor | None:
    """Applies an operation to the axes of features as a whole. None if the axes include time."""
    own = [x.feature_axis(axis) for axis in positive_axes(x, axes)]
    if own[0] < 0:
        return None
    order = np.moveaxis(x.numbered(), own, range(-len(own), 0))
    size = math.prod(x.features[axis] for axis in own)
    result = x.gathered(order).changed(operation(size), order.shape)
    return result.gathered(np.argsort(order.ravel()).reshape(x.features))


def _reduced_features(x: Tensor, form: str, axes: list[int], left: list[int]) -> Tensor:
    count = math.prod(x.features[axis] for axis in axes)
    if form != "argmax" and axes == list(range(axes[0], axes[-1] + 1)):
        inner = math.prod(x.features[axes[-1] + 1 :])
    else:
        x, inner = x.gathered(np.moveaxis(x.numbered(), axes, range(-len(axes), 0))), 1
    result = x.changed(op.Reduce("sum" if form == "mean" else form, count, inner), left)
    return result / count if form == "mean" else result
