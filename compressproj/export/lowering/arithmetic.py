"""The rules for what `keras.ops` computes: entry by entry, and over axes."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
from numpy.typing import ArrayLike

from compressproj.export.lowering.rules import add_rules
from compressproj.program import reductions
from compressproj.program.builder import Operand, Tensor, Unsupported, combine, where

Weight = ArrayLike | None

# These functions of Keras are functions of the program, of one number and of two.
_OF_ONE = {
    "ops.numpy.Absolute": "abs",
    "ops.numpy.Cos": "cos",
    "ops.numpy.Exp": "exp",
    "ops.numpy.Expm1": "expm1",
    "ops.numpy.Floor": "floor",
    "ops.numpy.Log": "log",
    "ops.numpy.Log1p": "log1p",
    "ops.numpy.Sin": "sin",
    "ops.numpy.Sqrt": "sqrt",
    "ops.numpy.Tanh": "tanh",
    "ops.numpy.Trunc": "truncate",
    "ops.math.Erf": "erf",
}
_OF_TWO = {
    "ops.numpy.Add": "add",
    "ops.numpy.Arctan2": "arctan2",
    "ops.numpy.Divide": "divide",
    "ops.numpy.Equal": "equal",
    "ops.numpy.Less": "less",
    "ops.numpy.LessEqual": "less_equal",
    "ops.numpy.Maximum": "maximum",
    "ops.numpy.Minimum": "minimum",
    "ops.numpy.Multiply": "multiply",
    "ops.numpy.NotEqual": "not_equal",
    "ops.numpy.Subtract": "subtract",
    "ops.numpy.TrueDivide": "divide",
}


def _of_one(name: str, _: keras.Operation, x: Tensor) -> Tensor:
    return x.map(name)


def _of_two(name: str, _: keras.Operation, x1: Operand, x2: Operand) -> Tensor:
    return combine(name, x1, x2)


def _reduced(form: str, f: keras.Operation, x: Tensor) -> Tensor:
    return reductions.reduced(x, form, f.axis, f.keepdims)


def _extreme(form: str, pairwise: str, f: keras.Operation, x: Tensor) -> Tensor:
    result = _reduced(form, f, x)
    return result if f.initial is None else combine(pairwise, result, f.initial)


def _flags(x: Operand) -> Operand:
    return combine("not_equal", x, 0.0) if isinstance(x, Tensor) else np.not_equal(x, 0)


def _power(_: keras.Operation, base: Operand, exponent: Operand) -> Tensor:
    if isinstance(base, Tensor) and isinstance(exponent, int | float) and exponent == 2:
        return base * base
    return combine("power", base, exponent)


def _clip(f: keras.Operation, x: Tensor) -> Tensor:
    if np.ndim(f.x_min) == np.ndim(f.x_max) == 0 and f.x_min <= f.x_max:
        return x.map("clip", f.x_min, f.x_max)
    return combine("minimum", combine("maximum", x, f.x_min), f.x_max)


def _cast(f: keras.Operation, x: Tensor) -> Tensor:
    """Every value is a float, so a cast only has to change those that the new type cannot hold."""
    dtype = keras.backend.standardize_dtype(f.dtype)
    if dtype == "bool":
        return combine("not_equal", x, 0.0)
    if "float" not in dtype and dtype not in ("int32", "int64"):
        raise Unsupported(f"this format has no {dtype}")
    return x.map("truncate") if "int" in dtype else x


def _where(_: keras.Operation, condition: Operand, x1: Operand, x2: Operand) -> Tensor:
    if not isinstance(condition, Tensor):
        tensor = x1 if isinstance(x1, Tensor) else x2
        condition = combine("keep", tensor, 0.0) + condition
    return where(condition, x1, x2)


def _zeros_like(x: Tensor) -> Tensor:
    """As a constant, `zeros_like(x[:, 0])` reads no step, and so lets a model stream."""
    return combine("keep", x, 0.0) if x.value.sequence else x.builder.constant(np.zeros(x.features))


def _layer_norm(f: keras.Operation, x: Tensor, gamma: Weight = None, beta: Weight = None) -> Tensor:
    epsilon = keras.config.epsilon() if f.epsilon is None else f.epsilon
    if not f.rms_scaling:
        return reductions.normalized(x, f.axis, epsilon, True, gamma, beta)
    scaled = x / (reductions.variance(x, f.axis, True) + epsilon).map("sqrt")
    return scaled if gamma is None else scaled * reductions.along(x, f.axis, gamma)


def _rms_norm(f: keras.Operation, x: Tensor, scale: Weight = None) -> Tensor:
    epsilon = keras.config.epsilon() if f.epsilon is None else f.epsilon
    return reductions.normalized(x, f.axis, epsilon, False, scale, None)


_FORMULAS: dict[type | str, Callable[..., object]] = {
    "ops.core.Cast": _cast,
    "ops.core.ConvertToTensor": lambda f, x: x if f.dtype is None else _cast(f, x),
    "ops.core.StopGradient": lambda _, x: x,
    keras.layers.LayerNormalization: lambda f, x: _layer_norm(f, x, f.gamma, f.beta),
    keras.layers.RMSNormalization: lambda f, x: _rms_norm(f, x, f.scale),
    "ops.nn.LayerNorm": _layer_norm,
    "ops.nn.Moments": lambda f, x: (
        reductions.reduced(x, "mean", f.axes, f.keepdims),
        reductions.variance(x, f.axes, f.keepdims),
    ),
    "ops.nn.RMSNorm": _rms_norm,
    "ops.numpy.All": lambda f, x: (
        1 - reductions.any_of(combine("equal", x, 0.0), f.axis, f.keepdims)
    ),
    "ops.numpy.Any": lambda f, x: reductions.any_of(x, f.axis, f.keepdims),
    "ops.numpy.Argmax": functools.partial(_reduced, "argmax"),
    "ops.numpy.Argmin": lambda f, x: reductions.reduced(-x, "argmax", f.axis, f.keepdims),
    "ops.numpy.Ceil": lambda _, x: -(-x).map("floor"),
    "ops.numpy.Clip": _clip,
    "ops.numpy.Copy": lambda _, x: x,
    "ops.numpy.DivideNoNan": lambda _, a, b: combine("keep", combine("divide", a, b), b),
    "ops.numpy.Greater": lambda _, a, b: combine("less", b, a),
    "ops.numpy.GreaterEqual": lambda _, a, b: combine("less_equal", b, a),
    "ops.numpy.Log10": lambda _, x: x.map("log") / math.log(10),
    "ops.numpy.Log2": lambda _, x: x.map("log") / math.log(2),
    "ops.numpy.LogicalAnd": lambda _, a, b: combine("minimum", _flags(a), _flags(b)),
    "ops.numpy.LogicalNot": lambda _, x: combine("equal", x, 0.0),
    "ops.numpy.LogicalOr": lambda _, a, b: combine("maximum", _flags(a), _flags(b)),
    "ops.numpy.Max": functools.partial(_extreme, "max", "maximum"),
    "ops.numpy.Mean": functools.partial(_reduced, "mean"),
    "ops.numpy.Min": functools.partial(_extreme, "min", "minimum"),
    "ops.numpy.Negative": lambda _, x: -x,
    "ops.numpy.OnesLike": lambda _, x: _zeros_like(x) + 1,
    "ops.numpy.Power": _power,
    "ops.numpy.Reciprocal": lambda _, x: 1 / x,
    "ops.numpy.Round": lambda f, x: (x * 10**f.decimals).map("round") / 10**f.decimals,
    "ops.numpy.Sign": lambda _, x: (x > 0) - (x < 0) + where(combine("not_equal", x, x), x, 0.0),
    "ops.numpy.Square": lambda _, x: x * x,
    "ops.numpy.Std": lambda f, x: reductions.variance(x, f.axis, f.keepdims).map("sqrt"),
    "ops.numpy.Sum": functools.partial(_reduced, "sum"),
    "ops.numpy.Var": lambda f, x: reductions.variance(x, f.axis, f.keepdims),
    "ops.numpy.Where": _where,
    "ops.numpy.ZerosLike": lambda _, x: _zeros_like(x),
    "ops.math.Logsumexp": lambda f, x: reductions.log_sum_exp(x, f.axis, f.keepdims),
    "ops.math.Rsqrt": lambda _, x: 1 / x.map("sqrt"),
}
add_rules(_FORMULAS)
add_rules({kind: functools.partial(_of_one, name) for kind, name in _OF_ONE.items()})
add_rules({kind: functools.partial(_of_two, name) for kind, name in _OF_TWO.items()})
