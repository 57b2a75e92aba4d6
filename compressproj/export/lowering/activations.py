"""The rules for Keras' activations, as functions and as layers."""

import itertools
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

from compressproj.export.lowering.rules import add_rules, lower_traced, rule_for
from compressproj.program import reductions
from compressproj.program.builder import Builder, Tensor, Unsupported, combine, where
from compressproj.program.operations import LINEAR, Function, Unary, Value

Activation = Callable[..., object]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def activated(x: Tensor, activation: Activation) -> Tensor:
    """Applies a layer's `activation`, which may be any function of `keras.ops`."""
    if activation is keras.activations.linear:
        return x
    # Keras cannot call these three on symbolic tensors.
    if activation is keras.activations.mish:
        return x.map("mish")
    if activation is keras.activations.hard_silu:
        return x.map("hard_silu")
    if activation is keras.activations.sparsemax:
        return reductions.softmax(x, "sparsemax", -1)
    return lower_traced(layers.Lambda(lambda y: activation(y), name="activation"), x)


def as_function(activation: Activation) -> Function:
    """An activation inside a cell, which must be one function of the file."""
    builder = Builder()
    activated(Tensor(builder, Value(1, False), (1,), False), activation)
    steps = [each.function for each in builder.operations if isinstance(each, Unary)]
    pairs = itertools.pairwise(builder.operations)
    if len(steps) == len(builder.operations) and all(a.results == b.inputs for a, b in pairs):
        *before, last = steps or [LINEAR]
        if not before:
            return last
        if last == ("clip", 0, 1) and all(step.name == "affine" for step in before):
            slope, offset = 1.0, 0.0  # The hard sigmoid of Keras 2 is such a ramp.
            for _, a, b in before:
                slope, offset = a * slope, a * offset + b
            return Function("ramp", slope, offset)
    name = getattr(activation, "__name__", type(activation).__name__)
    raise Unsupported(f"this format has no {name} inside a cell")


def _relu(f: keras.Operation, x: Tensor) -> Tensor:
    if f.threshold == 0 and f.max_value is None:
        return x.map("leaky_relu", f.negative_slope) if f.negative_slope else x.map("relu")
    y = where(x > f.threshold, x, 0.0) if f.threshold else x
    y = y if f.max_value is None else y.map("clip", 0, f.max_value)
    return y - f.negative_slope * (f.threshold - x).map("relu") if f.negative_slope else y


def _prelu(layer: layers.PReLU, x: Tensor) -> Tensor:
    slopes = np.asarray(layer.alpha)
    return x.map("leaky_relu", slopes.item()) if slopes.size == 1 else combine("prelu", x, slopes)


def _glu(f: keras.Operation, x: Tensor) -> Tensor:
    (axis,) = reductions.positive_axes(x, f.axis)
    x = x.as_row() if axis == 1 else x
    value, gate = map(x.gathered, np.split(x.numbered(), 2, x.feature_axis(axis)))
    return value * gate.map("sigmoid")


def _soft_shrink(f: keras.Operation, x: Tensor) -> Tensor:
    return where(x.map("abs") > f.threshold, x - x.map("clip", -f.threshold, f.threshold), 0.0)


def _sparse_plus(_: keras.Operation, x: Tensor) -> Tensor:
    rising = x.map("clip", -1, 1) + 1
    return rising * rising / 4 + (x - 1).map("relu")


_FORMULAS: dict[type | str, Callable[..., Tensor]] = {
    "ops.nn.Celu": lambda f, x: where(x > 0, x, f.alpha * (x / f.alpha).map("expm1")),
    "ops.nn.Elu": lambda f, x: x.map("elu", f.alpha, 1),
    "ops.nn.Gelu": lambda f, x: x.map("tanh_gelu" if f.approximate else "gelu"),
    "ops.nn.Glu": _glu,
    "ops.nn.HardShrink": lambda f, x: where(x.map("abs") > f.threshold, x, 0.0),
    "ops.nn.HardSigmoid": lambda _, x: x.map("hard_sigmoid"),
    "ops.nn.HardSilu": lambda _, x: x.map("hard_silu"),
    "ops.nn.HardTanh": lambda _, x: x.map("clip", -1, 1),
    "ops.nn.LeakyRelu": lambda f, x: x.map("leaky_relu", f.negative_slope),
    "ops.nn.LogSigmoid": lambda _, x: -(-x).map("softplus"),
    "ops.nn.LogSoftmax": lambda f, x: reductions.softmax(x, "log_softmax", f.axis),
    "ops.nn.Relu": lambda _, x: x.map("relu"),
    "ops.nn.Relu6": lambda _, x: x.map("clip", 0, 6),
    "ops.nn.Selu": lambda _, x: x.map("elu", _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE),
    "ops.nn.Sigmoid": lambda _, x: x.map("sigmoid"),
    "ops.nn.Silu": lambda _, x: x.map("silu"),
    "ops.nn.Softmax": lambda f, x: reductions.softmax(x, "softmax", f.axis),
    "ops.nn.Softplus": lambda _, x: x.map("softplus"),
    "ops.nn.SoftShrink": _soft_shrink,
    "ops.nn.Softsign": lambda _, x: x.map("softsign"),
    "ops.nn.Sparsemax": lambda f, x: reductions.softmax(x, "sparsemax", f.axis),
    "ops.nn.SparsePlus": _sparse_plus,
    "ops.nn.SparseSigmoid": lambda _, x: x.map("ramp", 0.5, 0.5),
    "ops.nn.Squareplus": lambda f, x: (x + (x * x + f.b).map("sqrt")) / 2,
    "ops.nn.TanhShrink": lambda _, x: x - x.map("tanh"),
    "ops.nn.Threshold": lambda f, x: where(x > f.threshold, x, f.default_value),
    "activations.activations.ReLU": _relu,
    layers.Activation: lambda f, x: activated(x, f.activation),
    layers.ELU: lambda f, x: x.map("elu", f.alpha, 1),
    layers.LeakyReLU: lambda f, x: x.map("leaky_relu", f.negative_slope),
    layers.PReLU: _prelu,
    layers.ReLU: _relu,
}
add_rules(_FORMULAS)


@rule_for(layers.Softmax)
def _softmax_layer(layer: layers.Softmax, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        return reductions.softmax(x, "softmax", layer.axis)
    kept = mask > 0.5
    return where(kept, reductions.softmax(where(kept, x, -1e9), "softmax", layer.axis), 0.0)
