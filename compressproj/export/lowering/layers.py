"""The rules for Keras' remaining layers: those that merge, mask, wrap, rescale or do nothing."""

import dataclasses
import functools
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from compressproj.core.nests import Nest
from compressproj.export.lowering.displaced import Displaced, for_each_example
from compressproj.export.lowering.lengths import Trial, from_sizes
from compressproj.export.lowering.rearranging import joined, reversed_in_time
from compressproj.export.lowering.rules import lower_call, lower_traced, rule_for, takes_displaced
from compressproj.layers.frames import Affine, Constant, Framewise
from compressproj.models.nodes import FromWeights
from compressproj.program import reductions
from compressproj.program.builder import Tensor, Unsupported, combine, where, zero_beside

_MERGES = {
    layers.Add: "add",
    layers.Average: "add",
    layers.Maximum: "maximum",
    layers.Minimum: "minimum",
    layers.Multiply: "multiply",
    layers.Subtract: "subtract",
}


@rule_for(layers.AlphaDropout, layers.Dropout, layers.GaussianDropout, layers.SpatialDropout1D)
@rule_for(layers.ActivityRegularization, layers.GaussianNoise, layers.Identity)
@rule_for(layers.SpatialDropout2D, layers.SpatialDropout3D)
def _unchanged(_: layers.Layer, x: Nest) -> Nest:
    return x


@rule_for(FromWeights)
def _from_weights(operation: FromWeights, *batches: Tensor) -> Tensor | np.ndarray:
    """`operation` must give one array at every batch size, or one row for each example."""
    one, several = (from_sizes(operation, batches, Trial(0, batch=size)) for size in (1, 7))
    if np.array_equal(one, several):
        return one
    if several.shape != (7, *one.shape[1:]) or not np.allclose(several, one, atol=1e-6):
        raise Unsupported("it computes with the size of the batch")
    return batches[0].builder.constant(one[0])


@rule_for(layers.Masking)
def _masking(layer: layers.Masking, x: Tensor) -> Tensor:
    differs = combine("not_equal", x, np.asarray(layer.mask_value))
    kept = reductions.reduced(differs, "max", -1, True)
    return where(kept, x, 0.0).masked(kept.shaped(*kept.features[:-1]))


@rule_for(layers.BatchNormalization)
def _batch_normalization(layer: layers.BatchNormalization, x: Tensor, mask: Nest = None) -> Tensor:
    gain = 1 / np.sqrt(np.asarray(layer.moving_variance, np.float64) + layer.epsilon)
    gain = gain * np.asarray(layer.gamma) if layer.scale else gain
    bias = (np.asarray(layer.beta) if layer.center else 0) - np.asarray(layer.moving_mean) * gain
    return x * reductions.along(x, layer.axis, gain) + reductions.along(x, layer.axis, bias)


@rule_for(layers.GroupNormalization)
def _group_normalization(layer: layers.GroupNormalization, x: Tensor) -> Tensor:
    """Each group is normalised over all the steps. Keras counts padded steps among them."""
    (axis,) = reductions.positive_axes(x, layer.axis)
    x = x.as_row() if axis == 1 else x
    at = x.feature_axis(axis)
    groups = x.shaped(
        *x.features[:at], layer.groups, x.features[at] // layer.groups, *x.features[at + 1 :]
    )
    within = [each for each in range(1, groups.rank) if each != axis]
    y = reductions.normalized(groups, within, layer.epsilon, True, None, None).shaped(*x.features)
    y = y * reductions.along(y, axis, np.asarray(layer.gamma)) if layer.scale else y
    return y + reductions.along(y, axis, np.asarray(layer.beta)) if layer.center else y


@rule_for(layers.Normalization)
def _normalization(layer: layers.Normalization, x: Tensor) -> Tensor:
    mean = np.asarray(layer.mean)
    spread = np.maximum(np.sqrt(np.asarray(layer.variance)), keras.config.epsilon())
    return x * spread + mean if layer.invert else (x - mean) / spread


@rule_for(layers.Rescaling)
def _rescaling(layer: layers.Rescaling, x: Tensor) -> Tensor:
    return x * np.asarray(layer.scale) + np.asarray(layer.offset)


@rule_for(Affine)
def _affine(layer: Affine, x: Tensor) -> Tensor:
    x = x if layer.scale is None else x * np.reshape(layer.scale, layer.shape)
    return x if layer.offset is None else x + np.reshape(layer.offset, layer.shape)


@rule_for(Constant)
def _constant(layer: Constant, x: Tensor) -> Tensor:
    constant = x.builder.constant(np.reshape(layer.values, (*[1] * layer.by_step, *layer.shape)))
    return (
        zero_beside(x.as_sequence()).shaped(*[1] * len(layer.shape)) + constant
        if layer.by_step
        else constant
    )


@rule_for(layers.UnitNormalization)
def _unit_normalization(layer: layers.UnitNormalization, x: Tensor) -> Tensor:
    norm = reductions.reduced(x * x, "sum", layer.axis, True).map("sqrt")
    return x / combine("maximum", norm, 1e-12)


@rule_for(*_MERGES)
def _merge(layer: layers.Layer, inputs: Sequence[Tensor]) -> Tensor:
    """Where the inputs have masks, a product or an extreme leaves out those that are masked."""
    function = next(name for cls, name in _MERGES.items() if isinstance(layer, cls))
    if not all(isinstance(x, Tensor) for x in inputs):
        return functools.reduce(functools.partial(combine, function), inputs)
    rank = max(x.rank for x in inputs)
    result, *others = (_with_rank(x, rank) for x in inputs)
    if function == "multiply":
        result, *others = (
            where(_column(x.mask), x, 1.0).masked(x.mask) if x.mask else x
            for x in (result, *others)
        )
    for x in others:
        left, right, mask = result, x, None
        if function in ("maximum", "minimum"):
            right = where(_column(x.mask), x, left) if x.mask else x
            left = where(_column(result.mask), left, right) if result.mask else left
        if result.mask and x.mask:
            mask = combine("maximum", result.mask, x.mask)
        result = combine(function, left, right).masked(mask)
    if function == "multiply" and result.mask:
        return where(_column(result.mask), result, 0.0).masked(result.mask)
    if isinstance(layer, layers.Average):
        return (result / len(inputs)).masked(result.mask)
    return result


@rule_for(layers.Concatenate)
def _concatenate(layer: layers.Concatenate, inputs: Sequence[Tensor]) -> Tensor:
    result = joined(inputs, layer.axis)
    if not any(x.mask for x in inputs):
        return result
    masks = [x.mask or reductions.reduced(combine("keep", x, 0.0), "max", -1) + 1 for x in inputs]
    if layer.axis % result.rank < result.rank - 1:
        return result.masked(joined(masks, layer.axis % result.rank))
    return result.masked(functools.reduce(functools.partial(combine, "maximum"), masks))


@rule_for(layers.TimeDistributed)
@takes_displaced
def _time_distributed(
    layer: layers.TimeDistributed, x: Tensor | Displaced, mask: Nest = None, **others: Nest
) -> Nest:
    """The inner layer takes each entry of the axis after the batch for an example."""

    def call(arguments: Nest) -> Nest:
        one, named = arguments
        if isinstance(layer, Framewise):
            return lower_call(layer.layer, one, **named)
        return lower_traced(layer.layer, one)

    if isinstance(x, Displaced) and x.order != 2:
        if isinstance(x.order, int):
            return _time_distributed(layer, x.tensor(), **others)
        return for_each_example(lambda a: _time_distributed(layer, a[0], **a[1]), (x, others))
    by_step = isinstance(x, Tensor) and (x.timed or not x.value.sequence)

    def merged(given: Tensor | Displaced) -> Displaced:
        if isinstance(given, Displaced):
            return dataclasses.replace(given, order="runs in batch")
        if not by_step:
            return Displaced(given, "runs in batch", given.builder.name)
        steps = given.as_sequence()
        return Displaced(steps.shaped(1, *steps.features), "steps in batch", given.builder.name)

    def parted(y: Displaced) -> Tensor | Displaced:
        if by_step:
            return y.plain.shaped(*y.plain.features[1:]).masked(None)
        return dataclasses.replace(y, order=2) if y.plain.timed else y.plain

    others = {name: given for name, given in others.items() if given is not None}
    return list(map(parted, for_each_example(call, keras.tree.map_structure(merged, (x, others)))))


@rule_for(layers.Bidirectional)
def _bidirectional(
    layer: layers.Bidirectional, x: Tensor, initial_state: Nest = None, mask: Nest = None
) -> Nest:
    half = len(initial_state or ()) // 2
    starts = (initial_state[:half], initial_state[half:]) if half else (None, None)
    (forward, *first_state), (backward, *second_state) = (
        keras.tree.flatten(lower_call(inner, x, initial_state=start, mask=mask))
        for inner, start in zip((layer.forward_layer, layer.backward_layer), starts, strict=True)
    )
    if layer.return_sequences:
        backward = reversed_in_time(backward)
    merged = {
        "concat": lambda: [joined([forward, backward], -1)],
        "sum": lambda: [forward + backward],
        "ave": lambda: [(forward + backward) / 2],
        "mul": lambda: [forward * backward],
        None: lambda: [forward, backward],
    }
    return [*merged[layer.merge_mode](), *first_state, *second_state]


@rule_for(layers.RNN)
def _other_recurrent_layer(layer: layers.RNN, *_: Nest, **__: Nest) -> Tensor:
    """Keras' LSTM, GRU and SimpleRNN were replaced by ours before the graph was made."""
    cell = type(layer.cell).__name__
    raise Unsupported(f"this format has LSTM, GRU and SimpleRNN, and not a loop over {cell}")


def _column(mask: Tensor) -> Tensor:
    return mask.shaped(*mask.features, 1)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """Keras' merges put the missing axes after the batch."""
    if x.rank == rank:
        return x
    x = x.as_row()
    return x.shaped(*[1] * (rank - x.rank), *x.features)
