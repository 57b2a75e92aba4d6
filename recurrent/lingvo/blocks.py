"""The rules for Lingvo's batch-major Transformer and Conformer layers, and for their modules."""

import keras
import numpy as np
from keras import KerasTensor
from lingvo.core import batch_major_attention as attention
from lingvo.core import bn_layers, conformer_layer, layers_with_attention
from lingvo.core import conv_layers_with_time_padding as convolutions
from lingvo.core.base_layer import BaseLayer

from recurrent.lingvo.builder import (
    Builder,
    check_kind,
    refuse_kind,
    require,
    rule,
    with_weights,
)
from recurrent.lingvo.rules import activated

_CAUSAL = (convolutions.CausalDepthwiseConv2DLayer, convolutions.CausalConv2DLayerWithPadding)
_MODULES_IN_ORDER = {
    "mhsa": ["trans_atten"],
    "conv": ["lconv"],
    "mhsa_before_conv": ["trans_atten", "lconv"],
    "conv_before_mhsa": ["lconv", "trans_atten"],
}


@rule.register
def _stack(
    layer: attention.StackedTransformerLayers, builder: Builder, x: KerasTensor
) -> KerasTensor:
    for each in layer.x_layers:
        x = builder.convert(each, x)
    return _through(layer, builder, x, "final_ln")


@rule.register
def _transformer(
    layer: attention.TransformerLayer, builder: Builder, x: KerasTensor
) -> KerasTensor:
    require(layer, has_aux_atten=False, packed_input=False)
    return _through(layer, builder, x, "self_atten", "fflayer")


@rule.register
def _conformer(
    layer: conformer_layer.ConformerLayer, builder: Builder, x: KerasTensor
) -> KerasTensor:
    require(layer, adapter_tpl=None)
    if mixtures := {"fflayer_start_moe", "fflayer_end_moe"} & set(layer.children):
        raise ValueError(
            f"{layer.path}.{min(mixtures)} is a mixture of experts, which has no counterpart here; "
            "use a TransformerFeedForwardLayer."
        )
    modules = _MODULES_IN_ORDER[layer.params.layer_order]
    return _through(layer, builder, x, "fflayer_start", *modules, "fflayer_end", "final_ln")


@rule.register
def _attention_module(
    layer: attention.TransformerAttentionLayer, builder: Builder, x: KerasTensor
) -> KerasTensor:
    p, normalized = layer.params, _normalized_before(layer, builder, x)
    if isinstance(layer.atten, list):
        heads = [builder.convert(each, normalized, causal=p.is_masked) for each in layer.atten]
        y = builder.convert(layer.w_mix_heads, keras.ops.concatenate(heads, -1))
    else:
        y = builder.convert(layer.atten, normalized, causal=p.is_masked)
    y = _through(layer, builder, y, "post_layer_norm", "residual_dropout")
    if p.add_skip_connection:
        y = (x if p.add_unnormalized_input else normalized) + y
    return _normalized_after(layer, builder, y)


@rule.register
def _feed_forward_module(
    layer: layers_with_attention.TransformerFeedForwardLayer, builder: Builder, x: KerasTensor
) -> KerasTensor:
    p = layer.params
    require(layer, num_tasks=0, memory_augmentation=False)
    y = _normalized_before(layer, builder, x)
    y = _through(layer, builder, y, "fflayer", "post_layer_norm", "residual_dropout")
    if p.add_skip_connection:
        if p.residual_weight != 1 and not p.residual_droppath_prob:  # That one ignores the weight.
            y = y * p.residual_weight
        y = _through(layer, builder, x, "res_proj_layer") + y
    return _normalized_after(layer, builder, y)


@rule.register
def _convolution_module(
    layer: conformer_layer.LConvLayer, builder: Builder, x: KerasTensor
) -> KerasTensor:
    p, y = layer.params, builder.convert(layer.ln, x)
    if p.split_act_gated_linear_start:
        gates = builder.convert(layer.linear_start_gated, y)
        values = builder.convert(layer.linear_start_act, y)
    else:
        gates, values = keras.ops.split(builder.convert(layer.linear_start, y), 2, -1)
    y = activated(p.glu_activation, values) * keras.ops.sigmoid(gates)
    y = builder.convert(layer.norm, _convolved(layer.depthwise_conv1d, builder, y))
    if isinstance(layer.norm, bn_layers.BatchNormLayer):
        y = builder.zeroed(y) if layer.norm.params.set_padded_output_to_zero else y
    return x + _through(layer, builder, activated(p.conv_activation, y), "linear_end", "dropout")


def _convolved(layer: BaseLayer, builder: Builder, x: KerasTensor) -> KerasTensor:
    """Lingvo convolves over time as over an image of width 1."""
    depthwise = isinstance(layer, convolutions.DepthwiseConv2DLayer)
    if not depthwise and not isinstance(layer, convolutions.Conv2DLayerWithPadding):
        refuse_kind(layer)
    check_kind(layer)
    require(layer, partial_conv=False)
    p, own, causal = layer.params, builder.values.own(layer), isinstance(layer, _CAUSAL)
    taps, dilation = p.filter_shape[0], p.dilation_rate[0]
    x = builder.zeroed(x)
    if causal:
        x = keras.layers.ZeroPadding1D((dilation * (taps - 1), 0))(x)
    options = {
        "padding": "valid" if causal else "same",
        "dilation_rate": dilation,
        "use_bias": p.bias,
        "name": builder.name(layer),
    }
    if depthwise:
        new = keras.layers.DepthwiseConv1D(taps, **options)
    else:
        new = keras.layers.Conv1D(layer.output_channels, taps, **options)
    kernel = np.asarray(layer._GetWeight(own))[:, 0]
    return with_weights(new, x, [kernel, own.b] if p.bias else [kernel])


def _normalized_before(layer: BaseLayer, builder: Builder, x: KerasTensor) -> KerasTensor:
    if not layer.params.pre_layer_norm:
        return x
    return _through(layer, builder, x, "pre_layer_norm", "layer_norm")  # It has at most one.


def _normalized_after(layer: BaseLayer, builder: Builder, x: KerasTensor) -> KerasTensor:
    return x if layer.params.pre_layer_norm else _through(layer, builder, x, "layer_norm")


def _through(layer: BaseLayer, builder: Builder, x: KerasTensor, *children: str) -> KerasTensor:
    """`x` after those of the `children` that the layer has, in their order."""
    for name in children:
        if name in layer.children:
            x = builder.convert(layer.children[name], x)
    return x
