"""The rules for `Scan` and `Loop`. A body is read once, as a file with a state is.

Inside a frame, whose own steps are those of time, a loop is written out instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compressproj.importers.onnx import elementwise, steps
from compressproj.importers.onnx.interpreter import Node, known, rule_for, values
from compressproj.importers.onnx.trace import (
    Clock,
    NeedsLength,
    Refusal,
    Size,
    Source,
    Timing,
    Trace,
    Varying,
    View,
    size_of,
)

# A counter begins here, less the number of the trial. It is then below any length.
_COUNTER = -(2**20)

# Takes the number of a step, or None for any, and the carried values. Gives those, and the outputs.
Body = Callable[[int | None, Sequence[Any]], list[Any]]


@rule_for("Scan")
def _scan(node: Node) -> list[Any]:
    body, options, count = node.options["body"], node.options, node.options["num_scan_inputs"]
    if node.interpreter.opset < 9:
        raise Refusal("it is of opset 8", "Convert the file with onnx.version_converter")
    initial, sequences = node.inputs[:-count], list(map(node.trace.view, node.inputs[-count:]))
    axes = options.get("scan_input_axes", [0] * count)
    directions = options.get("scan_input_directions", [0] * count)
    sequences = [_turned(*each) for each in zip(sequences, axes, directions, strict=True)]

    def run(step: int | None, carried: Sequence[Any]) -> list[Any]:
        given = [
            *carried,
            *(_step(node, x, axis % x.ndim, step) for x, axis in zip(sequences, axes, strict=True)),
        ]
        scope = node.interpreter.run(
            body, {x.name: y for x, y in zip(body.input, given, strict=True)}, node.scope
        )
        return values(scope, [y.name for y in body.output])

    results = _looped(node, run, sequences[0].shape[axes[0]], initial, [True] * len(initial))
    for place, y in enumerate(results[len(initial) :]):
        axis, direction = (
            options.get(f"scan_output_{name}", [0] * len(results))[place]
            for name in ("axes", "directions")
        )
        order = list(range(1, y.ndim))
        order.insert(axis % y.ndim, 0)
        results[len(initial) + place] = _turned(y, 0, direction).aligned(range(y.ndim), order)
    return results


@rule_for("Loop")
def _loop(node: Node) -> list[Any]:
    body, (count, _, *initial) = node.options["body"], node.inputs
    if count is None or isinstance(count, View) or not np.all(node.constant(1, default=True)):
        raise Refusal("the count of its steps is not known")
    pairs = zip(body.input[2:], body.output[1:], initial, strict=False)
    kinds = [value.dtype.kind if x.name != y.name else "" for x, y, value in pairs]
    is_state, is_counter = [k == "f" for k in kinds], [k not in ("f", "") for k in kinds]
    length = size_of(np.ravel(count.trials if isinstance(count, Varying) else count).tolist())

    def run(step: int | None, carried: Sequence[Any]) -> list[Any]:
        counter = _counter(node) if step is None else np.array(step)
        if step is None:  # A whole number that changes from step to step counts them.
            carried = [
                known([x + n.astype(x.dtype) for n in _counter(node).trials]) if counts else x
                for x, counts in zip(carried, is_counter, strict=True)
            ]
        given = {
            x.name: y for x, y in zip(body.input, [counter, np.array(True), *carried], strict=True)
        }
        goes_on, *made = values(
            node.interpreter.run(body, given, node.scope), [y.name for y in body.output]
        )
        is_last = step is not None and step + 1 == length
        if not isinstance(goes_on, np.ndarray) or not (goes_on or is_last):
            raise Refusal("it may end early")
        return made

    return _looped(node, run, length, initial, is_state)


def step_at(node: Node) -> View | None:
    """For a `Gather` by a loop's counter, the step of its input."""
    x, indices = node.inputs
    if not isinstance(indices, Varying) or not np.array_equal(
        indices.trials, _counter(node).trials
    ):
        return None
    return _step(node, node.x, node.options["axis"] % x.ndim, None)


def _counter(node: Node) -> Varying:
    return Varying(_COUNTER - np.arange(node.interpreter.trials))


def _looped(
    node: Node, run: Body, length: Size, initial: Sequence[Any], is_state: Sequence[bool]
) -> list[Any]:
    """The last carried values, and then the outputs, whose first axis holds the steps."""
    trace = node.trace
    if isinstance(length, int) and (length < 2 or any(len(clock) > 1 for clock in trace.clocks)):
        return _written_out(trace, run, length, initial)
    clock: Clock = (length,) if isinstance(length, int) else length
    given = {i: trace.view(x) for i, x in enumerate(initial) if is_state[i]}
    states = {i: trace.state(x.ids.shape, clock, x.ids) for i, x in given.items()}
    results = run(
        None,
        [given[i].with_ids(states[i].ids) if i in states else x for i, x in enumerate(initial)],
    )
    for i in [*states, *range(len(initial), len(results))]:
        if (y := trace.view(results[i])).timing:
            raise NeedsLength("each of its steps gives a sequence")
        results[i] = View(trace, y.ids[None], y.dtype, Timing(0, clock))
        if i in states:
            states[i].next = y.ids.reshape(states[i].shape)
            ids, restore = steps.rows(y)
            results[i] = y.with_ids(
                restore(trace.add(_last, [ids], ids.shape, y.dtype, clock, None).ids)
            )
        elif isinstance(length, int):
            results[i] = steps.resampled(lambda x: x, results[i], length)
    return results


def is_last_step(last: Source, source: Source) -> bool:
    """Whether `last` is what a loop's state, which is `source` at each step, ends as."""
    return bool(
        last.call and last.call.make is _last and np.array_equal(last.call.inputs[0], source.ids)
    )


def _last(_: Any, x: Any) -> Any:
    return x[:, -1]


def _written_out(trace: Trace, run: Body, length: int, initial: Sequence[Any]) -> list[Any]:
    carried, outputs = list(initial), []
    for step in range(length):
        made = run(step, carried)
        carried = made[: len(carried)]
        outputs.append(list(map(trace.view, made[len(carried) :])))
    return [*carried, *map(_stacked, zip(*outputs, strict=True))]


def _stacked(views: Sequence[View]) -> View:
    parts = [y.aligned(range(y.ndim), range(-1, y.ndim)) for y in elementwise.aligned(views)]
    return max(parts, key=lambda y: bool(y.timing)).with_ids(np.concatenate([y.ids for y in parts]))


def _step(node: Node, x: View, axis: int, step: int | None) -> View:
    """That step of `x`. For None, each of its steps in turn, as a tensor with a clock."""
    if step is not None and x.time != axis:
        others = [a for a in range(x.ndim) if a != axis]
        return x.with_ids(x.ids.take([step], axis)).aligned(range(x.ndim), others)
    if x.time == axis:
        return View(x.trace, steps.stepwise(x).ids.take(0, axis), x.dtype)
    if x.timing:
        raise NeedsLength("it goes along a fixed axis of a sequence")
    ids = np.moveaxis(x.ids, axis, 0)
    shape = [n for n in ids.shape[1:] if n != 1] or [1]
    result = x.trace.add(
        steps.unchanged, [ids.reshape(-1, *shape)], shape, x.dtype, None, (len(ids),)
    )
    return View(x.trace, result.ids.reshape(ids.shape[1:]), x.dtype)


def _turned(x: View, axis: int, backwards: int) -> View:
    if not backwards:
        return x
    return (
        steps.sliced(x, np.s_[::-1])
        if x.time == axis % x.ndim
        else x.with_ids(np.flip(x.ids, axis))
    )
