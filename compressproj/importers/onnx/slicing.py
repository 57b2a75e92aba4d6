"""The rules for slices, padding and indices, which may also go along the free axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from compressproj.importers.onnx import elementwise, rearranging, steps
from compressproj.importers.onnx.interpreter import Node, rule_for
from compressproj.importers.onnx.trace import (
    Ids,
    NeedsLength,
    Size,
    Timing,
    Trace,
    Varying,
    View,
    size_of,
)
from compressproj.layers.positions import Positions
from compressproj.program.windows import FAR, Sliding

_MOST_STRIDE = 64  # of a window whose padding changes with the length


@rule_for("Slice")
def _slice(node: Node) -> View:
    x, starts, ends = node.x, _sizes(node, 1, "starts"), _sizes(node, 2, "ends")
    axes = (node.constant(3, "axes", range(len(starts))) % x.ndim).tolist()
    strides = node.constant(4, default=[1] * len(starts)).tolist()
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        if axis != x.time:
            if not isinstance(start, int) or not isinstance(end, int):
                raise NeedsLength("it slices a fixed axis by the length of the free one")
            x = x.with_ids(x.ids[(*[np.s_[:]] * axis, slice(start, end, stride))])
        elif x.formula[:1] == ("same",):
            taps = _windows(x, np.array([start]), stride, node.shapes[0][axis])
            x = taps.with_ids(taps.ids.take(0, axis + 1))
        else:
            first, last = (_from_an_end(bound, x.shape[axis]) for bound in (start, end))
            is_open = first * stride <= -FAR, last * stride >= FAR
            x = steps.sliced(
                x, slice(None if is_open[0] else first, None if is_open[1] else last, stride)
            )
    return x


@rule_for("Pad")
def _pad(node: Node) -> View:
    x, mode, fill = node.x, node.options["mode"], node.constant(2, "value", 0).item()
    axes, pads = node.constant(3, default=range(x.ndim)) % x.ndim, _sizes(node, 1, "pads")
    for axis, before, after in zip(axes.tolist(), pads, pads[len(axes) :], strict=False):
        if isinstance(before, int) and isinstance(after, int):
            x = padded(x, axis, before, after, mode, fill)
        elif axis == x.time and mode == "constant":
            x = _padded_as_same(x, before, after, fill)
        else:
            raise NeedsLength("its padding changes with the length")
    return x


def padded(
    x: View, axis: int, before: int, after: int, mode: Any = "constant", fill: float = 0
) -> View:
    """A negative count crops the axis."""
    if not before and not after:
        return x
    if axis == x.time:
        return steps.padded(x, before, after, mode, fill)
    kept = x.ids.take(range(max(-before, 0), x.ids.shape[axis] + min(after, 0)), axis)
    widths = [(max(before, 0), max(after, 0)) if a == axis else (0, 0) for a in range(x.ndim)]
    if mode == "constant":
        return x.with_ids(np.pad(kept, widths, constant_values=x.trace.view(fill, x.dtype).ids))
    return x.with_ids(np.pad(kept, widths, mode))


def _padded_as_same(x: View, before: Size, after: Size, fill: float) -> View:
    """Padding such as Keras' "same" makes with a stride. Only `_windows` can read the result."""
    x = steps.stepwise(x)
    assert x.timing
    lengths, total = np.array(x.timing.clock), np.add(before, after)
    for stride in range(2, _MOST_STRIDE + 1):
        reach = int((total + (lengths - 1) % stride)[np.argmax(total)])
        wanted = np.maximum(reach - (lengths - 1) % stride, 0)
        if (total == wanted).all() and (wanted // 2 == before).all():
            clock = tuple((lengths + total).tolist())
            result = x.trace.add(_unreadable, [], x.ids.shape, x.dtype, None, clock)
            formula = "same", x, Sliding(reach + 1, 1, stride, True), fill
            return View(x.trace, result.ids, x.dtype, x.timing._replace(clock=clock), formula)
    raise NeedsLength("its padding changes with the length")


def _unreadable(_: Any) -> None:
    raise NeedsLength("its padding changes with the length")


@rule_for("Range")
def _range(node: Node) -> View:
    start, step, size = node.constant(0).item(), node.constant(2).item(), node.shapes[0][0]
    assert not isinstance(size, int)
    like = [node.trace.clocks[size].ids] if size in node.trace.clocks else []
    options = {"start": start, "step": step, "kind": node.dtypes[0].name}
    result = node.trace.add(_counted, like, [1], node.dtypes[0], None, size, **options)
    return View(node.trace, result.ids, result.dtype, Timing(0, size))


def _counted(new: Any, *like: Any, start: float, step: float, kind: str) -> Any:
    if not like:
        raise NeedsLength("it counts to other than the length of a sequence")
    numbers = ops.cast(new(Positions)(*like), kind)
    return numbers if (start, step) == (0, 1) else numbers * step + start


def gathered(node: Node) -> View:
    """`Gather` from a tensor, by constants or by the numbers of steps."""
    x, indices, axis = node.x, node.inputs[1], node.options["axis"] % node.x.ndim
    if axis != x.time:
        node.constant(1)
        return rearranging.moved(node, [x])
    if isinstance(indices, View) and indices.time == 0 and len(indices.ids) == 1:
        offsets, stride = _progression(x.trace, indices.ids.ravel())
        return steps.reshaped(_windows(x, offsets, stride, indices.shape[0]), node.shapes[0])
    index, *others = _sizes(node, 1)
    if others:
        raise NeedsLength("it picks several steps of the free axis")
    start = _from_an_end(index, x.shape[axis])
    return steps.reshaped(steps.sliced(x, np.s_[start : start + 1 or None]), node.shapes[0])


def _progression(trace: Trace, ids: Ids) -> tuple[np.ndarray, int]:
    """What the ids hold at the first step, and how much each step adds to that."""
    if (constant := trace.values(ids)) is not None:
        return constant.astype(int), 0
    source, *others = trace.owners(ids)
    if not others and (call := source.call):
        if call.make is _counted:
            return np.full(ids.shape, call.options["start"]), call.options["step"]
        function, operands = elementwise.operands_of(trace, ids)
        if function is ops.add:
            a, b = (_progression(trace, x) if np.ndim(x) else (x, 0) for x in operands)
            return a[0] + b[0], a[1] + b[1]
    raise NeedsLength("it picks steps of the free axis that are no windows")


def _windows(x: View, offsets: np.ndarray, stride: int, count: Size) -> View:
    """So many windows over the free axis, whose taps are at those offsets, on a new axis."""
    assert x.time is not None
    if x.formula[:1] == ("same",):
        y = steps.windowed(*x.formula[1:])
    else:
        y = steps.windowed(x, Sliding(int(offsets.max()) + 1, 1, max(stride, 1)))
    if y.shape[x.time] != count or offsets.min() < 0:
        raise NeedsLength("it picks steps of the free axis that are no windows")
    (source,) = x.trace.owners(y.ids)
    if y.clock and x.trace.clocks[y.clock].dtype.kind != "f":  # The indices had it first.
        x.trace.clocks[y.clock] = source
    return y.with_ids(y.ids.take(offsets, x.time + 1))


def _sizes(node: Node, index: int, option: str = "") -> Sequence[Size]:
    """The entries of an input, which may follow from the length."""
    if isinstance(given := node.given(index), Varying):
        return list(map(size_of, given.trials.reshape(len(given.trials), -1).T.tolist()))
    return node.constant(index, option).ravel().tolist()


def _from_an_end(bound: Size, lengths: Size) -> int:
    """A place on the free axis, as Python counts it from either end."""
    if isinstance(bound, int):
        return bound
    missing = size_of(np.minimum(np.subtract(bound, lengths), 0).tolist())
    if not isinstance(missing, int):
        raise NeedsLength("it slices the free axis at a place that moves with its length")
    return missing or FAR
