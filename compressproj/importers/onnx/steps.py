"""Calls that move whole steps of the free axis."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from keras import layers, ops

from compressproj.importers.onnx.trace import Clock, Ids, NeedsLength, Size, Timing, View
from compressproj.layers.frames import Windows
from compressproj.program.windows import Sliding


def ratio(size: Size, clock: Clock) -> Fraction | None:
    """How many times the clock's steps that size is, if that is the same in each trial."""
    found = set() if isinstance(size, int) else set(map(Fraction, size, clock))
    return found.pop() if len(found) == 1 else None


def of_one_step(shape: Sequence[Size], count: int = 1) -> list[int]:
    """The shape with `count` entries on any free axis."""
    return [size if isinstance(size, int) else count for size in shape]


def rows(view: View, order: Sequence[int] | None = None) -> tuple[Ids, Callable[[Ids], Ids]]:
    """The ids as a layer should take them, and a function that puts its result's ids back."""
    axes = view.order() if order is None else order
    ids = view.ids.transpose(axes)
    shape = [size for size in ids.shape if size != 1] or [1]
    return ids.reshape(shape), lambda made: made.reshape(ids.shape).transpose(np.argsort(axes))


def stepwise(view: View) -> View:
    """The same tensor, in which a step has one entry of the free axis."""
    if not view.timing or (count := view.ids.shape[view.timing.axis]) == 1:
        return view
    axis, clock, inner = view.timing
    if inner != count:
        raise NeedsLength("it reads an axis in which time is mixed with another")
    order = [axis, *(a for a in view.order() if a != axis)]
    first, restore = rows(view.with_ids(view.ids.take([0], axis)), order)
    longer = tuple(count * steps for steps in clock)
    operand = view.ids.transpose(order).reshape(count, *first.shape)
    result = view.trace.add(
        _reshape, [operand], first.shape, view.dtype, clock, longer, sizes=first.shape
    )
    return View(view.trace, restore(result.ids), view.dtype, Timing(axis, longer))


def grouped(view: View, count: int) -> View:
    """The same tensor, in which a step has `count` entries of the free axis."""
    view = stepwise(view)
    assert view.timing
    axis, clock, _ = view.timing
    if any(steps % count for steps in clock):
        raise NeedsLength(f"it cuts the free axis into parts of {count}")
    (ids, restore), shorter = rows(view), tuple(steps // count for steps in clock)
    sizes = (count, *ids.shape)
    result = view.trace.add(_reshape, [ids], sizes, view.dtype, clock, shorter, sizes=sizes)
    made = np.concatenate(list(map(restore, result.ids)), axis)
    return View(view.trace, made, view.dtype, Timing(axis, shorter, count))


def resampled(function: Callable[[Any], Any], view: View, steps: Size | None) -> View:
    """`function` of a tensor whose steps are on axis 1. It gives so many steps, or no such axis."""
    view = stepwise(view)
    assert view.time is not None
    (ids, restore), clock = rows(view), steps if isinstance(steps, tuple) else None
    shape = (steps, *ids.shape) if isinstance(steps, int) else ids.shape
    result = view.trace.add(lambda _, x: function(x), [ids], shape, view.dtype, view.clock, clock)
    made = np.concatenate(list(map(restore, result.ids.reshape(-1, *ids.shape))), view.time)
    return View(view.trace, made, view.dtype, Timing(view.time, clock) if clock else None)


def sliced(view: View, steps: slice) -> View:
    """That slice of the free axis. Its ends may count from either end of the axis."""
    assert view.time is not None and not isinstance(lengths := view.shape[view.time], int)
    if steps.step in (None, 1) and not steps.start and steps.stop is None:
        return view
    counts = tuple(len(range(length)[steps]) for length in lengths)
    if len(set(counts)) > 1:
        return resampled(lambda x: x[:, steps], view, counts)
    if counts[0] == 1:  # A stream can give its last step.
        index = steps.start or (0 if (steps.step or 1) > 0 else -1)
        return resampled(lambda x: x[:, index], view, None)
    return resampled(lambda x: x[:, steps], view, counts[0])


def padded(view: View, before: int, after: int, mode: str = "constant", fill: float = 0) -> View:
    """A negative count crops the free axis."""
    view = sliced(view, np.s_[max(-before, 0) : after if after < 0 else None])
    before, after = max(before, 0), max(after, 0)
    if not before and not after:
        return view
    assert view.time is not None and not isinstance(lengths := view.shape[view.time], int)
    if mode == "edge":
        parts = [(sliced(view, np.s_[:1]), before), (view, 1), (sliced(view, np.s_[-1:]), after)]
        return joined([x.with_ids(x.ids.repeat(n, view.time)) for x, n in parts if n], view.time)
    if mode not in ("constant", "reflect"):
        raise NeedsLength(f"it pads the free axis in the mode {mode!r}")

    def pad(x: Any) -> Any:
        widths = [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)]
        return ops.pad(x, widths, mode, fill or None)

    return resampled(pad, view, tuple(length + before + after for length in lengths))


def windowed(view: View, sliding: Sliding, fill: float = 0) -> View:
    """The free axis becomes that of the windows, and a new axis after it holds their taps."""
    view = stepwise(view)
    assert view.timing
    (ids, restore), (axis, clock, _) = rows(view), view.timing
    spare = 0 if sliding.same else sliding.before + sliding.after - sliding.reach
    counts = tuple(-(-(length + spare) // sliding.stride) for length in clock)
    options = {"sliding": sliding, "fill": fill}
    result = view.trace.add(
        windows, [ids], (sliding.taps, *ids.shape), view.dtype, clock, counts, **options
    )
    made = np.stack(list(map(restore, result.ids)), axis + 1)
    return View(view.trace, made, view.dtype, Timing(axis, counts))


def windows(new: Any, x: Any, sliding: Sliding, fill: float = 0) -> Any:
    return new(Windows, sliding, fill)(x)


def joined(views: Sequence[View], axis: int) -> View:
    """Concatenates along the free axis. Some of the views may have a fixed size there."""
    first = stepwise(next(view for view in views if view.timing))
    order, trace = [axis, *(a for a in first.order() if a != axis)], first.trace
    ids, restore = rows(first, order)
    parts = []
    for view in map(stepwise, views):  # Each has a clock of its own, and so a call of its own.
        own = view.ids.transpose(order).reshape(*[-1] * (view.timing is None), *ids.shape)
        parts.append(trace.add(unchanged, [own], own.shape, first.dtype, view.clock).ids)
    clock = tuple(np.sum(np.broadcast_arrays(*(x.shape[axis] for x in views)), 0).tolist())
    result = trace.add(
        lambda _, *x: ops.concatenate(x, 1), parts, ids.shape, first.dtype, "their own", clock
    )
    return View(trace, restore(result.ids), first.dtype, Timing(axis, clock))


def reshaped(view: View, shape: Sequence[Size]) -> View:
    if not view.timing:
        return view.with_ids(view.ids.reshape(of_one_step(shape)))
    axis = next(a for a, size in enumerate(shape) if not isinstance(size, int))
    if not (share := ratio(shape[axis], view.timing.clock)):
        raise NeedsLength("it gives the free axis a length that does not follow from its own")
    sizes = of_one_step(shape, share.numerator)
    if share.denominator > 1:
        return reshaped(grouped(view, share.denominator * view.ids.shape[view.timing.axis]), shape)
    after = view.timing.inner * math.prod(view.ids.shape[view.timing.axis + 1 :])
    inner, rest = divmod(after, math.prod(sizes[axis + 1 :]))
    if rest or share.numerator % inner:
        raise NeedsLength("it mixes the free axis with another")
    return View(
        view.trace, view.ids.reshape(sizes), view.dtype, Timing(axis, view.timing.clock, inner)
    )


def _reshape(new: Any, x: Any, sizes: tuple[int, ...]) -> Any:
    return new(layers.Reshape, (-1, *sizes))(x)


def unchanged(_: Any, x: Any) -> Any:
    return x
