"""Makes the calls for functions of each entry, and for reductions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import steps
from compressproj.importers.onnx.trace import (
    Ids,
    NeedsLength,
    Timing,
    Trace,
    Varying,
    View,
    relabelled,
)
from compressproj.layers.frames import Affine

Operand = View | Varying | np.ndarray | float


def combined(function: Callable[..., Any] | str, *operands: Operand, dtype: Any = None) -> View:
    """A function of `keras.ops`, or an activation's name, of operands that broadcast."""
    views = aligned(operands)
    trace, timing = views[0].trace, next((x.timing for x in views if x.timing), None)
    constants = [trace.values(x.ids) for x in views]
    sizes = [(c is None, x.ids.size) for x, c in zip(views, constants, strict=True)]
    widest = views[sizes.index(max(sizes))]  # The result's numbers lie as this one's do.
    shape = np.broadcast_shapes(*(x.ids.shape for x in views))
    whole = widest.with_ids(np.broadcast_to(widest.ids, shape))
    order = whole.order()
    ids, restore = steps.rows(whole, order)
    inputs = [beside(x, whole, order) for x in views]
    numbers = [None if x is widest else _number(x) for x in views]
    dtype, clock = np.dtype(dtype or views[-1].dtype), timing and timing.clock
    is_affine = function in (ops.add, ops.multiply) and dtype.kind == "f"
    if is_affine and widest.ids.size == ids.size and sum(c is None for c in constants) == 1:
        x, other = inputs if views[0] is widest else inputs[::-1]
        role = "offset" if function is ops.add else "scale"
        made = _absorbed(widest, x, role, trace.values(other))
        if made is None and numbers == [None, None]:
            options: dict[str, Any] = {"scale": None, "offset": None, role: trace.values(other)}
            made = trace.add(affine, [x], ids.shape, dtype, clock, **options).ids
        if made is not None:
            return View(trace, restore(made), dtype, timing)
    tensors = [each for each, number in zip(inputs, numbers, strict=True) if number is None]
    result = trace.add(
        entrywise, tensors, ids.shape, dtype, clock, function=function, numbers=numbers
    )
    assert result.call
    result.call.broadcasts = True
    return View(trace, restore(result.ids), dtype, timing)


def beside(x: View, whole: View, order: Sequence[int]) -> Ids:
    """The ids of `x`, so that they broadcast against `steps.rows(whole, order)`."""
    kept = [axis for axis in order if whole.ids.shape[axis] != 1]
    return relabelled(x.ids, range(x.ndim), kept or ["one"])


def _number(x: View) -> Any:
    """The value of a constant whose entries are all equal."""
    found = x.trace.values(x.ids)
    if found is None or not found.size or (found != found.flat[0]).any():
        return None
    return found.flat[0].astype(x.dtype).item()


def aligned(operands: Sequence[Operand]) -> list[View]:
    """Views of one rank, whose free axes lie alike. A plain number takes the last view's type."""
    last = next(x for x in operands[::-1] if isinstance(x, View))
    views = [
        _counted(x, last)
        if isinstance(x, Varying)
        else last.trace.view(x, last.dtype if isinstance(x, int | float) else None)
        for x in operands
    ]
    rank = max(x.ndim for x in views)
    views = [x.aligned(range(-x.ndim, 0), range(-rank, 0)) for x in views]
    if len({x.timing for x in views} - {None}) > 1:
        views = list(map(steps.stepwise, views))
    if len({x.timing for x in views} - {None}) > 1:
        raise NeedsLength("it combines sequences whose lengths may differ")
    return views


def reduced(function: Callable[..., Any], x: View, axes: Sequence[int], dtype: Any = None) -> View:
    """A reduction of `keras.ops`, which leaves each of the `axes` with a size of 1."""
    ids, own, order = along(x, axes)
    if not own:
        return x
    sizes = [1 if axis in axes else x.ids.shape[axis] for axis in order]
    clock = x.trace.clock_of([ids], x.clock)
    shape = [1 if axis - ids.ndim in own else size for axis, size in enumerate(ids.shape)]

    def make(_: Any, y: Any, function: Any) -> Any:
        y = function(y, own if len(own) > 1 else own[0], keepdims=True)
        y = ops.cast(y, np.dtype(dtype).name) if dtype else y
        return ops.squeeze(y, 1) if 1 in own else y

    result = x.trace.add(
        make, [ids], shape, dtype or x.dtype, clock, None if 1 in own else clock, function=function
    )
    made = result.ids.reshape(sizes).transpose(np.argsort(order))
    return View(x.trace, made, result.dtype, None if 1 in own else x.timing)


def along(x: View, axes: Sequence[int]) -> tuple[Ids, list[int], list[int]]:
    """The ids for a layer, Keras' numbers for those `axes` in them, and the order of all axes."""
    order = x.order()
    kept = [axis for axis in order if x.ids.shape[axis] != 1]
    own = [place - len(kept) for place, axis in enumerate(kept) if axis in axes]
    return steps.rows(x, order)[0], [1] * (x.time in axes) + own, order


def entrywise(new: Any, *tensors: Any, function: Any, numbers: Sequence[Any]) -> Any:
    supply = iter(tensors)
    given = [next(supply) if number is None else number for number in numbers]
    if isinstance(function, str):
        return new(layers.Activation, function)(*given)
    return function(*given)


def affine(new: Any, x: Any, scale: np.ndarray | None, offset: np.ndarray | None) -> Any:
    weights = np.broadcast_arrays(*(each for each in (scale, offset) if each is not None))
    shape = np.trim_zeros(np.array(weights[0].shape) - 1, "f") + 1
    options = shape.tolist() or [1], scale is not None, offset is not None
    return new(Affine, *options, weights=[each.ravel() for each in weights])(x)


def _absorbed(view: View, ids: Ids, role: str, constant: Any) -> Ids | None:
    """The ids of `view` plus or times a constant, if the layer that makes it has room for that.

    Such a layer has the option `offset`, and perhaps `scale`, for its last `weighted` axes.
    """
    source, *others = view.trace.owners(ids)
    call = source.call
    if others or not call or any(call.options.get(k, 0) is not None for k in (role, "offset")):
        return None
    if ids.size != source.ids.size or not np.array_equal(np.sort(ids, None), source.ids.ravel()):
        return None
    entries = np.broadcast_to(constant, ids.shape).ravel()
    weight = entries[np.argsort(ids, None)].reshape(source.shape)
    if call.make is not affine:
        own = weight[(0,) * (weight.ndim - len(call.options.get("axes", [-1])))]
        if (weight != own).any():
            return None
    elif (own := _compact(weight)).size == 1:
        return None
    new = view.trace.source(source.shape, source.dtype, source.clock)
    new.call = dataclasses.replace(call, options=call.options | {role: own}, results=[new])
    return ids - source.first + new.first


def _compact(weight: np.ndarray) -> np.ndarray:
    """With a size of 1 for each axis along which it does not change."""
    for axis in range(weight.ndim):
        first = weight.take([0], axis)
        weight = first if (weight == first).all() else weight
    return weight


def _counted(x: Varying, beside: View) -> View:
    """A multiple of the number of steps, from a sum of ones."""
    trace, trials = beside.trace, x.trials.reshape(len(x.trials), -1)
    for clock in trace.clocks if trials.shape[1] == 1 else ():
        if share := steps.ratio(tuple(map(int, trials[:, 0])), clock):
            ones = trace.view(np.full([1], float(share), x.dtype))
            ones.timing = Timing(0, clock)
            total = reduced(ops.sum, ones, [0])
            return total.with_ids(total.ids.reshape(x.shape))
    return trace.view(x)


def operands_of(trace: Trace, ids: Ids) -> tuple[Any, list[Any]]:
    """The function that makes each of the ids, if one does, and its operands: ids or a number."""
    owners = trace.owners(ids)
    call = owners[0].call if len(owners) == 1 and ids.all() else None
    if not call or call.make is not entrywise:
        return None, []
    (source,), options = owners, call.options
    given = (np.broadcast_to(x, source.shape).ravel()[ids - source.first] for x in call.inputs)
    return options["function"], [next(given) if n is None else n for n in options["numbers"]]
