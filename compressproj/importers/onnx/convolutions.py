"""The rules for convolutions and poolings.

The layer's first axis is time, wherever the tensor has steps. So a convolution inside a frame is
one with a further axis, along which its kernel has a single tap.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import fourier, products, rearranging, slicing, steps
from compressproj.importers.onnx.arithmetic import floats
from compressproj.importers.onnx.elementwise import combined
from compressproj.importers.onnx.interpreter import Node, rule_for
from compressproj.importers.onnx.trace import (
    NeedsLength,
    Refusal,
    Size,
    Timing,
    View,
    relabelled,
    size_of,
)
from compressproj.program.windows import Sliding

_STILL = Sliding()
_STEPS = -1  # labels the axis of time, where a tensor of the file has no such axis to slide along


@rule_for("Conv")
def _conv(node: Node) -> View:
    kernel = np.moveaxis(node.constant(1), (0, 1), (-1, -2))
    x, slidings = floats(node), _slidings(node, kernel.shape[:-2])
    bias, groups = node.constant(2), node.options["group"]
    if groups == 1 and (y := fourier.convolved(x, kernel, slidings)):
        return y if bias is None else combined(ops.add, y, bias.reshape(-1, *[1] * len(slidings)))
    return _convolved(x, kernel, bias, groups, slidings)


@rule_for("ConvTranspose")
def _conv_transpose(node: Node) -> View:
    """Keras has this without groups or dilation. Any other is a convolution of the spread input."""
    x, weights, bias = steps.stepwise(floats(node)), node.constant(1), node.constant(2)
    groups, slidings = node.options["group"], _slidings(node, weights.shape[2:], padded=False)
    wholes = [
        np.subtract(n, 1) * s.stride + s.reach + 1
        for n, s in zip(x.shape[2:], slidings, strict=True)
    ]
    crops = [_crops(node, axis, whole) for axis, whole in enumerate(wholes)]
    is_stock = groups == 1 and any(s.stride > 1 for s in slidings) and np.min(crops) >= 0
    if is_stock and all(s.dilation == 1 for s in slidings):
        kernel = np.moveaxis(weights, (0, 1), (-1, -2))
        extras = [max(s.stride - s.taps, 0) for s in slidings]
        sizes = [
            size_of(np.ravel(n + extra).tolist()) for n, extra in zip(wholes, extras, strict=True)
        ]
        y = _slid(x, slidings, _transposed, kernel.shape[-2], sizes, kernel=kernel, offset=bias)
        for axis, ((before, after), extra) in enumerate(zip(crops, extras, strict=True), 2):
            y = slicing.padded(y, axis, -before, -after - extra)
        return y
    plain = []
    for axis, (s, (before, after)) in enumerate(zip(slidings, crops, strict=True), 2):
        spread = np.multiply.outer(np.moveaxis(x.ids, axis, -1), np.arange(s.stride) == 0)
        x = x.with_ids(np.moveaxis(spread.reshape(*spread.shape[:-2], -1), -1, axis))
        if x.timing and x.time == axis:
            x = steps.stepwise(View(x.trace, x.ids, x.dtype, x.timing._replace(inner=s.stride)))
        before, after = s.reach - before, s.reach - after - (s.stride - 1)
        x = slicing.padded(x, axis, min(before, 0), min(after, 0))
        plain.append(Sliding(s.taps, s.dilation, 1, False, max(before, 0), max(after, 0)))
    flipped = np.flip(weights, tuple(range(2, weights.ndim)))
    by_group = flipped.reshape(groups, -1, *weights.shape[1:])
    kernel = np.moveaxis(by_group, (1, 0, 2), (-3, -2, -1))
    return _convolved(x, kernel.reshape(*kernel.shape[:-2], -1), bias, groups, plain)


def _crops(node: Node, axis: int, whole: Any) -> tuple[int, int]:
    """What a transposed convolution leaves out at each end of that axis of its whole result."""
    rank, options = node.x.ndim - 2, node.options
    total = size_of(np.ravel(whole - np.array(node.shapes[0][axis + 2])).tolist())
    if not isinstance(total, int):
        raise NeedsLength("its output has a fixed length")
    before = options.get("pads", [0] * rank)[axis]
    if "output_shape" in options or options["auto_pad"].startswith("SAME"):
        both = max(total + options.get("output_padding", [0] * rank)[axis], 0)
        before = both // 2 if options["auto_pad"] == "SAME_UPPER" else both - both // 2
    return before, total - before


@rule_for("MaxPool", "AveragePool")
def _pool(node: Node) -> View:
    x, slidings = floats(node), _slidings(node, node.options["kernel_shape"])
    if any(node.proto.output[1:]) or any(s.dilation > 1 for s in slidings):
        raise Refusal("it has a dilation, or gives indices")
    extended = list(slidings)
    for axis, s in enumerate(slidings if node.options.get("ceil_mode") else ()):
        count, size = node.shapes[0][axis + 2], x.shape[axis + 2]
        last = (np.array(count) - 1) * s.stride + s.taps - s.before - np.array(size)
        extended[axis] = s._replace(after=max(int(last.max()), s.after))
    channels, sizes = x.ids.shape[1], node.shapes[0][2:]
    if node.kind == "MaxPool":
        return _slid(x, extended, _pooled, channels, sizes, kind="MaxPooling")
    for axis, s in enumerate(slidings if node.options.get("count_include_pad") else ()):
        if s.same:
            raise NeedsLength("it counts padding that changes with the length")
        x = slicing.padded(x, axis + 2, s.before, s.after)
        extended[axis] = s._replace(before=0, after=extended[axis].after - s.after)
    return _slid(x, extended, _pooled, channels, sizes, kind="AveragePooling")


def _slidings(node: Node, taps: Sequence[int], padded: bool = True) -> list[Sliding]:
    """Only an axis of time may be `same`, where its padding changes with its length."""
    rank, options, found = len(taps), node.options, []
    pads = options.get("pads", [0] * 2 * rank) if padded else [0] * 2 * rank
    for axis, size in enumerate(node.x.shape[2:]):
        dilation, stride = (
            options.get(name, [1] * rank)[axis] for name in ("dilations", "strides")
        )
        s = Sliding(taps[axis], dilation, stride, False, pads[axis], pads[rank + axis])
        mode = options["auto_pad"] if padded else "VALID"
        if mode == "SAME_UPPER" and stride > 1 and not isinstance(size, int):
            s = s._replace(same=True)
        elif mode.startswith("SAME"):
            if not (both := _same_padding(s, size if isinstance(size, int) else None)):
                raise NeedsLength("its padding changes with the length")
            before, after = both if mode == "SAME_UPPER" else both[::-1]
            s = s._replace(before=before, after=after)
        found.append(s)
    return found


def _convolved(
    x: View, kernel: np.ndarray, bias: Any, groups: int, slidings: Sequence[Sliding]
) -> View:
    """`kernel` is Keras'. Zeros around `x` become padding, and taps that read only those go."""
    x, slidings, sizes = steps.stepwise(x) if x.time else x, list(slidings), list[Size]()
    for axis, s in enumerate(slidings, 2):
        spare = 0 if s.same else s.before + s.after - s.reach
        count = (np.array(x.shape[axis]) + spare - 1) // s.stride + 1
        sizes.append(size_of(np.ravel(count).tolist()))
        if axis == x.time:
            continue
        real = np.flatnonzero(np.moveaxis(x.ids, axis, 0).reshape(x.ids.shape[axis], -1).any(1))
        first, end = (real[0], real[-1] + 1) if real.size else (0, x.ids.shape[axis])
        s = s._replace(before=int(s.before + first), after=int(s.after + x.ids.shape[axis] - end))
        x = x.with_ids(x.ids.take(range(first, end), axis))
        live = np.flatnonzero((s.places(end - first) >= 0).any(0))
        unread = [live[0], s.taps - 1 - live[-1]] if live.size else [0, 0]
        dead = np.minimum(unread, [s.before // s.dilation, s.after // s.dilation])
        kernel = kernel.take(range(dead[0], s.taps - dead[1]), axis - 2)
        before, after = (int(pad - n * s.dilation) for n, pad in zip(dead, s[-2:], strict=True))
        slidings[axis - 2] = s._replace(taps=kernel.shape[axis - 2], before=before, after=after)
    if groups == 1:
        order = products.feature_order(np.moveaxis(x.ids, 1, -1))
        x, kernel = x.with_ids(x.ids[:, order]), kernel[..., order, :]
    options = {"kernel": kernel, "offset": bias, "groups": groups}
    return _slid(x, slidings, convolution, kernel.shape[-1], sizes, **options)


def _slid(
    x: View,
    slidings: Sequence[Sliding],
    make: Callable[..., Any],
    channels: int,
    sizes: Sequence[Size],
    **options: Any,
) -> View:
    """A call that slides over `x`, which is `[examples, channels, *axes]`, to give `sizes`."""
    if x.time == 1:
        raise NeedsLength("its channels are on the free axis")
    x = steps.stepwise(x) if x.time else x
    by_axis = {0: _STILL} | dict(enumerate(slidings, 2))
    by_axis = {axis: s._replace(dilation=1) if s.taps == 1 else s for axis, s in by_axis.items()}
    made = {0: x.ids.shape[0]} | dict(enumerate(steps.of_one_step(sizes), 2))
    is_idle = {
        a: x.ids.shape[a] == made[a] == s.taps == 1 and not s.before + s.after
        for a, s in by_axis.items()
    }
    fixed = [a for a in x.order() if a != 1 and not is_idle[a] and (a != x.time or a == 0)]
    clock = x.trace.clock_of([x.ids], x.clock)
    axes = [x.time or _STEPS] * bool(clock) + fixed
    if len(axes) > 3:
        raise Refusal("it slides along more than three axes, with that of time")
    if "kernel" in options:
        labels = [*range(2, x.ndim), "in", "out"]
        options["kernel"] = relabelled(options["kernel"], labels, [*axes, "in", "out"])
    ids = relabelled(x.ids, range(x.ndim), [*fixed, 1])
    gives = sizes[x.time - 2] if x.time else clock
    if isinstance(gives, int):
        raise NeedsLength("its output has a fixed length")
    shape, own = [*(made[a] for a in fixed), channels], [by_axis.get(a, _STILL) for a in axes]
    lean = [n for n in shape[:-1] if n != 1] + shape[-1:]
    result = x.trace.add(make, [ids], lean, np.float32, clock, gives, slidings=own, **options)
    y = View(x.trace, result.ids.reshape(shape), x.dtype).aligned([*fixed, 1], range(x.ndim))
    y.timing = Timing(x.time, gives) if x.time and gives else x.timing
    return y


def convolution(
    new: Any, x: Any, slidings: Sequence[Sliding], kernel: np.ndarray, offset: Any, groups: int
) -> Any:
    channels, filters = kernel.shape[-2:]
    if all(s == _STILL for s in slidings):
        by_group = kernel.reshape(channels, groups, -1).swapaxes(0, 1)
        if channels > 1 or groups == 1 or not slidings:
            return products.dense(new, x, by_group, offset)
    taps, dilations, strides, *_ = zip(*slidings, strict=True)
    options = {"strides": strides, "dilation_rate": dilations, "use_bias": offset is not None}
    bias = [] if offset is None else [offset]
    if max(strides) > 1 and max(dilations) > 1:  # Keras' layers take only one of the two.
        y = convolution(new, x, [s._replace(stride=1) for s in slidings], kernel, offset, groups)
        return y[(np.s_[:], *(np.s_[::stride] for stride in strides))]
    is_depthwise = channels == 1 < groups and len(taps) < 3 and len(set(strides)) == 1
    causal = slidings[0]._replace(same=False, before=slidings[0].reach, after=0)
    is_causal = list(slidings) == [causal] and taps[0] > 1 and not is_depthwise
    x, padding = (x, "causal") if is_causal else _with_padding(new, x, slidings)
    if is_depthwise:
        weights = [kernel.reshape(*taps, groups, -1), *bias]
        options |= {"depth_multiplier": filters // groups, "padding": padding, "weights": weights}
        return new(_stock("DepthwiseConv", taps), taps, **options)(x)
    options |= {"groups": groups, "padding": padding, "weights": [kernel, *bias]}
    return new(_stock("Conv", taps), filters, taps, **options)(x)


def _transposed(
    new: Any, x: Any, slidings: Sequence[Sliding], kernel: np.ndarray, offset: Any
) -> Any:
    taps, _, strides, *_ = zip(*slidings, strict=True)
    options = {
        "use_bias": offset is not None,
        "weights": [kernel, *([] if offset is None else [offset])],
    }
    return new(_stock("Conv", taps, "Transpose"), kernel.shape[-2], taps, strides, **options)(x)


def _pooled(new: Any, x: Any, slidings: Sequence[Sliding], kind: str) -> Any:
    """Padding counts neither for a maximum nor for a mean."""
    if not slidings:
        return x
    taps, _, strides, *_ = zip(*slidings, strict=True)
    padded, padding = _with_padding(new, x, slidings, -math.inf if kind == "MaxPooling" else 0)
    y = new(_stock(kind, taps), taps, strides, padding)(padded)
    if padded is x or kind == "MaxPooling":
        return y
    ones, _ = _with_padding(new, ops.ones_like(x[..., :1]), slidings)
    return y / new(_stock(kind, taps), taps, strides, padding)(ones)


def _with_padding(
    new: Any, x: Any, slidings: Sequence[Sliding], fill: float = 0
) -> tuple[Any, str]:
    """The input of a layer, and its `padding`."""
    pads = [(s.before, s.after) for s in slidings]
    if not any(s.same or s.before or s.after for s in slidings):
        return x, "valid"
    pairs = zip(slidings, x.shape[1:-1], strict=True)
    if all(s.same or _same_padding(s, size) == s[-2:] for s, size in pairs):
        return x, "same"
    if any(s.same for s in slidings):
        raise NeedsLength("its padding changes with the length")
    if fill:
        return ops.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill), "valid"
    return new(_stock("ZeroPadding", pads), pads if len(pads) > 1 else pads[0])(x), "valid"


def _same_padding(s: Sliding, size: int | None) -> tuple[int, int] | None:
    """None if it changes with a free size."""
    return None if size is None and s.stride > 1 else s.same_padding(size or 1)


def _stock(stem: str, axes: Sequence[object], ending: str = "") -> type:
    return getattr(layers, f"{stem}{len(axes)}D{ending}")


@rule_for("Resize")
def _resize(node: Node) -> View:
    mode = node.options.get("coordinate_transformation_mode")
    if node.options["mode"] != "nearest" or mode == "tf_crop_and_resize":
        raise Refusal("it interpolates or crops, where only the nearest entry is read")
    return rearranging.moved(node, [node.x])
