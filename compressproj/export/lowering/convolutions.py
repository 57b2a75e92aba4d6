"""The rules for convolutions and poolings. Each is a window, and then a sum or a product.

The first axis that one slides along is time, and the others lie inside a frame. Inside a
`TimeDistributed`, they all do.
"""

import math
from collections.abc import Sequence

import numpy as np
from keras import layers

from compressproj.export.lowering.projections import finished, multiplied, terms_of
from compressproj.export.lowering.rules import rule_for
from compressproj.export.lowering.stages import stages_of
from compressproj.layers import Convolution
from compressproj.models import tree
from compressproj.program import operations as op
from compressproj.program import reductions, windows
from compressproj.program.builder import Tensor, Unsupported
from compressproj.program.matrices import Multiplication, Stages, StoredMatrix
from compressproj.program.windows import Patches, Sliding

_VECTOR = 16
_MAXIMA = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
_MEANS = (layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D)
_GLOBAL_MAXIMA = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D)


@rule_for(Convolution)
def _our_convolution(layer: Convolution, x: Tensor) -> Tensor:
    return finished(_convolved(layer, x, terms_of(layer)), layer)


@rule_for(layers.Conv1D, layers.Conv2D, layers.Conv3D)
def _convolution(layer: layers.Layer, x: Tensor) -> Tensor:
    *_, channels, filters = layer.kernel.shape  # These are the channels of one group.
    if channels == 1 < layer.groups:
        kernel = np.reshape(layer.kernel, (*layer.kernel_size, layer.groups, -1))
        return finished(_by_channel(layer, x, kernel), layer)
    taps = math.prod(layer.kernel_size)
    by_group = np.asarray(layer.kernel, np.float32).reshape(taps, channels, layer.groups, -1)
    blocks = by_group.transpose(2, 1, 0, 3)
    matrix = StoredMatrix(layer.groups * channels * taps, filters, blocks, blocks=layer.groups)
    if filters <= _VECTOR:  # All the groups fill one vector, so their zeros take no time.
        matrix = StoredMatrix.dense(matrix.in_full())
    return finished(_convolved(layer, x, [Stages(matrix.inputs, (Multiplication(matrix),))]), layer)


@rule_for(layers.DepthwiseConv1D, layers.DepthwiseConv2D)
def _depthwise(layer: layers.Layer, x: Tensor) -> Tensor:
    return finished(_by_channel(layer, x, np.asarray(layer.kernel)), layer)


@rule_for(layers.SeparableConv1D, layers.SeparableConv2D)
def _separable(layer: layers.Layer, x: Tensor) -> Tensor:
    y = _by_channel(layer, x, np.asarray(layer.depthwise_kernel))
    return finished(multiplied(y, [_stages(layer, "pointwise_kernel")]), layer)


@rule_for(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
def _transposed(layer: layers.Layer, x: Tensor) -> Tensor:
    """Each position's product gives all its taps, which are then added where they fall."""
    x, stages = _checked(layer, x), _stages(layer, "kernel")
    is_dense = len(stages.items) == 1 and stages.matrices[0].is_dense
    y = multiplied(x, [Stages.dense(stages.in_full().T) if is_dense else stages.transposed()])
    y = y.shaped(*y.features[:-1], *layer.kernel_size, layer.filters)
    extras = layer.output_padding or [None] * layer.rank
    for axis in range(layer.rank - x.timed - 1, -1 - x.timed, -1):
        at = axis + x.timed
        taps, dilation, stride = layer.kernel_size[at], layer.dilation_rate[at], layer.strides[at]
        span, extra = (taps - 1) * dilation + 1, extras[at]
        # Each step but the first adds `stride` positions to those of the first.
        if layer.padding == "valid":
            first, before = max(span, stride) if extra is None else span + extra, 0
        else:
            first = stride if extra is None else span % 2 + extra
            before = max(span - first, 0) // 2
        sliding = Sliding(taps, dilation, stride, before=before, after=span - first - before)
        y = y.gathered(np.moveaxis(y.numbered(), layer.rank - x.timed + at, axis + 1))
        length = (y.features[axis] - 1) * stride + first if axis >= 0 else None
        y = windows.overlap_added(y, axis, sliding, length)
    return finished(y, layer)


@rule_for(*_MAXIMA)
def _max_pooling(layer: layers.Layer, x: Tensor) -> Tensor:
    fill = -math.inf if layer.padding == "same" else 0
    patches = Patches.of(_checked(layer, x), _slidings(layer), fill)
    return reductions.reduced(windows.filled(*patches, fill), "max", -2)


@rule_for(*_MEANS)
def _average_pooling(layer: layers.Layer, x: Tensor) -> Tensor:
    x, slidings = _checked(layer, x), _slidings(layer)
    if layer.padding == "valid":
        return Patches.of(x, slidings).summed(1 / math.prod(layer.pool_size))
    ones = x.gathered(np.full((*x.features[:-1], 1), -1)) + 1  # The padding does not count.
    return Patches.of(x, slidings).summed() / Patches.of(ones, slidings).summed()


@rule_for(layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D)
@rule_for(layers.GlobalAveragePooling3D, *_GLOBAL_MAXIMA)
def _global_pooling(layer: layers.Layer, x: Tensor, mask: Tensor | None = None) -> Tensor:
    form = "max" if isinstance(layer, _GLOBAL_MAXIMA) else "mean"
    first = 1 if layer.data_format == "channels_last" else 2
    if mask is None:
        return reductions.reduced(x, form, range(first, first + x.rank - 2), layer.keepdims)
    if first == 2:
        raise Unsupported("it has a mask, and its channels come first")
    pooled = x.as_sequence().summarised(op.Pool(form), mask.as_sequence())
    return pooled.shaped(1, *pooled.features) if layer.keepdims else pooled


def _convolved(layer: layers.Layer, x: Tensor, terms: Sequence[Stages]) -> Tensor:
    """The rows of the matrix are all the taps of one channel, and then those of the next."""
    if set(layer.kernel_size) | set(layer.strides) == {1} and layer.data_format == "channels_last":
        return multiplied(x, terms)
    source, numbers = Patches.of(_checked(layer, x), _slidings(layer))
    *positions, taps, channels = numbers.shape
    dense = all(len(stages.items) == 1 and stages.matrices[0].is_dense for stages in terms)
    if dense and all(stages.matrices[0].inputs == stages.inputs for stages in terms):
        # Whole taps are quicker to copy, and dense rows can take any order.
        order = np.arange(taps * channels).reshape(channels, taps).T.ravel()
        terms = [Stages.dense(stages.in_full()[order]) for stages in terms]
    else:
        numbers = numbers.swapaxes(-1, -2)
    return multiplied(source.gathered(numbers.reshape(*positions, -1)), terms)


def _by_channel(layer: layers.Layer, x: Tensor, kernel: np.ndarray) -> Tensor:
    """`kernel` is `[*taps, channels, outputs of each channel]`."""
    x, slidings, multiplier = _checked(layer, x), _slidings(layer), kernel.shape[-1]
    weights = np.asarray(kernel, np.float32).reshape(math.prod(layer.kernel_size), -1)
    if x.timed and len(slidings) == multiplier == 1:
        return x.resampled(op.Depthwise(*slidings[0], kernel=weights), x.features)
    # Repeating the channels first would also repeat them in a stream's state.
    source, numbers = Patches.of(x, slidings)
    return Patches(source, numbers.repeat(multiplier, -1)).summed(weights)


def _stages(layer: layers.Layer, name: str) -> Stages:
    """One of a stock layer's weights, as a matrix whose outputs are its last axis."""
    held = tree.matrices(layer)[name]
    return (
        stages_of(held) if name in tree.structured_matrices(layer) else Stages.dense(held.dense())
    )


def _slidings(layer: layers.Layer) -> list[Sliding]:
    is_pooling = isinstance(layer, _MAXIMA + _MEANS)
    sizes = layer.pool_size if is_pooling else layer.kernel_size
    dilations = [1] * len(sizes) if is_pooling else layer.dilation_rate
    same, causal = layer.padding == "same", layer.padding == "causal"
    return [
        Sliding(taps, dilation, stride, same, causal * dilation * (taps - 1))
        for taps, dilation, stride in zip(sizes, dilations, layer.strides, strict=True)
    ]


def _checked(layer: layers.Layer, x: Tensor) -> Tensor:
    if layer.data_format != "channels_last":
        raise Unsupported("its channels come first, and this format needs them last")
    return windows.with_time_first(x, len(layer.strides))
