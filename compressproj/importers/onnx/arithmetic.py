"""The rules for operators on each entry, for reductions, and for normalisations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import idioms, steps
from compressproj.importers.onnx.elementwise import aligned, along, beside, combined, reduced
from compressproj.importers.onnx.idioms import applied
from compressproj.importers.onnx.interpreter import Node, rule_for
from compressproj.importers.onnx.trace import NeedsLength, Refusal, View

TYPES = ("float32", "int32", "int64", "bool")

# A text is one of Keras' activations.
_OF_ONE: dict[str, Any] = {
    **{"Abs": ops.abs, "Ceil": ops.ceil, "Cos": ops.cos, "Erf": ops.erf, "Exp": ops.exp},
    **{"Floor": ops.floor, "Log": ops.log, "Neg": ops.negative, "Not": ops.logical_not},
    **{"Reciprocal": ops.reciprocal, "Round": ops.round, "Sign": ops.sign, "Sin": ops.sin},
    **{"Sqrt": ops.sqrt, "HardSwish": "hard_silu", "Atan": lambda x: ops.arctan2(x, 1.0)},
    **{name: name.lower() for name in ("Mish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}
_OF_SEVERAL = {"Add": ops.add, "Sum": ops.add, "Mul": ops.multiply, "Max": ops.maximum}
_OF_SEVERAL |= {"Min": ops.minimum, "And": ops.logical_and, "Or": ops.logical_or}
_COMPARISONS = {"Equal": ops.equal, "Less": ops.less, "LessOrEqual": ops.less_equal}
_COMPARISONS |= {"Greater": ops.greater, "GreaterOrEqual": ops.greater_equal, "Xor": ops.not_equal}
# Each takes the input, and the node's options.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "Celu": lambda x, alpha: ops.celu(x, alpha),
    "Elu": lambda x, alpha: ops.elu(x, alpha),
    "Gelu": lambda x, approximate: ops.gelu(x, approximate == "tanh"),
    "LeakyRelu": lambda x, alpha: ops.leaky_relu(x, alpha),
    "Selu": lambda x, alpha, gamma: gamma * ops.elu(x, alpha),
    "Swish": lambda x, alpha: x * ops.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, alpha: ops.threshold(x, alpha, 0.0),
}
# Each has a function for before, the reduction, and a function for after.
_REDUCTIONS: dict[str, tuple[Any, Any, Any]] = {
    "ReduceSum": (None, ops.sum, None),
    "ReduceMean": (None, ops.mean, None),
    "ReduceMax": (None, ops.max, None),
    "ReduceMin": (None, ops.min, None),
    "ReduceL1": (ops.abs, ops.sum, None),
    "ReduceL2": (ops.square, ops.sum, ops.sqrt),
    "ReduceSumSquare": (ops.square, ops.sum, None),
    "ReduceLogSum": (None, ops.sum, ops.log),
    "ReduceLogSumExp": (None, ops.logsumexp, None),
}


def floats(node: Node) -> View:
    """The first input, which must hold floats."""
    if node.x.dtype.kind != "f":
        raise Refusal(f"it computes in {node.x.dtype}, where only floats are read")
    return node.x


@rule_for(*_OF_ONE)
def _of_one(node: Node) -> View:
    return applied(
        _OF_ONE[node.kind], node.x if node.kind in ("Abs", "Neg", "Not") else floats(node)
    )


@rule_for(*_FORMULAS)
def _formula(node: Node) -> View:
    return applied(functools.partial(_FORMULAS[node.kind], **node.options), floats(node))


@rule_for("HardSigmoid")
def _hard_sigmoid(node: Node) -> View:
    """Keras' own has the slope 1/6."""
    x, scale, shift = floats(node), 6 * node.options["alpha"], 6 * node.options["beta"] - 3
    x = x if math.isclose(scale, 1, rel_tol=1e-6) else applied(ops.multiply, x, scale)
    return applied("hard_sigmoid", applied(ops.add, x, shift) if shift else x)


@rule_for(*_OF_SEVERAL, "Mean")
def _of_several(node: Node) -> Any:
    def pair(a: Any, b: Any) -> Any:
        if not isinstance(a, View) and not isinstance(b, View):
            a = node.trace.view(a)
        return _shortcut(function, a, b) or applied(function, a, b)

    function = _OF_SEVERAL.get(node.kind, ops.add)
    y = functools.reduce(pair, node.inputs)
    return applied(ops.divide, y, len(node.inputs)) if node.kind == "Mean" else y


def _shortcut(function: Any, a: Any, b: Any) -> View | None:
    """Adding zeros changes nothing, and the least of a magnitude and 0 is 0, but for NaN."""
    if function not in (ops.add, ops.minimum):
        return None
    x, y = aligned([a, b])
    if x.ids.any() and y.ids.any():
        return None
    other = View(x.trace, x.ids + y.ids, x.dtype, x.timing or y.timing)
    if function is ops.add:
        return other
    return other.with_ids(0 * other.ids) if _is_magnitude(x.trace, other.ids) else None


@rule_for("Sub")
def _subtract(node: Node) -> View:
    a, b = node.inputs
    return applied(ops.add, a, -b) if isinstance(b, np.ndarray) else applied(ops.subtract, a, b)


@rule_for("Div")
def _divide(node: Node) -> View:
    if node.dtypes[0].kind != "f":
        raise Refusal("it divides whole numbers")
    a, b = node.inputs
    if isinstance(b, np.ndarray) and b.size > 1 and (np.abs(b) > 1e-30).all():
        return applied(ops.multiply, a, 1 / b)
    return applied(ops.divide, a, b)


@rule_for("Pow")
def _power(node: Node) -> View:
    x, exponent = floats(node), node.inputs[1]
    if isinstance(exponent, View):
        return applied(ops.power, x, _cast_to(exponent, x.dtype))
    if exponent.size == 1 and exponent.ndim <= x.ndim and exponent.item() in (2, 0.5):
        return applied(ops.square if exponent.item() == 2 else ops.sqrt, x)
    return applied(ops.power, x, exponent.astype(np.float32))


@rule_for(*_COMPARISONS)
def _compare(node: Node) -> View:
    return combined(_COMPARISONS[node.kind], *node.inputs, dtype=bool)


@rule_for("IsNaN")
def _is_nan(node: Node) -> View:
    return combined(ops.not_equal, node.x, node.x, dtype=bool)


@rule_for("Where")
def _where(node: Node) -> View:
    condition, yes, no = views = aligned(node.inputs)
    if (flags := node.trace.values(condition.ids)) is None:
        return combined(ops.where, *views)
    timing = next((x.timing for x in views if x.timing), None)
    return View(node.trace, np.where(flags, yes.ids, no.ids), yes.dtype, timing)


@rule_for("Clip")
def _clip(node: Node) -> View:
    bounds: list[Any] = [
        node.options.get(name) if node.given(i) is None else node.given(i)
        for i, name in [(1, "min"), (2, "max")]
    ]
    x, is_fixed = node.x, not any(each is None or isinstance(each, View) for each in bounds)
    if is_fixed and x.dtype.kind == "f" and bounds[0] <= bounds[1]:
        low, high = (np.asarray(each).item() for each in bounds)
        return applied(lambda y: ops.clip(y, low, high), x)
    for function, bound in zip((ops.maximum, ops.minimum), bounds, strict=True):
        x = x if bound is None else applied(function, x, bound)
    return x


@rule_for("Cast", "CastLike")
def _cast(node: Node) -> Any:
    if not isinstance(node.inputs[0], View):  # Only the type comes from the inputs.
        return node.constant(0).astype(node.dtypes[0])
    return _cast_to(node.x, node.dtypes[0])


def _cast_to(x: View, dtype: np.dtype) -> View:
    """Exporters use float64 for long sums, which the model computes in float32."""
    own = "float32" if dtype == np.float64 else dtype.name
    if own not in TYPES:
        raise Refusal(
            f"it makes {dtype}, and the types are {', '.join(TYPES)}", "Export the model in float32"
        )
    if own != ("float32" if x.dtype == np.float64 else x.dtype.name):
        x = combined(lambda y: ops.cast(y, own), x, dtype=own)
    return x if x.dtype == dtype else View(x.trace, x.ids, dtype, x.timing)


@rule_for("PRelu")
def _prelu(node: Node) -> View:
    x, slopes = aligned([floats(node), node.constant(1)])
    order = x.order()
    ids, restore = steps.rows(x, order)
    alpha = node.trace.values(beside(slopes, x, order))
    assert alpha is not None

    def make(new: Any, y: Any) -> Any:
        weight = alpha.reshape((1,) * (y.ndim - 1 - alpha.ndim) + alpha.shape)
        shared = [axis + 1 for axis, size in enumerate(weight.shape) if size == 1]
        return new(layers.PReLU, shared_axes=shared or None, weights=[weight])(y)

    return x.with_ids(restore(node.trace.add(make, [ids], ids.shape, clock=x.clock).ids))


@rule_for(*_REDUCTIONS)
def _reduce(node: Node) -> View:
    x, axes = floats(node), node.constant(1, "axes", [])
    before, function, after = _REDUCTIONS[node.kind]
    every = range(0 if node.options.get("noop_with_empty_axes") else x.ndim)
    own = (axes % x.ndim).tolist() if axes.size else list(every)
    x = applied(before, x) if before else x
    y = idioms.mean(x, own) if function is ops.mean else reduced(function, x, own)
    y = applied(after, y) if after else y
    return y if node.options["keepdims"] else steps.reshaped(y, node.shapes[0])


@rule_for("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> View:
    x, axes = floats(node), range(2, node.x.ndim)
    return reduced(ops.max, x, axes) if node.kind == "GlobalMaxPool" else idioms.mean(x, axes)


@rule_for("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> View:
    x, axis = steps.stepwise(floats(node)), node.options["axis"] % node.x.ndim
    if node.options.get("select_last_index"):
        raise Refusal("it selects the last index")
    y = reduced(ops.argmax if node.kind == "ArgMax" else ops.argmin, x, [axis], np.int64)
    return steps.reshaped(
        View(x.trace, y.ids * (y is not x), np.dtype(np.int64), y.timing), node.shapes[0]
    )


@rule_for("Softmax", "LogSoftmax")
def _softmax(node: Node) -> View:
    x, first = floats(node), node.options["axis"] % node.x.ndim
    ids, own, order = along(x, range(first, first + 1 if node.interpreter.opset >= 13 else x.ndim))
    if not own:
        ids, own = ids[..., None], [-1]

    def make(new: Any, y: Any) -> Any:
        if node.kind == "Softmax":
            return new(layers.Softmax, own if len(own) > 1 else own[0])(y)
        return ops.log_softmax(y, own[0]) if len(own) == 1 else y - ops.logsumexp(y, own, True)

    return x.with_ids(
        steps.rows(x, order)[1](x.trace.add(make, [ids], ids.shape, clock=x.clock).ids)
    )


@rule_for("CumSum")
def _cumsum(node: Node) -> View:
    x = steps.stepwise(floats(node))
    if node.options["exclusive"] or node.options["reverse"]:
        raise Refusal("it is exclusive or reversed")
    ids, own, order = along(x, [node.constant(1).item() % x.ndim])
    if not own:
        return x
    result = x.trace.add(cumulative, [ids], ids.shape, clock=x.clock, axis=own[0])
    return x.with_ids(steps.rows(x, order)[1](result.ids))


def cumulative(_: Any, x: Any, axis: int) -> Any:
    return ops.cumsum(x, axis)


def _is_magnitude(trace: Any, ids: np.ndarray) -> bool:
    """Whether the ids hold sums of magnitudes, as the guards against NaN in our own export do."""
    for source in trace.owners(ids):
        if not (call := source.call):
            return False
        function = call.options.get("function", call.make)
        if function is ops.abs:
            continue
        if function not in (ops.add, ops.sum, cumulative) or any(call.options.get("numbers", ())):
            return False
        if not all(_is_magnitude(trace, x) for x in call.inputs):
            return False
    return True


@rule_for("BatchNormalization")
def _batch_normalization(node: Node) -> View:
    x, weights = floats(node), [node.constant(i) for i in range(1, 5)]
    if node.options.get("training_mode") or any(node.proto.output[1:]):
        raise Refusal("it is in training mode", "Export the model for inference")
    if x.time == 1:
        raise NeedsLength("its channels are on the free axis")
    ids, restore = steps.rows(x, sorted(x.order(), key=lambda axis: axis == 1))
    ids = ids if ids.shape[-1] == len(weights[0]) else ids[..., None]

    def make(new: Any, y: Any) -> Any:
        return new(layers.BatchNormalization, epsilon=node.options["epsilon"], weights=weights)(y)

    return x.with_ids(restore(node.trace.add(make, [ids], ids.shape, clock=x.clock).ids))


@rule_for("LayerNormalization", "RMSNormalization")
def _layer_normalization(node: Node) -> list[View]:
    x, epsilon = floats(node), node.options["epsilon"]
    axes = range(node.options["axis"] % x.ndim, x.ndim)
    y = idioms.normalized(x, axes, epsilon, node.kind == "LayerNormalization")
    results = [_scaled(y, node.given(1), node.given(2))]
    if any(node.proto.output[1:]):
        centre = idioms.mean(x, axes)
        variance = idioms.mean(combined(ops.square, combined(ops.subtract, x, centre)), axes)
        results += [centre, combined(ops.rsqrt, combined(ops.add, variance, epsilon))]
    return results


@rule_for("InstanceNormalization", "GroupNormalization")
def _group_normalization(node: Node) -> View:
    x, (gain, bias) = floats(node), (node.constant(i) for i in (1, 2))
    batch, channels, *others = x.shape
    if not isinstance(channels, int):
        raise NeedsLength("its channels are on the free axis")
    groups = node.options.get("num_groups", channels)
    parts = steps.reshaped(x, [batch, groups, channels // groups, *others])
    y = idioms.normalized(parts, range(2, parts.ndim), node.options["epsilon"], True)
    gain, bias = (
        w.repeat(channels // len(w)).reshape(-1, *[1] * len(others)) for w in (gain, bias)
    )
    return _scaled(steps.reshaped(y, x.shape), gain, bias)


def _scaled(x: View, gain: Any, bias: Any) -> View:
    x = combined(ops.multiply, x, gain)
    return x if bias is None else combined(ops.add, x, bias)
