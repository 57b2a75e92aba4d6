"""Recognises the activations and normalisations that exporters spell out in several nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import steps
from compressproj.importers.onnx.elementwise import Operand, affine, combined, reduced
from compressproj.importers.onnx.trace import View

# A view that is a function of each entry of an earlier one has a *curve*: its values at these.
_POINTS = np.array([0, *np.geomspace(0.01, 1e4, 60), *-np.geomspace(0.01, 1e4, 60)], np.float32)
_LONGEST = 10  # nodes of one activation


def tanh_gelu(x: Any) -> Any:
    return ops.gelu(x, approximate=True)


@functools.cache
def _activations() -> dict[Any, np.ndarray]:
    names = ["gelu", tanh_gelu, "silu", "sigmoid", "mish", "hard_silu", "hard_sigmoid"]
    return {name: _evaluated(name, [_POINTS]) for name in names}


def applied(function: Callable[..., Any] | str, *operands: Operand) -> View:
    """`combined`, or one layer if this call completes an idiom."""
    if found := _normalization(function, operands):
        return found
    curves = _curves(function, operands)
    for base, curve in curves.items() if len(curves) > 1 or len(operands) > 1 else ():
        for activation, known in _activations().items():
            if np.allclose(curve, known, 1e-5, 1e-6):
                function, operands = activation, (base,)
    y = combined(function, *operands)
    y.formula, y.curves = (function, *operands), curves
    return y


def mean(x: View, axes: Sequence[int]) -> View:
    y = reduced(ops.mean, x, axes)
    y = y.with_ids(y.ids)
    y.formula = ops.mean, x, sorted(axes)
    return y


def normalized(x: View, axes: Sequence[int], epsilon: float, centred: bool) -> View:
    """Layer normalisation, or without `centred` RMS. A gain and a bias after it join the layer."""
    if x.time in axes:
        x = combined(ops.subtract, x, mean(x, axes)) if centred else x
        variance = combined(ops.add, mean(combined(ops.square, x), axes), epsilon)
        return combined(ops.multiply, x, combined(ops.rsqrt, variance))
    ids, restore = steps.rows(x, sorted(x.order(), key=lambda axis: axis in axes))
    own = list(range(-sum(x.ids.shape[axis] != 1 for axis in axes), 0))
    if not own:
        ids, own = ids.reshape(*ids.shape, 1), [-1]
    options: dict[str, Any] = {"axes": own, "epsilon": epsilon, "centred": centred}
    options |= {"scale": None, "offset": None}
    return x.with_ids(restore(x.trace.add(_norm, [ids], ids.shape, clock=x.clock, **options).ids))


def _norm(
    new: Any, x: Any, axes: list[int], epsilon: float, scale: Any, offset: Any, centred: bool
) -> Any:
    axis, weights = axes if len(axes) > 1 else -1, [w for w in (scale, offset) if w is not None]
    if centred:
        flags = {"scale": scale is not None, "center": offset is not None}
        return new(layers.LayerNormalization, axis, epsilon, **flags, weights=weights)(x)
    gain = np.ones(x.shape[axes[0] :]) if scale is None else scale
    y = new(layers.RMSNormalization, axis, epsilon, weights=[gain])(x)
    return y if offset is None else affine(new, y, None, offset)


def _normalization(function: Any, operands: Sequence[Operand]) -> View | None:
    """x / sqrt(mean(x²) + epsilon), where x may have had its mean taken off."""
    if function not in (ops.divide, ops.multiply) or not isinstance(x := operands[0], View):
        return None
    root = operands[1] if function is ops.divide else _operands(operands[1], ops.reciprocal)[0]
    variance, epsilon = _operands(_operands(root, ops.sqrt)[0], ops.add, 2)
    squares, axes = _operands(variance, ops.mean, 2)
    is_product = all(y is x for y in _operands(squares, ops.multiply, 2))
    is_square = is_product or _operands(squares, ops.square)[0] is x
    if not is_square or not _is_number(epsilon, x.ndim):
        return None
    original, centre = _operands(x, ops.subtract, 2)
    averaged, own = _operands(centre, ops.mean, 2)
    centred = original is not None and averaged is original and own == axes
    return normalized(original if centred else x, axes, np.ravel(epsilon).item(), centred)


def _operands(x: Any, function: Any, count: int = 1) -> tuple[Any, ...]:
    """Those of the call that has made `x`, if it was one of `function`."""
    return (
        x.formula[1:] if isinstance(x, View) and x.formula[:1] == (function,) else (None,) * count
    )


def _is_number(x: Any, rank: int) -> bool:
    """Whether `x` is one constant, which adds no axis to a tensor of that rank."""
    return (
        isinstance(x, np.ndarray | np.number | int | float)
        and np.size(x) == 1
        and np.ndim(x) <= rank
    )


def _curves(function: Any, operands: Sequence[Any]) -> dict[View, np.ndarray]:
    """The result's, over each earlier view of which all the operands are a function."""
    views = [x for x in operands if isinstance(x, View)]
    is_simple = all(isinstance(x, View) or _is_number(x, views[0].ndim) for x in operands)
    if not is_simple or any(x.dtype != np.float32 for x in views):
        return {}
    known = {x: x.curves | {x: _POINTS} for x in views}
    common = [base for base in known[views[0]] if all(base in own for own in known.values())]

    def over(base: View) -> list[Any]:
        return [
            known[x][base] if isinstance(x, View) else np.float32(np.ravel(x)[0]) for x in operands
        ]

    return {base: _evaluated(function, over(base)) for base in common[-_LONGEST:]}


def _evaluated(function: Any, arrays: Sequence[Any]) -> np.ndarray:
    return np.asarray(
        (keras.activations.get(function) if isinstance(function, str) else function)(*arrays)
    )
