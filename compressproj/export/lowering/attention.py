"""The rules for attention: Keras' layers and function, and our own layer."""

import dataclasses

import keras
import numpy as np
from keras import layers

from compressproj.compat.attention import AttentionOfHeads
from compressproj.export.formats import AS_SAVED_MODEL
from compressproj.export.lowering import masks
from compressproj.export.lowering.masks import Mask, flags
from compressproj.export.lowering.rules import Expression, lower_call, rule_for
from compressproj.importers.tf_keras.layers import masking
from compressproj.layers.attention import Attend
from compressproj.program import padding
from compressproj.program.attention import CAUSAL, Band, Scoring, attended
from compressproj.program.builder import (
    Tensor,
    Unsupported,
    by_position,
    concatenated,
    where,
    zero_beside,
)

_MULTI_HEAD = masking.MultiHeadAttention, layers.MultiHeadAttention, layers.GroupQueryAttention
_MORE_AXES = "this format attends over [batch, steps, features], and no more axes"


class NoScores(Unsupported):
    remedy = f"Leave out return_attention_scores, or {AS_SAVED_MODEL}"

    def __init__(self) -> None:
        super().__init__("its scores are read, and this format never holds them")


@rule_for(Attend)
def _attend(
    layer: Attend, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None
) -> Tensor:
    scale = query.features[-1] ** -0.5 if layer.scale is None else layer.scale
    band, tables = Band(layer.before, layer.after), (layer.relative_keys, layer.relative_bias)
    scoring = Scoring(scale, band, layer.cap or 0, layer.first_distance, *tables)
    query, key, value = _sequences(query, key, value)
    return attended(query, key, value, key_mask, scoring)


@rule_for(*_MULTI_HEAD, expressions=["attention_mask"])
def _multi_head(
    layer: layers.Layer,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    query_mask: Tensor | None = None,
    value_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_mask: Expression | None = None,
    return_attention_scores: bool = False,
    _training: bool | None = None,
    use_causal_mask: bool = False,
) -> Tensor | tuple[Tensor, Unsupported]:
    stock = next(cls for cls in _MULTI_HEAD if isinstance(layer, cls))
    _require_inherited(layer, stock, "call", "_compute_attention", "_compute_attention_mask")
    if _training:
        raise Unsupported("it is called with training=True")
    options = stock.get_config(layer)  # A compressed layer's own config is its plan.
    query, key, value = _sequences(query, value if key is None else key, value)
    if any(x.rank != 3 for x in (query, key, value)):
        raise Unsupported(_MORE_AXES)
    if stock is layers.MultiHeadAttention:  # It ignores `query_mask` for the mask on its queries.
        query_mask = query.mask
    q = _projected(layer._query_dense, query)
    k, v = _projected(layer._key_dense, key), _projected(layer._value_dense, value)

    reach = options.get("sliding_window") and options["sliding_window"] - 1
    band = Band(reach, 0 if use_causal_mask else reach)
    mask = Mask(band, flags(query_mask), masks.both(flags(value_mask), flags(key_mask)))
    mask &= masks.read_mask(attention_mask, q, k, least_rank=3)
    y = _between_projections(layer, q, k, v, mask, return_attention_scores)
    y = y * _projected(layer._gate_dense, query) if options.get("use_gate") else y
    y = _projected(layer._output_dense, y)
    return (y, NoScores()) if return_attention_scores else y


@rule_for(AttentionOfHeads, expressions=["mask"])
def _of_heads(
    function: AttentionOfHeads, query: Tensor, key: Tensor, value: Tensor, mask: Expression | None
) -> Tensor:
    q, k, v = _sequences(query, key, value)
    if q.rank != 4:
        raise Unsupported(_MORE_AXES)
    seen = Mask(CAUSAL if function.is_causal else Band()) & masks.read_mask(mask, q, k, 3)
    return _between_projections(function.layer, q, k, v, seen, with_scores=False)


def _between_projections(
    layer: layers.Layer, q: Tensor, k: Tensor, v: Tensor, mask: Mask, with_scores: bool
) -> Tensor:
    """With dropout or scores, Keras 3 takes a softmax that gives a query without keys zeros."""
    stock = next(cls for cls in _MULTI_HEAD if isinstance(layer, cls))
    _require_inherited(layer, stock, "_masked_softmax")
    scoring = Scoring(q.features[-1] ** -0.5, mask.band)
    if stock is masking.MultiHeadAttention or not (layer.dropout or with_scores):
        return padding.attended_or_mean(q, k, v, mask.queries, mask.keys, scoring)
    y = attended(q, k, v, mask.keys, scoring)
    return where(mask.queries.shaped(1, 1), y, 0.0) if mask.queries else y


def _require_inherited(layer: layers.Layer, stock: type, *methods: str) -> None:
    for name in methods:
        if getattr(type(layer), name, None) is not getattr(stock, name, None):
            raise Unsupported(f"its class overrides {name}, which this format cannot look into")


@rule_for("ops.nn.DotProductAttention", expressions=["bias", "mask"])
def _dot_product_attention(
    function: keras.Operation,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Expression | None = None,
    mask: Expression | None = None,
    scale: float | None = None,
) -> Tensor:
    q, k, v = _sequences(query, key, value)
    if isinstance(scale, Tensor) or np.size(np.asarray(scale)) != 1:
        raise Unsupported("its scale is not one number; multiply the queries by it instead")
    scale = q.features[-1] ** -0.5 if scale is None else np.asarray(scale).item()
    seen = Mask(CAUSAL if function.is_causal else Band()) & masks.read_mask(mask, q, k, 4)
    added = masks.read_bias(bias, q, k, seen.band) if bias else masks.Bias()
    if added.band != Band() and (added.keys or seen.keys or seen.queries):
        raise masks.OddMask("it has padding, and a bias that stands for a mask")
    if added.keys:  # One more feature carries that bias into the product.
        q, k = (
            _extended(q * scale, zero_beside(q) + 1),
            _extended(k, added.keys.map("clip", -1e30, 1e30)),
        )
        scale = 1.0
    scoring = Scoring(scale, seen.band & added.band, first_distance=added.first_distance)
    scoring = dataclasses.replace(scoring, relative_bias=added.table)
    if added.steps:  # A longer run must fail, since the table would be clipped.
        v = v + by_position(v, np.zeros((added.steps, 1, 1)))
    y = padding.attended_or_mean(q, k, v, seen.queries, seen.keys, scoring)
    return y + by_position(y, np.zeros((added.steps, 1, 1))) if added.steps else y


def _sequences(*given: Tensor | np.ndarray) -> list[Tensor]:
    """Learned queries, or a learned memory, come as an array for all the examples."""
    builder = next(x.builder for x in given if isinstance(x, Tensor))
    if any(not isinstance(x, Tensor) and len(x) != 1 for x in given):
        raise Unsupported("it has a constant with an axis for the batch")
    tensors = [x if isinstance(x, Tensor) else builder.constant(x[0]) for x in given]
    sequences = {x.value: x.as_sequence() for x in tensors[::-1]}  # One tensor may serve twice.
    return [sequences[x.value].shaped(*x.features[not x.timed :]) for x in tensors]


def _projected(inner: layers.Layer, x: Tensor) -> Tensor:
    """The operations get the inner layer's path, by which an export in int8 knows its matrix."""
    builder, outer = x.builder, x.builder.name
    builder.name = f"{outer}/{inner.name}"
    y = lower_call(inner, x)
    builder.name = outer
    return y


def _extended(x: Tensor, feature: Tensor) -> Tensor:
    """`x`, with one more feature at the end of each head."""
    numbers = np.pad(x.numbered(), [(0, 0), (0, 1)], constant_values=x.value.width)
    return concatenated([x, feature]).gathered(numbers)
