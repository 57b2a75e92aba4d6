"""The rules for operators that only move numbers, and for those that read a shape.

Most share one rule, which runs the operator itself on the ids of its inputs.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from compressproj.importers.onnx import steps
from compressproj.importers.onnx.interpreter import Node, known, rule_for, values
from compressproj.importers.onnx.trace import NeedsLength, Refusal, Timing, Varying, View, size_of
from compressproj.layers.positions import Positions

_STEP = 2**40  # A probe's ids have the number of their step, from 1, times this added to them.
_PROBED = 3  # steps


@rule_for("Identity")
def _identity(node: Node) -> Any:
    return node.inputs[0]


@rule_for("Dropout")
def _dropout(node: Node) -> list[Any]:
    if node.constant(2, default=False):
        raise Refusal("it is in training mode", "Export the model for inference")
    return [node.inputs[0], node.x.with_ids(node.trace.view(np.ones(node.x.ids.shape, bool)).ids)]


@rule_for("If")
def _if(node: Node) -> list[Any]:
    body = node.options["then_branch" if node.constant(0) else "else_branch"]
    return values(node.interpreter.run(body, {}, node.scope), [y.name for y in body.output])


@rule_for("Shape", "Size")
def _shape(node: Node) -> Any:
    sizes = [np.broadcast_to(size, node.interpreter.trials) for size in node.x.shape]
    trials = np.array(sizes, np.int64).reshape(-1, node.interpreter.trials).T
    own = trials[:, node.options.get("start") : node.options.get("end")]
    return known(list(trials.prod(1) if node.kind == "Size" else own))


@rule_for("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(node: Node) -> View:
    if not node.shapes:
        node.constant(1)
    return steps.reshaped(node.x, node.shapes[0])


@rule_for("Transpose")
def _transpose(node: Node) -> View:
    axes = range(node.x.ndim)
    return node.x.aligned(axes, node.options.get("perm", axes[::-1]))


@rule_for("Expand", "ConstantOfShape")
def _expand(node: Node) -> View:
    if not node.shapes:
        node.constant(len(node.inputs) - 1)
    x = node.x if node.kind == "Expand" else node.trace.view(node.evaluated([np.int64([1])])[0][0])
    shape = node.shapes[0]
    x = x.aligned(range(-x.ndim, 0), range(-len(shape), 0))
    sizes = list(shape)
    for axis, size in enumerate(shape):
        if x.time == axis:
            sizes[axis] = x.ids.shape[axis]
        elif not isinstance(size, int):
            x.timing, sizes[axis] = _timing(node, axis, size)
    return x.with_ids(np.broadcast_to(x.ids, sizes))


def _timing(node: Node, axis: int, size: tuple[int, ...]) -> tuple[Timing, int]:
    """For a new free axis of that size: a clock that some tensor has, and the entries of a step."""
    shares = [(steps.ratio(size, clock), clock) for clock in node.trace.clocks]
    fitting = [
        (share.numerator, clock) for share, clock in shares if share and share.denominator == 1
    ]
    if not fitting:
        raise NeedsLength("it makes an axis whose length no other tensor has")
    count, clock = min(fitting)
    return Timing(axis, clock, count), count


@rule_for("Range")
def _range(node: Node) -> View:
    start, step = node.constant(0), node.constant(2)
    if (
        not node.shapes
        or isinstance(size := node.shapes[0][0], int)
        or size not in node.trace.clocks
    ):
        raise NeedsLength("it counts to other than the length of a sequence")

    def make(new: Any, x: Any) -> Any:
        numbers = ops.cast(ops.expand_dims(new(Positions)(x), -1), node.dtypes[0].name)
        return numbers if (start, step) == (0, 1) else numbers * step.item() + start.item()

    result = node.trace.add(make, [node.trace.clocks[size].ids], [1], node.dtypes[0])
    return View(node.trace, result.ids, result.dtype, Timing(0, size))


@rule_for("Concat")
def _concat(node: Node) -> Any:
    views = [node.trace.view(x) for x in node.inputs if 0 not in x.shape] or [node.x]
    axis = node.options["axis"] % node.x.ndim
    if len(views) == 1:
        return views[0]
    return steps.joined(views, axis) if any(x.time == axis for x in views) else moved(node, views)


@rule_for("Slice")
def _slice(node: Node) -> View:
    x = node.x
    bounds = [
        node.given(i) if node.given(1) is not None else node.constant(i, name)
        for i, name in [(1, "starts"), (2, "ends")]
    ]
    count = bounds[0].shape[0]
    axes, strides = (
        node.constant(3, "axes", np.arange(count)),
        node.constant(4, "", np.ones(count, int)),
    )
    for place, (axis, stride) in enumerate(
        zip((axes % x.ndim).tolist(), strides.tolist(), strict=True)
    ):
        own = [_bound(node, i + 1, each, place) for i, each in enumerate(bounds)]
        if axis == x.time:
            x = steps.sliced(x, _in_time(own, x.shape[axis], stride))
        elif all(isinstance(each, int) for each in own):
            x = x.with_ids(x.ids[(*[np.s_[:]] * axis, slice(*own, stride))])
        else:
            raise NeedsLength("it slices a fixed axis by the length of the free one")
    return x


def _bound(node: Node, index: int, given: Any, place: int) -> Any:
    if isinstance(given, View):
        node.constant(index)
    return (
        size_of(given.trials[:, place].tolist())
        if isinstance(given, Varying)
        else int(given[place])
    )


def _in_time(bounds: Sequence[Any], lengths: Any, stride: int) -> slice:
    """A slice without sizes, whose ends count from the ends of the free axis."""
    ends: list[int | None] = []
    for bound, is_start in zip(bounds, (True, False), strict=True):
        if not isinstance(bound, int):
            bound = size_of(np.minimum(np.subtract(bound, lengths), 0).tolist())
            if not isinstance(bound, int):
                raise NeedsLength("it slices the free axis at a place that moves with its length")
            bound = bound or _STEP
        is_open = abs(bound) >= 2**31 - 1 and (bound > 0) == (is_start == (stride < 0))
        ends.append(None if is_open else bound)
    return slice(ends[0], ends[1], stride)


@rule_for("Split")
def _split(node: Node) -> list[View]:
    x, axis = node.x, node.options["axis"] % node.x.ndim
    if axis == x.time or not node.shapes:
        node.constant(1)
        raise NeedsLength("it splits the free axis")
    ends = np.cumsum([shape[axis] for shape in node.shapes])
    return [x.with_ids(ids) for ids in np.split(x.ids, ends[:-1], axis)]


@rule_for("Pad")
def _pad(node: Node) -> View:
    x, mode, fill = node.x, node.options["mode"], node.constant(2, "value", 0).item()
    axes = node.constant(3, default=np.arange(x.ndim)) % x.ndim
    for axis, (before, after) in zip(
        axes, node.constant(1, "pads").reshape(2, -1).T.tolist(), strict=True
    ):
        if axis == x.time:
            x = steps.padded(x, before, after, mode, fill)
        else:
            x = padded(x, axis, before, after, mode, fill)
    return x


def padded(
    x: View, axis: int, before: int, after: int, mode: Any = "constant", fill: float = 0
) -> View:
    """Pads a fixed axis. A negative count crops it."""
    kept = x.ids.take(range(max(-before, 0), x.ids.shape[axis] + min(after, 0)), axis)
    widths = [(max(before, 0), max(after, 0)) if a == axis else (0, 0) for a in range(x.ndim)]
    options: dict[str, Any] = (
        {"constant_values": x.trace.view(fill, x.dtype).ids} if mode == "constant" else {}
    )
    return x.with_ids(np.pad(kept, widths, mode, **options))


def gathered(node: Node) -> View:
    """`Gather` with constant indices."""
    x, axis = node.x, node.options["axis"] % node.x.ndim
    if axis != x.time:
        node.constant(1)
        return moved(node, [x])
    indices, length = node.inputs[1], x.shape[axis]
    if math.prod(indices.shape) != 1:
        raise NeedsLength("it picks several steps of the free axis")
    bound = (
        size_of(indices.trials.ravel().tolist()) if isinstance(indices, Varying) else indices.item()
    )
    start = _in_time([bound, 0], length, 1).start
    step = steps.sliced(x, np.s_[start : start + 1 or None])
    return steps.reshaped(step, node.shapes[0])


@rule_for("ReverseSequence")
def _reverse_sequence(node: Node) -> View:
    x, axis, lengths = node.x, node.options["time_axis"], node.inputs[1]
    if axis != x.time:
        return _by_ids(node)
    if not isinstance(lengths, Varying) or (lengths.trials.T != x.shape[axis]).any():
        raise Refusal("it reverses only a part of each sequence")
    return steps.sliced(x, np.s_[::-1])


@rule_for("Tile", "DepthToSpace", "SpaceToDepth", "Trilu", "GatherElements", "GatherND")
def _by_ids(node: Node) -> View:
    return moved(node, [node.x])


@rule_for("ScatterND", "ScatterElements")
def _scatter(node: Node) -> View:
    if node.options.get("reduction", "none") != "none":
        raise Refusal(f"it has the reduction {node.options['reduction']!r}")
    return moved(node, [node.x, node.constant(1), node.trace.view(node.inputs[2])])


def moved(node: Node, first: Sequence[View | np.ndarray]) -> View:
    """Runs the node on ids. `first` takes the place of its first inputs, and the rest are constant."""
    others = range(len(first), 0 if node.kind == "Concat" else len(node.inputs))
    given = [*first, *map(node.constant, others)]
    views = [x for x in given if isinstance(x, View)]
    if len({x.timing for x in views} - {None}) > 1:
        given = [steps.stepwise(x) if isinstance(x, View) else x for x in given]
    clocks = {x.clock for x in given if isinstance(x, View) and x.clock}
    (ids,) = node.evaluated([_probe(x) if isinstance(x, View) else x for x in given])
    if not clocks:
        return View(node.trace, ids, views[0].dtype)
    axis = next((a for a, size in enumerate(node.shapes[0]) if not isinstance(size, int)), None)
    clock, *more = clocks
    if (
        axis is not None
        and not more
        and steps.ratio(node.shapes[0][axis], clock) == ids.shape[axis] / _PROBED
    ):
        numbers, ids = np.divmod(ids, _STEP)
        line = np.moveaxis(numbers, axis, 0).reshape(ids.shape[axis], -1).max(1)
        timing = Timing(axis, clock, int(np.argmax(line > 1)))
        one = ids.compress(np.arange(len(line)) // max(timing.inner, 1) % _PROBED == 0, axis)
        found = View(node.trace, one, views[0].dtype, timing)
        if timing.inner and np.array_equal(
            *(np.where(ids, y, 0) for y in (_probe(found), ids + numbers * _STEP))
        ):
            return found
    raise NeedsLength("it moves numbers from step to step")


def _probe(x: View) -> np.ndarray:
    if not x.timing:
        return x.ids
    axis, _, inner = x.timing
    split = x.ids.reshape(*x.ids.shape[:axis], -1, 1, inner * math.prod(x.ids.shape[axis + 1 :]))
    probe = split + _STEP * np.arange(1, _PROBED + 1)[:, None]
    return probe.reshape(*x.ids.shape[:axis], -1, *x.ids.shape[axis + 1 :])
