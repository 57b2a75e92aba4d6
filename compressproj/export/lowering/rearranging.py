"""The rules for all that only moves numbers: slices, reshapes, concatenations and their kin.

Most of these share one rule. It calls the layer or function on *probes*, which hold the number of
each entry, and reads from the result where every entry goes.
"""

import dataclasses
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.export.lowering.lengths import NoFixedSize, Trial, size_of
from compressproj.export.lowering.rules import rule_for
from compressproj.models.nodes import WithSizes
from compressproj.program import operations as op
from compressproj.program.builder import Tensor, Unsupported, concatenated, zero_beside

_BATCH = 2
_LENGTHS = (5, 13)  # A map must be the same at both, to count as the same at any length.
_FAR = 2**31 - 1


@rule_for("ops.core.Unstack", "ops.numpy.Split", "ops.numpy.Stack", "ops.numpy.Take")
@rule_for("ops.numpy.ExpandDims", "ops.numpy.Reshape", "ops.numpy.Squeeze")
@rule_for("ops.numpy.Moveaxis", "ops.numpy.Swapaxes", "ops.numpy.Transpose")
@rule_for("ops.numpy.Repeat", "ops.numpy.Roll", "ops.numpy.Tile")
@rule_for(layers.Flatten, layers.Permute, layers.RepeatVector, layers.Reshape, layers.UpSampling1D)
def _by_probes(operation: keras.Operation, /, *positional: Nest, **named: Nest) -> Nest:
    return rearranged(lambda both: operation.call(*both[0], **both[1]), (positional, named))


@rule_for(WithSizes)
def _with_sizes(operation: WithSizes, x: Tensor, *measured: Tensor) -> Tensor:
    """The sequences whose lengths it reads are taken to be as long as `x`."""

    def call(probe: tf.Tensor) -> tf.Tensor:
        trial = Trial(probe.shape[1] if x.timed else 1, batch=len(probe))
        pairs = zip(measured, operation.axes, strict=True)
        return operation.with_sizes(probe, [size_of(each, axis, trial) for each, axis in pairs])

    if not x.timed and any(
        y.timed and a == 1 for y, a in zip(measured, operation.axes, strict=True)
    ):
        raise NoFixedSize("to repeat or to reshape what has none")
    return rearranged(call, x)


def rearranged(function: Callable[[Nest], Nest], arguments: Nest) -> Nest:
    """`function(arguments)`, which may move, repeat and drop entries, and may put in zeros."""
    tensors = nests.leaves(arguments, Tensor)

    def call(probes: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = nests.filled(arguments, lambda x: isinstance(x, Tensor), map(tf.constant, probes))
        return [np.asarray(y) for y in keras.tree.flatten(function(given))]

    maps = None
    if any(x.timed for x in tensors):  # The steps stay steps if they can.
        tensors = [x.as_sequence() for x in tensors]
        lengths = {x.steps for x in tensors if x.steps} or _LENGTHS
        maps = _feature_maps(call, tensors, [(_BATCH, steps) for steps in lengths])
    if maps is None:
        tensors = [x.as_row() for x in tensors]
        maps = _feature_maps(call, tensors, [(_BATCH,)])
    if maps is None:
        raise Unsupported("it mixes the batch with another axis")
    if any((numbers == 0).any() for numbers in maps):
        source = concatenated([zero_beside(tensors[0]), *tensors])
    else:
        source, maps = concatenated(tensors), [numbers - 1 for numbers in maps]
    results = [source.gathered(numbers).masked(None) for numbers in maps]
    return results[0] if len(results) == 1 else results


def resized(x: Tensor, size: int) -> Tensor:
    """With the last axis cut to `size`, or padded to it with zeros."""
    missing = [(0, 0)] * (x.rank - 1) + [(0, max(size - x.features[-1], 0))]
    return x if size == x.features[-1] else rearranged(lambda y: tf.pad(y, missing)[..., :size], x)


def sliced_in_time(x: Tensor, steps: slice) -> Tensor:
    stride = steps.step or 1
    if stride == 1 and not steps.start and steps.stop is None:
        return x
    first, last = (0, _FAR) if stride > 0 else (_FAR, -_FAR)
    bounds = [d if b is None else b for b, d in [(steps.start, first), (steps.stop, last)]]
    start, stop = map(int, np.clip(bounds, -_FAR, _FAR))
    return x.resampled(op.Slice(start, stop, int(stride)), x.features)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Keras' concatenation."""
    if not all(isinstance(part, Tensor) for part in parts):
        raise Unsupported("it concatenates a constant, and so needs a fixed batch")
    if axis % parts[0].rank == 1 and any(part.timed for part in parts):
        first, *others = (part.as_sequence() for part in parts)
        return first.resampled(op.Join(), first.features, *others)
    return rearranged(lambda probes: tf.concat(probes, axis), list(parts))


@rule_for("ops.numpy.Concatenate")
def _concatenate(function: keras.Operation, xs: Sequence[Tensor]) -> Tensor:
    return joined(xs, function.axis)


@rule_for("ops.numpy.GetItem")
def _get_item(_: keras.Operation, x: Tensor, key: Nest) -> Tensor:
    key = list(key) if isinstance(key, list | tuple) else [key]
    if not isinstance(x, Tensor) or nests.leaves(key, Tensor):
        raise Unsupported("it indexes by a tensor; an Embedding can do that")
    if not x.timed:
        return rearranged(lambda probe: probe[tuple(key)], x)
    if any(item is Ellipsis for item in key):
        at = next(i for i, item in enumerate(key) if item is Ellipsis)
        named = sum(item is not None for item in key) - 1
        key[at : at + 1] = [slice(None)] * (x.rank - named)
    axes = [i for i, item in enumerate(key) if item is not None]
    if len(axes) > 1 and isinstance(steps := key[axes[1]], slice):
        x, key[axes[1]] = sliced_in_time(x, steps), slice(None)
    elif len(axes) > 1:
        x = x.summarised(op.Pick(int(key.pop(axes[1]))))
    return rearranged(lambda probe: probe[tuple(key)], x)


@rule_for("ops.numpy.Flip")
def _flip(function: keras.Operation, x: Tensor) -> Tensor:
    axes = np.arange(x.rank) if function.axis is None else np.ravel(function.axis) % x.rank
    if x.timed and 1 in axes:
        x, axes = sliced_in_time(x, np.s_[::-1]), axes[axes != 1]
    return rearranged(lambda probe: tf.reverse(probe, axes), x)


@rule_for("ops.numpy.Pad")
def _pad(function: keras.Operation, x: Tensor, constant_values: float | None = None) -> Tensor:
    if constant_values:
        raise Unsupported("it pads with another number than 0")
    widths = np.broadcast_to(function.pad_width, (x.rank, 2)).tolist()
    if x.timed and function.mode == "constant":
        x, widths[1] = _padded_in_time(x, *widths[1]), [0, 0]
    return rearranged(lambda probe: keras.ops.pad(probe, widths, function.mode), x)


@rule_for(layers.ZeroPadding1D)
def _zero_padding(layer: layers.ZeroPadding1D, x: Tensor) -> Tensor:
    if layer.data_format == "channels_first":
        return _by_probes(layer, x)
    return _padded_in_time(x.as_sequence(), *layer.padding)


@rule_for(layers.Cropping1D)
def _cropping(layer: layers.Cropping1D, x: Tensor) -> Tensor:
    before, after = layer.cropping
    return sliced_in_time(x.as_sequence(), np.s_[before : -after or None])


def _padded_in_time(x: Tensor, before: int, after: int) -> Tensor:
    if not before and not after:
        return x
    padded = x.resampled(op.Window(1, before=before, after=after), x.features)
    return dataclasses.replace(padded, steps=x.steps and x.steps + before + after)


def _feature_maps(
    call: Callable[[Sequence[np.ndarray]], list[np.ndarray]],
    tensors: Sequence[Tensor],
    leading_shapes: Sequence[tuple[int, ...]],
) -> list[np.ndarray] | None:
    """For each output, the feature that each of its entries comes from, if no entry leaves its row.

    The features of all tensors are numbered from 1, and 0 stands for a zero.
    """
    found: list[list[np.ndarray]] = []
    starts = np.cumsum([1, *(x.value.width for x in tensors)])
    for leading in leading_shapes:
        # Each entry holds its feature's number, plus its row's times `starts[-1]`.
        rows = np.arange(np.prod(leading), dtype=np.float64).reshape(leading) * starts[-1]
        pairs = zip(tensors, starts, strict=False)
        try:
            outputs = call([np.add.outer(rows, x.numbered() + start) for x, start in pairs])
        except (ValueError, tf.errors.InvalidArgumentError):
            return None
        if any(y.shape[: len(leading)] != leading for y in outputs):
            return None
        maps = [np.asarray(y[(0,) * len(leading)]) for y in outputs]
        for y, numbers in zip(outputs, maps, strict=True):
            expected = np.add.outer(rows, numbers) * (numbers != 0)
            if (numbers >= starts[-1]).any() or not np.array_equal(y, expected):
                return None
        found.append([numbers.astype(np.int64) for numbers in maps])
    same = all(
        len(maps) == len(found[0]) and all(map(np.array_equal, maps, found[0])) for maps in found
    )
    return found[0] if same else None
