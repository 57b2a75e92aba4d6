"""The rules for Lingvo's batch, layer and group normalisation."""

import keras
import numpy as np
from keras import KerasTensor, ops
from lingvo.core import bn_layers, layers

from recurrent.lingvo.builder import Builder, rescaled, reshaped, rule, with_weights

_NEARLY_ZERO = 1e-6  # stands for a count of 0, where all steps so far are padded


@rule.register
def _batch_norm(layer: bn_layers.BatchNormLayer, builder: Builder, x: KerasTensor) -> KerasTensor:
    own = builder.values.own(layer)
    beta, gamma = (np.broadcast_to(v, x.shape[-1:]) for v in layer._GetBetaGamma(own, None))
    new = keras.layers.BatchNormalization(epsilon=layer.epsilon, name=builder.name(layer))
    return with_weights(new, x, [gamma, beta, own.moving_mean, own.moving_variance])


@rule.register
def _layer_norm(layer: layers.LayerNorm, builder: Builder, x: KerasTensor) -> KerasTensor:
    p, own, name = layer.params, builder.values.own(layer), builder.name(layer)
    gain = own.scale if p.direct_scale else own.scale + 1
    if p.center or p.use_batch_norm_backend:  # That backend always subtracts the mean.
        new = keras.layers.LayerNormalization(epsilon=p.epsilon, center=p.bias, name=name)
        return with_weights(new, x, [gain, own.bias] if p.bias else [gain])
    y = with_weights(keras.layers.RMSNormalization(epsilon=p.epsilon, name=name), x, [gain])
    return rescaled(y, 1.0, own.bias) if p.bias else y


@rule.register
def _group_norm(layer: bn_layers.GroupNormLayer, builder: Builder, x: KerasTensor) -> KerasTensor:
    p, own = layer.params, builder.values.own(layer)
    gain, shift = own.gamma.ravel() + 1, own.beta.ravel()
    if not p.cumulative and builder.mask is None:
        options = {"epsilon": p.epsilon, "name": builder.name(layer)}
        new = keras.layers.GroupNormalization(layer.num_groups, **options)
        return with_weights(new, x, [gain, shift])
    steps = _over_time(layer, builder.zeroed(ops.ones_like(x[..., :1])))
    count = ops.maximum(steps * layer.group_size, _NEARLY_ZERO)

    def mean(grouped: KerasTensor) -> KerasTensor:
        total = _over_time(layer, builder.zeroed(ops.sum(grouped, 3)))
        return ops.expand_dims(total / count, 3)

    # As in Lingvo, each step deviates from the mean up to that step. No large sums are subtracted,
    # so the variance stays accurate over a long stream.
    grouped = reshaped(x, layer.num_groups, layer.group_size)
    deviations = grouped - mean(grouped)
    normalized = deviations / ops.sqrt(mean(ops.square(deviations)) + p.epsilon)
    return rescaled(reshaped(normalized, p.dim), gain, shift)


def _over_time(layer: bn_layers.GroupNormLayer, x: KerasTensor) -> KerasTensor:
    """The sum over the steps that each step is normalised by, up to a constant factor."""
    if window := layer.params.window_size:
        return keras.layers.AveragePooling1D(window, 1)(
            keras.layers.ZeroPadding1D((window - 1, 0))(x)
        )
    return ops.cumsum(x, 1) if layer.params.cumulative else ops.sum(x, 1, keepdims=True)
