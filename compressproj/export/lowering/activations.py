"""The rules for Keras' activations, as functions and as layers."""

import itertools
from collections.abc import Callable

import keras
import numpy as np
from keras import layers
from keras.src.activations import activations as stock  # Keras does not export these classes.
from keras.src.ops import nn

from compressproj.export.lowering.rules import lower_traced, rule_for
from compressproj.program import reducing
from compressproj.program.operations import LINEAR, Function, Unary, Value
from compressproj.program.tensors import Builder, Tensor, Unsupported, combine, where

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
        return reducing.softmax(x, "sparsemax", -1)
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


def _relu(f: stock.ReLU | layers.ReLU, x: Tensor) -> Tensor:
    if f.threshold == 0 and f.max_value is None:
        return x.map("leaky_relu", f.negative_slope) if f.negative_slope else x.map("relu")
    y = where(x > f.threshold, x, 0.0) if f.threshold else x
    y = y if f.max_value is None else y.map("clip", 0, f.max_value)
    return y - f.negative_slope * (f.threshold - x).map("relu") if f.negative_slope else y


def _glu(f: nn.Glu, x: Tensor) -> Tensor:
    (axis,) = reducing.positive_axes(x, f.axis)
    x = x.as_row() if axis == 1 else x
    value, gate = map(x.gathered, np.split(x.numbered(), 2, axis - 1 - x.timed))
    return value * gate.map("sigmoid")


def _soft_shrink(f: nn.SoftShrink, x: Tensor) -> Tensor:
    return where(x.map("abs") > f.threshold, x - x.map("clip", -f.threshold, f.threshold), 0.0)


def _sparse_plus(_: nn.SparsePlus, x: Tensor) -> Tensor:
    rising = x.map("clip", -1, 1) + 1
    return rising * rising / 4 + (x - 1).map("relu")


_FORMULAS: dict[type, Callable[..., Tensor]] = {
    nn.Celu: lambda f, x: where(x > 0, x, f.alpha * (x / f.alpha).map("expm1")),
    nn.Elu: lambda f, x: x.map("elu", f.alpha, 1),
    nn.Gelu: lambda f, x: x.map("tanh_gelu" if f.approximate else "gelu"),
    nn.Glu: _glu,
    nn.HardShrink: lambda f, x: where(x.map("abs") > f.threshold, x, 0.0),
    nn.HardSigmoid: lambda _, x: x.map("hard_sigmoid"),
    nn.HardSilu: lambda _, x: x.map("hard_silu"),
    nn.HardTanh: lambda _, x: x.map("clip", -1, 1),
    nn.LeakyRelu: lambda f, x: x.map("leaky_relu", f.negative_slope),
    nn.LogSigmoid: lambda _, x: -(-x).map("softplus"),
    nn.LogSoftmax: lambda f, x: reducing.softmax(x, "log_softmax", f.axis),
    nn.Relu: lambda _, x: x.map("relu"),
    nn.Relu6: lambda _, x: x.map("clip", 0, 6),
    nn.Selu: lambda _, x: x.map("elu", _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE),
    nn.Sigmoid: lambda _, x: x.map("sigmoid"),
    nn.Silu: lambda _, x: x.map("silu"),
    nn.Softmax: lambda f, x: reducing.softmax(x, "softmax", f.axis),
    nn.Softplus: lambda _, x: x.map("softplus"),
    nn.SoftShrink: _soft_shrink,
    nn.Softsign: lambda _, x: x.map("softsign"),
    nn.Sparsemax: lambda f, x: reducing.softmax(x, "sparsemax", f.axis),
    nn.SparsePlus: _sparse_plus,
    nn.SparseSigmoid: lambda _, x: x.map("ramp", 0.5, 0.5),
    nn.Squareplus: lambda f, x: (x + (x * x + f.b).map("sqrt")) / 2,
    nn.TanhShrink: lambda _, x: x - x.map("tanh"),
    nn.Threshold: lambda f, x: where(x > f.threshold, x, f.default_value),
    stock.ReLU: _relu,
    layers.Activation: lambda f, x: activated(x, f.activation),
    layers.ELU: lambda f, x: x.map("elu", f.alpha, 1),
    layers.LeakyReLU: lambda f, x: x.map("leaky_relu", f.negative_slope),
    layers.PReLU: lambda f, x: x.map("relu") + np.asarray(f.alpha) * combine("minimum", x, 0.0),
    layers.ReLU: _relu,
}
for _kind, _formula in _FORMULAS.items():
    rule_for(_kind)(_formula)


@rule_for(layers.Softmax)
def _softmax_layer(layer: layers.Softmax, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        return reducing.softmax(x, "softmax", layer.axis)
    kept = mask > 0.5
    return where(kept, reducing.softmax(where(kept, x, -1e9), "softmax", layer.axis), 0.0)
