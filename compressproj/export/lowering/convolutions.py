"""The rules for convolutions and poolings over time. Each is a window, then a sum or a product."""

import math
from collections.abc import Sequence

import numpy as np
from keras import layers

from compressproj.export.lowering.projections import finished, multiplied, terms_of
from compressproj.export.lowering.rules import rule_for
from compressproj.layers import Convolution
from compressproj.program import operations as op
from compressproj.program import reductions
from compressproj.program.builder import Tensor, Unsupported, zero_beside
from compressproj.program.matrices import Multiplication, Stages, StoredMatrix


@rule_for(Convolution)
def _our_convolution(layer: Convolution, x: Tensor) -> Tensor:
    return finished(_convolved(layer, x, terms_of(layer)), layer)


@rule_for(layers.Conv1D)
def _convolution(layer: layers.Conv1D, x: Tensor) -> Tensor:
    taps, channels, filters = layer.kernel.shape  # These are the channels of one group.
    by_group = np.asarray(layer.kernel, np.float32).reshape(taps, channels, layer.groups, -1)
    blocks = by_group.transpose(2, 1, 0, 3)
    matrix = StoredMatrix(layer.groups * channels * taps, filters, blocks, blocks=layer.groups)
    return finished(_convolved(layer, x, [Stages(matrix.inputs, (Multiplication(matrix),))]), layer)


@rule_for(layers.DepthwiseConv1D)
def _depthwise(layer: layers.DepthwiseConv1D, x: Tensor) -> Tensor:
    return finished(_by_channel(layer, x, np.asarray(layer.kernel)), layer)


@rule_for(layers.SeparableConv1D)
def _separable(layer: layers.SeparableConv1D, x: Tensor) -> Tensor:
    y = _by_channel(layer, x, np.asarray(layer.depthwise_kernel))
    return finished(multiplied(y, [Stages.dense(np.asarray(layer.pointwise_kernel)[0])]), layer)


@rule_for(layers.MaxPooling1D)
def _max_pooling(layer: layers.MaxPooling1D, x: Tensor) -> Tensor:
    return reductions.reduced(_windows(layer, x, layer.pool_size, fill=-math.inf), "max", 2)


@rule_for(layers.AveragePooling1D)
def _average_pooling(layer: layers.AveragePooling1D, x: Tensor) -> Tensor:
    def summed(y: Tensor) -> Tensor:
        return reductions.reduced(_windows(layer, y, layer.pool_size), "sum", 2)

    if layer.padding == "valid":
        return summed(x) / layer.pool_size[0]
    x = x.as_sequence()
    ones = zero_beside(x) + 1
    return summed(x) / summed(ones)  # The padding does not count.


@rule_for(layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D)
def _global_pooling(layer: layers.Layer, x: Tensor, mask: Tensor | None = None) -> Tensor:
    form = "mean" if isinstance(layer, layers.GlobalAveragePooling1D) else "max"
    if mask is None:
        axis = 1 if layer.data_format == "channels_last" else 2
        return reductions.reduced(x, form, axis, layer.keepdims)
    pooled = _checked(layer, x).summarised(op.Pool(form), mask.as_sequence())
    return pooled.shaped(1, *pooled.features) if layer.keepdims else pooled


def _convolved(layer: layers.Layer, x: Tensor, terms: Sequence[Stages]) -> Tensor:
    """The rows of the matrix are all the taps of one channel, and then those of the next."""
    if set(layer.kernel_size) | set(layer.strides) == {1} and layer.data_format == "channels_last":
        return multiplied(x, terms)
    dense = all(len(stages.items) == 1 and stages.matrices[0].is_dense for stages in terms)
    dense = dense and all(stages.matrices[0].inputs == stages.inputs for stages in terms)
    windows = _windows(layer, x, layer.kernel_size, by_feature=not dense)
    if dense:  # Whole steps are quicker to copy, and dense rows can take any order.
        order = np.arange(windows.value.width).reshape(-1, layer.kernel_size[0]).T.ravel()
        terms = [Stages.dense(stages.in_full()[order]) for stages in terms]
    return multiplied(windows.shaped(windows.value.width), terms)


def _by_channel(layer: layers.Layer, x: Tensor, kernel: np.ndarray) -> Tensor:
    """`kernel` is `[taps, channels, outputs of each channel]`."""
    taps, channels, multiplier = kernel.shape
    if multiplier == 1:
        weights = np.asarray(kernel[..., 0], np.float32)
        depthwise = op.Depthwise(*_placing(layer, taps), kernel=weights)
        return _checked(layer, x).resampled(depthwise, (channels,))
    # Repeating the channels first would also repeat them in a stream's state.
    windows = _windows(layer, x, layer.kernel_size)
    summed = reductions.reduced(windows.shaped(*windows.features, 1) * kernel, "sum", 2)
    return summed.shaped(summed.value.width)


def _windows(
    layer: layers.Layer, x: Tensor, size: Sequence[int], fill: float = 0, by_feature: bool = False
) -> Tensor:
    """Each step's features are `[taps, channels]`, or with `by_feature` `[channels, taps]`."""
    if len(size) > 1:
        raise Unsupported(f"this format has no convolution over {len(size)} axes")
    x, (taps,) = _checked(layer, x), size
    fill = fill if layer.padding == "same" else 0
    window = op.Window(*_placing(layer, taps), fill=fill, by_feature=by_feature)
    return x.resampled(window, (*x.features, taps) if by_feature else (taps, *x.features))


def _placing(layer: layers.Layer, taps: int) -> tuple[int, int, int, bool, int]:
    """The first fields of the layer's `op.Window`: taps, dilation, stride, same and before."""
    is_pooling = isinstance(layer, layers.MaxPooling1D | layers.AveragePooling1D)
    dilation = 1 if is_pooling else layer.dilation_rate[0]
    before = dilation * (taps - 1) if layer.padding == "causal" else 0
    return taps, dilation, layer.strides[0], layer.padding == "same", before


def _checked(layer: layers.Layer, x: Tensor) -> Tensor:
    if layer.data_format != "channels_last" or x.rank != 3:
        raise Unsupported("it does not work on [batch, steps, channels]")
    return x.as_sequence()
