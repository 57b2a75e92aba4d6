"""The rules for what `keras.ops` computes: entry by entry, over axes, and spectra."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras.src.ops import core, nn, numpy  # Keras does not export the classes of its functions.
from keras.src.ops import math as special

from compressproj.export.lowering.rearranging import resized
from compressproj.export.lowering.rules import rule_for
from compressproj.program import operations as op
from compressproj.program import reducing
from compressproj.program.tensors import Operand, Tensor, Unsupported, combine, where

_LONGEST_TRANSFORM = 2**16

_OF_ONE = {
    numpy.Absolute: "abs",
    numpy.Cos: "cos",
    numpy.Exp: "exp",
    numpy.Expm1: "expm1",
    numpy.Floor: "floor",
    numpy.Log: "log",
    numpy.Log1p: "log1p",
    numpy.Sin: "sin",
    numpy.Sqrt: "sqrt",
    numpy.Tanh: "tanh",
    numpy.Trunc: "truncate",
    special.Erf: "erf",
}
_OF_TWO = {
    numpy.Add: "add",
    numpy.Arctan2: "arctan2",
    numpy.Divide: "divide",
    numpy.Equal: "equal",
    numpy.Less: "less",
    numpy.LessEqual: "less_equal",
    numpy.Maximum: "maximum",
    numpy.Minimum: "minimum",
    numpy.Multiply: "multiply",
    numpy.NotEqual: "not_equal",
    numpy.Subtract: "subtract",
    numpy.TrueDivide: "divide",
}
_OVER_AXES = {
    numpy.Amax: "max",
    numpy.Amin: "min",
    numpy.Argmax: "argmax",
    numpy.Max: "max",
    numpy.Mean: "mean",
    numpy.Min: "min",
    numpy.Sum: "sum",
}


def _flags(x: Operand) -> Operand:
    return combine("not_equal", x, 0.0) if isinstance(x, Tensor) else np.not_equal(x, 0)


def _power(_: numpy.Power, base: Operand, exponent: Operand) -> Tensor:
    if isinstance(base, Tensor) and isinstance(exponent, int | float) and exponent == 2:
        return base * base
    return combine("power", base, exponent)


def _clip(f: numpy.Clip, x: Tensor) -> Tensor:
    if np.ndim(f.x_min) == np.ndim(f.x_max) == 0 and f.x_min <= f.x_max:
        return x.map("clip", f.x_min, f.x_max)
    return combine("minimum", combine("maximum", x, f.x_min), f.x_max)


def _cast(f: core.Cast, x: Tensor) -> Tensor:
    """Every value is a float, so a cast only has to change those that the new type cannot hold."""
    dtype = keras.backend.standardize_dtype(f.dtype)
    if dtype == "bool":
        return combine("not_equal", x, 0.0)
    if "float" not in dtype and dtype not in ("int32", "int64"):
        raise Unsupported(f"this format has no {dtype}")
    return x.map("truncate") if "int" in dtype else x


def _where(_: numpy.Where, condition: Operand, x1: Operand, x2: Operand) -> Tensor:
    if not isinstance(condition, Tensor):
        tensor = x1 if isinstance(x1, Tensor) else x2
        condition = combine("keep", tensor, 0.0) + condition
    return where(condition, x1, x2)


def _zeros_like(x: Tensor) -> Tensor:
    """As a constant, `zeros_like(x[:, 0])` reads no step, and so lets a model stream."""
    return combine("keep", x, 0.0) if x.value.sequence else x.builder.constant(np.zeros(x.features))


def _layer_norm(
    f: nn.LayerNorm | keras.layers.LayerNormalization,
    x: Tensor,
    gamma: np.ndarray | None = None,
    beta: np.ndarray | None = None,
) -> Tensor:
    epsilon = keras.config.epsilon() if f.epsilon is None else f.epsilon
    if not f.rms_scaling:
        return reducing.normalized(x, f.axis, epsilon, True, gamma, beta)
    scaled = x / (reducing.variance(x, f.axis, True) + epsilon).map("sqrt")
    return scaled if gamma is None else scaled * reducing.along(x, f.axis, gamma)


def _rms_norm(
    f: nn.RMSNorm | keras.layers.RMSNormalization, x: Tensor, scale: np.ndarray | None = None
) -> Tensor:
    epsilon = keras.config.epsilon() if f.epsilon is None else f.epsilon
    return reducing.normalized(x, f.axis, epsilon, False, scale, None)


def _array(weight: keras.Variable | None) -> np.ndarray | None:
    return None if weight is None else np.asarray(weight)


_FORMULAS: dict[type, Callable[..., object]] = {
    core.Cast: _cast,
    core.ConvertToTensor: lambda f, x: x if f.dtype is None else _cast(f, x),
    core.StopGradient: lambda _, x: x,
    keras.layers.LayerNormalization: lambda f, x: _layer_norm(
        f, x, _array(f.gamma), _array(f.beta)
    ),
    keras.layers.RMSNormalization: lambda f, x: _rms_norm(f, x, _array(f.scale)),
    nn.LayerNorm: _layer_norm,
    nn.Moments: lambda f, x: (
        reducing.reduced(x, "mean", f.axes, f.keepdims),
        reducing.variance(x, f.axes, f.keepdims),
    ),
    nn.RMSNorm: _rms_norm,
    numpy.All: lambda f, x: 1 - reducing.any_of(combine("equal", x, 0.0), f.axis, f.keepdims),
    numpy.Any: lambda f, x: reducing.any_of(x, f.axis, f.keepdims),
    numpy.Argmin: lambda f, x: reducing.reduced(-x, "argmax", f.axis, f.keepdims),
    numpy.Ceil: lambda _, x: -(-x).map("floor"),
    numpy.Clip: _clip,
    numpy.Copy: lambda _, x: x,
    numpy.DivideNoNan: lambda _, a, b: combine("keep", combine("divide", a, b), b),
    numpy.Greater: lambda _, a, b: combine("less", b, a),
    numpy.GreaterEqual: lambda _, a, b: combine("less_equal", b, a),
    numpy.Log10: lambda _, x: x.map("log") / math.log(10),
    numpy.Log2: lambda _, x: x.map("log") / math.log(2),
    numpy.LogicalAnd: lambda _, a, b: combine("minimum", _flags(a), _flags(b)),
    numpy.LogicalNot: lambda _, x: combine("equal", x, 0.0),
    numpy.LogicalOr: lambda _, a, b: combine("maximum", _flags(a), _flags(b)),
    numpy.Negative: lambda _, x: -x,
    numpy.OnesLike: lambda _, x: _zeros_like(x) + 1,
    numpy.Power: _power,
    numpy.Reciprocal: lambda _, x: 1 / x,
    numpy.Round: lambda f, x: (x * 10**f.decimals).map("round") / 10**f.decimals,
    numpy.Sign: lambda _, x: (x > 0) - (x < 0) + where(combine("not_equal", x, x), x, 0.0),
    numpy.Square: lambda _, x: x * x,
    numpy.Std: lambda f, x: reducing.variance(x, f.axis, f.keepdims).map("sqrt"),
    numpy.Var: lambda f, x: reducing.variance(x, f.axis, f.keepdims),
    numpy.Where: _where,
    numpy.ZerosLike: lambda _, x: _zeros_like(x),
    special.Logsumexp: lambda f, x: reducing.log_sum_exp(x, f.axis, f.keepdims),
    special.Rsqrt: lambda _, x: 1 / x.map("sqrt"),
}
for _kind, _formula in _FORMULAS.items():
    rule_for(_kind)(_formula)


def _entry(table: dict[type, str], function: keras.Operation) -> str:
    return next(table[cls] for cls in type(function).__mro__ if cls in table)


@rule_for(*_OF_ONE)
def _of_one(function: keras.Operation, x: Tensor) -> Tensor:
    return x.map(_entry(_OF_ONE, function))


@rule_for(*_OF_TWO)
def _of_two(function: keras.Operation, x1: Operand, x2: Operand) -> Tensor:
    return combine(_entry(_OF_TWO, function), x1, x2)


@rule_for(*_OVER_AXES)
def _over_axes(function: keras.Operation, x: Tensor) -> Tensor:
    form = _entry(_OVER_AXES, function)
    result = reducing.reduced(x, form, function.axis, function.keepdims)
    initial = getattr(function, "initial", None)
    return result if initial is None else combine(f"{form}imum", result, initial)


@rule_for(special.RFFT)
def _rfft(function: special.RFFT, x: Tensor) -> list[Tensor]:
    x = x.with_last_axis()
    length = _checked_length(function.fft_length or x.features[-1])
    features = (*x.features[:-1], length // 2 + 1)
    parts = [op.Value(math.prod(features), x.value.sequence) for _ in range(2)]
    x.builder.add(op.Rfft(length), [resized(x, length)], parts)
    return [dataclasses.replace(x, value=part, features=features, mask=None) for part in parts]


@rule_for(special.IRFFT)
def _irfft(function: special.IRFFT, x: Sequence[Tensor]) -> Tensor:
    timed = any(part.timed and part.features for part in x)
    parts = [part.as_sequence() if timed else part.with_last_axis() for part in x]
    length = _checked_length(function.fft_length or 2 * (parts[0].features[-1] - 1))
    real, imaginary = (resized(part, length // 2 + 1) for part in parts)
    return real.changed(op.Irfft(length), (*real.features[:-1], length), imaginary)


def _checked_length(length: int) -> int:
    if length > _LONGEST_TRANSFORM:
        raise Unsupported(
            f"its transform has {length:,} points, and {_LONGEST_TRANSFORM:,} is most"
        )
    return length
