"""The table of rules that turn Lingvo layers into Keras layers, and what those rules share."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any, NoReturn

import keras
import numpy as np
from keras import KerasTensor
from lingvo.core import batch_major_attention as attention
from lingvo.core import bn_layers, conformer_layer, layers, layers_with_attention
from lingvo.core import conv_layers_with_time_padding as convolutions
from lingvo.core.base_layer import BaseLayer

from compressproj.core.theta import Arrays, prefixed
from compressproj.layers import ProjectionLayer, StructuredLayer
from compressproj.lingvo import slots
from compressproj.lingvo.values import Values
from compressproj.structures.matrices import Held
from recurrent.lingvo.refitting import exactly

# Names such as "query" repeat from block to block, so a layer inside these is named by its path.
_BLOCKS = (
    attention.MultiHeadedAttention,
    attention.TransformerAttentionLayer,
    attention.StackedTransformerLayers,
    conformer_layer.ConformerLayer,
    conformer_layer.LConvLayer,
    layers_with_attention.TransformerFeedForwardLayer,
)
# Each of these inherits from a layer that has a rule, but computes something else.
_OTHER_KINDS = (
    attention.ChunkwiseSelfAttention,
    attention.FunnelTransformerAttentionLayer,
    attention.GPipeBatchMajorTransformerLayer,
    attention.MultiHeadedFavorAttention,
    attention.MultiSourceTransformerLayer,
    attention.ReshapedMultiHeadedAttention,
    attention.RoutingAttention,
    attention.SingleHeadedAttention,
    attention.TransformerFeedForwardLayerWithTaskId,
    attention.TransformerMultiSourceAttentionLayer,
    bn_layers.CategoricalBN,
    convolutions.ChunkwiseDepthwiseConv2DLayer,
    convolutions.NormalizedDepthwiseConv2DLayer,
    layers.CategoricalLayerNorm,
    layers.ReshapedLayerNorm,
    layers_with_attention.ReshapedTransformerFeedForwardLayer,
)


@dataclasses.dataclass
class Builder:
    """Adds Keras layers, which are named after the Lingvo layers."""

    values: Values
    mask: KerasTensor | None = None  # `[batch, time]`, true on the steps that are not padded
    names: set[str] = dataclasses.field(default_factory=set)

    def convert(self, layer: BaseLayer, x: KerasTensor, **options: Any) -> KerasTensor:
        check_kind(layer)
        return rule(layer, self, x, **options)

    def name(self, layer: BaseLayer) -> str:
        in_block = any(isinstance(each, _BLOCKS) for each in slots.ancestors(layer))
        stem = (layer.path if in_block else layer.params.name).replace("/", "_")
        numbered = (f"{stem}_{number}" for number in itertools.count(1))
        name = next(each for each in itertools.chain([stem], numbered) if each not in self.names)
        self.names.add(name)
        return name

    def joined(self, layer: BaseLayer, names: Iterable[str], axis: int, transposed: bool) -> Held:
        """Shards along `axis` as one matrix, which is then `transposed`."""
        shards = [self.values.matrix(layer, name) for name in names]
        if len(shards) == 1 and not transposed:
            return shards[0]
        matrix = np.concatenate([shard.dense() for shard in shards], axis)
        structure = shards[0].structure
        return exactly(structure, matrix.T if transposed else matrix, 1, layer.path, transposed)

    def zeroed(self, x: KerasTensor) -> KerasTensor:
        """`[batch, time, features]`, with zeros on the padded steps."""
        if self.mask is None:
            return x
        return keras.ops.where(keras.ops.expand_dims(self.mask, 2), x, 0.0)


@functools.singledispatch
def rule(layer: BaseLayer, builder: Builder, x: KerasTensor, **options: Any) -> KerasTensor:
    """What `layer` makes of the batch-major `x` in evaluation. Each kind registers its own."""
    refuse_kind(layer)


def check_kind(layer: BaseLayer) -> None:
    """Refuses what a rule for the layer's base class would convert wrongly."""
    if isinstance(layer, _OTHER_KINDS):
        refuse_kind(layer)
    if "qdomain" in layer.params and (domains := slots.quantized(layer.params)):
        raise ValueError(f"{layer.path} cannot be converted with {domains[0]}; turn that off.")


def refuse_kind(layer: BaseLayer) -> NoReturn:
    raise ValueError(
        f"{layer.path} is a {type(layer).__name__}, which has no counterpart here; use only "
        "embeddings, LSTM layers, projections, normalisations, dropout, softmaxes, and batch-major "
        "Transformer and Conformer layers with global or local attention."
    )


def require(layer: BaseLayer, **needed: object) -> None:
    """Refuses a layer whose params have other values than those that a rule converts."""
    for name, value in needed.items():
        if name in layer.params and layer.params.Get(name) != value:
            raise ValueError(
                f"{layer.path} cannot be converted with {name}; use a model with {name}={value}."
            )


def projected(name: str, x: KerasTensor, matrix: Held, bias: np.ndarray | None) -> KerasTensor:
    inputs, outputs = matrix.shape.inputs, matrix.shape.outputs
    options: dict[str, Any] = {"input_dim": inputs, "use_bias": bias is not None, "name": name}
    new = ProjectionLayer(outputs, matrix.structure, **options)
    return filled(new, {"kernel": matrix}, {} if bias is None else {"bias": bias.ravel()})(x)


def rescaled(x: KerasTensor, gain: np.ndarray | float, shift: np.ndarray | float) -> KerasTensor:
    """`x * gain + shift`, in a layer that can be saved."""
    return keras.layers.Rescaling(np.asarray(gain).tolist(), np.asarray(shift).tolist())(x)


def reshaped(x: KerasTensor, *features: int) -> KerasTensor:
    """`[batch, time, *features]`."""
    return keras.layers.Reshape((-1, *features))(x)


def with_weights(layer: keras.Layer, x: KerasTensor, weights: list[np.ndarray]) -> KerasTensor:
    """The output of a stock Keras layer that has these weights."""
    y = layer(x)
    layer.set_weights(weights)
    return y


def filled(layer: StructuredLayer, matrices: dict[str, Held], vectors: Arrays) -> StructuredLayer:
    theta = {k: v for name, held in matrices.items() for k, v in prefixed(name, held.theta).items()}
    layer.assign(theta | vectors)
    return layer
