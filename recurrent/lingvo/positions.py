"""The rules for Lingvo's positional embeddings. Each of them is added to its input."""

import math

import numpy as np
from keras import KerasTensor
from lingvo.core import layers

from compressproj.layers.embedding import EmbeddingLayer
from compressproj.layers.positions import Positions, Rotary, Sinusoids
from recurrent.lingvo.builder import Builder, filled, rule


@rule.register
def _sinusoidal(
    layer: layers.PositionalEmbeddingLayer, builder: Builder, x: KerasTensor
) -> KerasTensor:
    if isinstance(layer, layers.RotaryPositionalEmbeddingLayer):
        raise ValueError(f"{layer.path} rotates heads; make it the rope_tpl of an attention layer.")
    p, own = layer.params, builder.values.own(layer)
    rates = sinusoid_rates(layer) * (1 + own.freq_scale if p.frequency_scaling else 1)
    waves = Sinusoids(rates.tolist(), name=builder.name(layer))(x)
    if p.trainable_scaling:
        waves = waves * (p.trainable_scaling_init + own.scale.item())
    return x + waves


@rule.register
def _learned(
    layer: layers.LearnablePositionalEmbeddingLayer, builder: Builder, x: KerasTensor
) -> KerasTensor:
    p, table = layer.params, builder.values.matrix(layer, "pos_embs")
    new = EmbeddingLayer(p.max_pos, p.embedding_dim, table.structure, name=builder.name(layer))
    return x + filled(new, {"embeddings": table}, {})(Positions()(x))


def sinusoid_rates(layer: layers.PositionalEmbeddingLayer) -> np.ndarray:
    """The angle by which each pair of a sine and a cosine turns in a step."""
    p = layer.params
    count = p.embedding_dim // 2
    increment = math.log(p.max_timescale / p.min_timescale) / max(count - 1, 1)
    return p.min_timescale * np.exp(-increment * np.arange(count))


def rotated(layer: layers.RotaryPositionalEmbeddingLayer, heads: KerasTensor) -> KerasTensor:
    p = layer.params
    fractions = np.arange(0, p.embedding_dim, 2) / p.embedding_dim
    timescales = p.min_timescale * (p.max_timescale / p.min_timescale) ** fractions
    return Rotary((1 / timescales).tolist())(heads)
