"""The rules for operators that only move numbers, and for those that read a shape.

Most share one rule, which runs the operator itself on the ids of its inputs.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from compressproj.importers.onnx import steps
from compressproj.importers.onnx.interpreter import Node, known, rule_for, values
from compressproj.importers.onnx.trace import NeedsLength, Refusal, Timing, Varying, View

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
    given = node.x if node.kind == "Expand" else node.evaluated([np.array([1])])[0][0]
    x = node.trace.view(given)
    shape = node.shapes[0]
    x = x.aligned(range(-x.ndim, 0), range(-len(shape), 0))
    sizes = steps.of_one_step(shape)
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


@rule_for("Concat")
def _concat(node: Node) -> Any:
    views = [node.trace.view(x) for x in node.inputs if 0 not in x.shape] or [node.x]
    axis = node.options["axis"] % node.x.ndim
    if len(views) == 1:
        return views[0]
    return steps.joined(views, axis) if any(x.time == axis for x in views) else moved(node, views)


@rule_for("Split")
def _split(node: Node) -> list[View]:
    x, axis = node.x, node.options["axis"] % node.x.ndim
    if axis == x.time or not node.shapes:
        node.constant(1)
        raise NeedsLength("it splits the free axis")
    ends = np.cumsum([shape[axis] for shape in node.shapes])
    return [x.with_ids(ids) for ids in np.split(x.ids, ends[:-1], axis)]


@rule_for("SplitToSequence")
def _split_to_sequence(node: Node) -> tuple[View, ...]:
    x, axis, sizes = node.x, node.options["axis"] % node.x.ndim, node.constant(1, default=1)
    if axis == x.time:
        raise NeedsLength("it splits the free axis")
    ends = np.cumsum(sizes)[:-1] if sizes.ndim else range(sizes, x.ids.shape[axis], sizes)
    parts = [x.with_ids(ids) for ids in np.split(x.ids, list(ends), axis)]
    drops = node.given(1) is None and not node.options["keepdims"]
    kept = [a for a in range(x.ndim) if a != axis or not drops]
    return tuple(part.aligned(range(x.ndim), kept) for part in parts)


@rule_for("SequenceAt")
def _sequence_at(node: Node) -> View:
    return node.inputs[0][node.constant(1).item()]


@rule_for("ReverseSequence")
def _reverse_sequence(node: Node) -> View:
    x, axis, lengths = node.x, node.options["time_axis"], node.inputs[1]
    if axis != x.time:
        return _by_ids(node)
    if not isinstance(lengths, Varying) or np.not_equal(lengths.trials.T, x.shape[axis]).any():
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
    """Runs the node on ids. `first` replaces its first inputs, and the rest are constant."""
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
    share = None if axis is None or more else steps.ratio(node.shapes[0][axis], clock)
    if axis is not None and share == ids.shape[axis] / _PROBED:
        numbers, ids = np.divmod(ids, _STEP)
        line = np.moveaxis(numbers, axis, 0).reshape(ids.shape[axis], -1).max(1)
        timing = Timing(axis, clock, int(np.argmax(line > 1)))
        one = ids.compress(np.arange(len(line)) // max(timing.inner, 1) % _PROBED == 0, axis)
        found = View(node.trace, one, views[0].dtype, timing)
        probed = np.where(ids, ids + numbers * _STEP, 0)
        if timing.inner and np.array_equal(np.where(ids, _probe(found), 0), probed):
            return found
    raise NeedsLength("it moves numbers from step to step")


def _probe(x: View) -> np.ndarray:
    if not x.timing:
        return x.ids
    axis, _, inner = x.timing
    split = x.ids.reshape(*x.ids.shape[:axis], -1, 1, inner * math.prod(x.ids.shape[axis + 1 :]))
    probe = split + _STEP * np.arange(1, _PROBED + 1)[:, None]
    return probe.reshape(*x.ids.shape[:axis], -1, *x.ids.shape[axis + 1 :])
