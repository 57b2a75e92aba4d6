"""The rules for all that only moves numbers: slices, reshapes, concatenations and their kin.

Most of these share one rule. It calls the layer or function on *probes*, which hold the number of
each entry, and reads from the result where every entry goes.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.export.lowering.displaced import Displaced, plain, readings
from compressproj.export.lowering.lengths import NoFixedSize, Trial, size_of
from compressproj.export.lowering.rules import rule_for, takes_displaced
from compressproj.layers.frames import Select, Windows
from compressproj.models.nodes import WithSizes
from compressproj.program import operations as op
from compressproj.program import windows
from compressproj.program.builder import Tensor, Unsupported, concatenated
from compressproj.program.windows import sliced_in_time

_BATCH = 2
_LENGTHS = (5, 13)  # A map must be the same at both, to count as the same at any length.

Leading = tuple[int, ...]  # The batch of a probe, and any steps.
# For an output: "plain", "spread" or an order of `Displaced`, and the feature of each entry.
Map = tuple[Any, np.ndarray]


@rule_for("ops.core.Unstack", "ops.numpy.Split", "ops.numpy.Stack", "ops.numpy.Take")
@rule_for("ops.numpy.ExpandDims", "ops.numpy.Reshape", "ops.numpy.Squeeze")
@rule_for("ops.numpy.Moveaxis", "ops.numpy.Swapaxes", "ops.numpy.Transpose")
@rule_for("ops.numpy.Repeat", "ops.numpy.Roll", "ops.numpy.Tile", "ops.numpy.BroadcastTo")
@rule_for(layers.Flatten, layers.Permute, layers.RepeatVector, layers.Reshape)
@rule_for(layers.UpSampling1D, layers.UpSampling2D, layers.UpSampling3D)
@takes_displaced
def _by_probes(operation: keras.Operation, /, *positional: Nest, **named: Nest) -> Nest:
    if isinstance(operation, layers.UpSampling2D) and operation.interpolation != "nearest":
        raise Unsupported(f"this format has no {operation.interpolation} interpolation")
    if isinstance(operation, layers.Reshape) and (
        y := _regrouped(positional[0], operation.target_shape)
    ):
        return y
    return rearranged(lambda both, _: operation.call(*both[0], **both[1]), (positional, named))


@rule_for(WithSizes)
@takes_displaced
def _with_sizes(operation: WithSizes, x: Tensor | Displaced, *measured: Tensor) -> Nest:
    """The sequences whose lengths it reads are taken to be as long as `x`."""
    pairs = list(zip(measured, operation.axes, strict=True))

    def call(probe: tf.Tensor, leading: Leading) -> tf.Tensor:
        trial = Trial(math.prod(leading[1:]), batch=leading[0])
        return operation.with_sizes(probe, [size_of(each, axis, trial) for each, axis in pairs])

    if not plain(x).timed and any(plain(y).timed and axis == 1 for y, axis in pairs):
        raise NoFixedSize("to repeat or to reshape what has none")
    reshapes = operation.option == "newshape" and operation.axes == (0,)
    return (reshapes and _regrouped(x, operation.pattern[1:])) or rearranged(call, x)


@rule_for(Select)
def _select(layer: Select, x: Tensor) -> Tensor:
    x = x.with_last_axis()
    return x.gathered(np.where(layer.indices < 0, -1, x.numbered()[..., layer.indices]))


@rule_for(Windows)
def _windows(layer: Windows, x: Tensor) -> Tensor:
    x, window = x.as_sequence(), op.Window(*layer.sliding, fill=float(layer.fill))
    return x.resampled(window, (window.taps, *x.features))


def _regrouped(x: Tensor | Displaced, sizes: Sequence[int | None]) -> Tensor | None:
    """A reshape of a sequence of any length that changes its steps, if this is one."""
    if not isinstance(x, Tensor) or not x.timed or x.steps or not sizes or None in sizes:
        return None
    count, *features = (size or 0 for size in sizes)
    if (width := math.prod(features)) <= 0:
        return None
    if count != -1:  # Keras does not know that a slice may have a fixed number of steps.
        is_slice = any(
            isinstance(o, op.Slice) and x.value in o.results for o in x.builder.operations
        )
        fixed = dataclasses.replace(x, steps=count * width // x.value.width, mask=None)
        return fixed.as_row().shaped(count, *features) if is_slice else None
    steps = math.lcm(width, x.value.width) // x.value.width
    x = x.resampled(op.Window(steps, stride=steps), [steps * x.value.width]) if steps > 1 else x
    return x.shaped(x.value.width // width, *features).spread().masked(None)


def rearranged(function: Callable[[Nest, Leading], Nest], arguments: Nest) -> Nest:
    """`function(arguments, leading)`, which may move, repeat and drop entries, and put in zeros."""
    given = [x for x in keras.tree.flatten(arguments) if isinstance(x, Tensor | Displaced)]

    def call(probes: Sequence[np.ndarray], leading: Leading) -> list[np.ndarray]:
        pairs = zip(given, probes, strict=True)
        laid_out = (tf.constant(x.laid_out(p) if isinstance(x, Displaced) else p) for x, p in pairs)
        filled = nests.filled(arguments, lambda x: isinstance(x, Tensor | Displaced), laid_out)
        return [np.asarray(y) for y in keras.tree.flatten(function(filled, leading))]

    maps, tensors = None, list(map(plain, given))
    if any(x.timed for x in tensors):  # The steps stay steps if they can.
        tensors = [x.as_sequence() for x in tensors]
        lengths = {x.steps for x in tensors if x.steps} or _LENGTHS
        maps = _feature_maps(call, tensors, [(_BATCH, steps) for steps in lengths])
        given = given if maps else [x.tensor() if isinstance(x, Displaced) else x for x in given]
    if maps is None:
        tensors = [plain(x).as_row() for x in given]
        maps = _feature_maps(call, tensors, [(_BATCH,)])
    if maps is None:
        raise Unsupported("it mixes the batch with another axis")
    source = concatenated(tensors)
    results = [_placed(source.gathered(numbers - 1).masked(None), form) for form, numbers in maps]
    return results[0] if len(results) == 1 else results


def _placed(y: Tensor, form: Any) -> Tensor | Displaced:
    if form == "plain":
        return y
    return y.spread() if form == "spread" else Displaced(y, form, y.builder.name)


def resized(x: Tensor, size: int) -> Tensor:
    """With the last axis cut to `size`, or padded to it with zeros."""
    missing = [(0, 0)] * (len(x.features) - 1) + [(0, max(size - x.features[-1], 0))]
    return x.gathered(np.pad(x.numbered(), missing, constant_values=-1)[..., :size])


def reversed_in_time(x: Tensor) -> Tensor:
    """Inside a frame, the first axis stands for time."""
    return sliced_in_time(x, np.s_[::-1]) if x.timed else x.gathered(x.numbered()[::-1])


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Keras' concatenation."""
    if not all(isinstance(part, Tensor) for part in parts):
        raise Unsupported("it concatenates a constant, and so needs a fixed batch")
    if axis % parts[0].rank == 1 and any(part.timed for part in parts):
        first, *others = (part.as_sequence() for part in parts)
        return first.resampled(op.Join(), first.features, *others)
    return rearranged(lambda probes, _: tf.concat(probes, axis), list(parts))


@rule_for("ops.numpy.Concatenate")
def _concatenate(function: keras.Operation, xs: Sequence[Tensor]) -> Tensor:
    return joined(xs, function.axis)


@rule_for("ops.numpy.GetItem")
def _get_item(_: keras.Operation, x: Tensor, key: Nest) -> Tensor:
    key = list(key) if isinstance(key, list | tuple) else [key]
    if not isinstance(x, Tensor) or nests.leaves(key, Tensor):
        raise Unsupported("it indexes by a tensor; an Embedding can do that")
    if not x.timed:
        return rearranged(lambda probe, _: probe[tuple(key)], x)
    if any(item is Ellipsis for item in key):
        at = next(i for i, item in enumerate(key) if item is Ellipsis)
        named = sum(item is not None for item in key) - 1
        key[at : at + 1] = [slice(None)] * (x.rank - named)
    axes = [i for i, item in enumerate(key) if item is not None]
    if len(axes) > 1 and isinstance(steps := key[axes[1]], slice):
        x, key[axes[1]] = sliced_in_time(x, steps), slice(None)
    elif len(axes) > 1:
        x = x.summarised(op.Pick(int(key.pop(axes[1]))))
    return rearranged(lambda probe, _: probe[tuple(key)], x)


@rule_for("ops.numpy.Flip")
def _flip(function: keras.Operation, x: Tensor) -> Tensor:
    axes = np.arange(x.rank) if function.axis is None else np.ravel(function.axis) % x.rank
    if x.timed and 1 in axes:
        x, axes = sliced_in_time(x, np.s_[::-1]), axes[axes != 1]
    return rearranged(lambda probe, _: tf.reverse(probe, axes), x)


@rule_for("ops.numpy.Pad")
def _pad(function: keras.Operation, x: Tensor, constant_values: Any = None) -> Tensor:
    if np.ndim(constant_values) or isinstance(constant_values, Tensor):
        raise Unsupported("it pads with a tensor")
    widths = np.broadcast_to(function.pad_width, (x.rank, 2)).tolist()
    return padded(x, widths, function.mode, float(constant_values or 0))


@rule_for(layers.ZeroPadding1D, layers.ZeroPadding2D, layers.ZeroPadding3D)
def _zero_padding(layer: layers.Layer, x: Tensor) -> Tensor:
    widths = np.reshape(layer.padding, (-1, 2)).tolist()
    if layer.data_format == "channels_first":
        return padded(x, [[0, 0], [0, 0], *widths])
    return padded(windows.with_time_first(x, len(widths)), [[0, 0], *widths, [0, 0]])


def padded(
    x: Tensor, widths: Sequence[Sequence[int]], mode: Any = "constant", fill: float = 0
) -> Tensor:
    """`widths` has the padding before and after each of Keras' axes."""
    if any(widths[0]):
        raise Unsupported("it pads the batch")
    options: dict[str, Any] = {"constant_values": -1} if mode == "constant" else {}
    own = np.array(widths[1 + x.timed :])
    numbers = np.pad(x.numbered(), own, mode, **options) if x.features else x.numbered()
    x = windows.filled(x, numbers, fill).masked(None)
    # The steps come last, so that a window after this can take their padding over.
    return windows.padded_in_time(x, widths[1][0], widths[1][1], mode, fill) if x.timed else x


@rule_for(layers.Cropping1D, layers.Cropping2D, layers.Cropping3D)
def _cropping(layer: layers.Layer, x: Tensor) -> Tensor:
    kept = [np.s_[a : -b or None] for a, b in np.reshape(layer.cropping, (-1, 2)).tolist()]
    if isinstance(layer, layers.Cropping1D) or layer.data_format == "channels_last":
        return _get_item(layer, windows.with_time_first(x, len(kept)), [np.s_[:], *kept])
    return _get_item(layer, x, [..., *kept])


def _feature_maps(
    call: Callable[[Sequence[np.ndarray], Leading], list[np.ndarray]],
    tensors: Sequence[Tensor],
    leading_shapes: Sequence[Leading],
) -> list[Map] | None:
    """For each output, the feature that each of its entries comes from, if no entry leaves its row.

    The features of all tensors are numbered from 1, and 0 stands for a zero.
    """
    found: list[list[Map | None]] = []
    starts = np.cumsum([1, *(x.value.width for x in tensors)])
    for leading in leading_shapes:
        # Each entry holds its feature's number, plus its row's times `starts[-1]`.
        rows = np.arange(np.prod(leading), dtype=np.float64).reshape(leading) * starts[-1]
        pairs = zip(tensors, starts, strict=False)
        try:
            outputs = call(
                [np.add.outer(rows, x.numbered() + start) for x, start in pairs], leading
            )
        except (ValueError, tf.errors.InvalidArgumentError):
            return None
        may_spread = len(leading) > 1 and not tensors[0].steps
        found.append([next(_maps(y, rows, starts[-1], may_spread), None) for y in outputs])
    first = [each for each in found[0] if each]
    same = all(
        len(maps) == len(first)
        and all(
            a and a[0] == b[0] and np.array_equal(a[1], b[1])
            for a, b in zip(maps, first, strict=True)
        )
        for maps in found
    )
    return first if same else None


def _maps(y: np.ndarray, rows: np.ndarray, end: int, may_spread: bool) -> Iterator[Map]:
    """Each way to read `y` in which every row holds the same features of its own."""
    leading = rows.shape
    ways: list[Map] = [("plain", y)] if y.shape[: rows.ndim] == leading else []
    if may_spread and y.ndim > 1 and len(y) == len(rows) and y.shape[1] % leading[1] == 0:
        ways.append(("spread", y.reshape(*leading, y.shape[1] // leading[1], *y.shape[2:])))
    for form, read in [*ways, *readings(y, leading)]:
        numbers = np.asarray(read[(0,) * rows.ndim])
        expected = np.add.outer(rows, numbers) * (numbers != 0)
        if (numbers < end).all() and np.array_equal(read, expected):
            yield form, numbers.astype(np.int64)
