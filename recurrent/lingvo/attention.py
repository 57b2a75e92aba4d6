"""The rule for Lingvo's batch-major self-attention: global or local, with its positions."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor, ops
from lingvo.core import batch_major_attention as attention

from compressproj.layers.attention import Attend
from compressproj.layers.positions import Rotary, Sinusoids
from recurrent.lingvo import positions, refitting
from recurrent.lingvo.builder import (
    Builder,
    check_kind,
    projected,
    require,
    rescaled,
    reshaped,
    rule,
)

_XL = (attention.MultiHeadedAttentionXL, attention.LocalSelfAttentionXL)
# The projections that a layer may have, and what each gives, side by side in every head.
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "qk": "qk", "kv": "kv", "qkv": "qkv"}


class _Tables(NamedTuple):
    """What `Attend` adds to a key and to a score, for each distance from `first_distance` on."""

    first_distance: int = 0
    relative_keys: np.ndarray | None = None
    relative_bias: np.ndarray | None = None


@rule.register
def _self_attention(
    layer: attention.MultiHeadedAttention, builder: Builder, x: KerasTensor, causal: bool = False
) -> KerasTensor:
    p = layer.params
    require(layer, query_stride=1, query_first_n=None, packed_input=False, attn_add_memory=False)
    require(layer, atten_extra_logit=None, enable_shaped_attention=False)
    require(layer, use_scale_invariant_atten=False, skip_value_emb=True)
    q, k, v = _heads(layer, builder, x)
    tables = _Tables()
    options: dict[str, Any] = {"after": 0 if causal else None}
    if isinstance(layer, attention.LocalSelfAttention):  # It ignores both `causal` and the cap.
        options = {"before": p.left_context - 1, "after": p.right_context}
        if isinstance(layer, attention.LocalSelfAttentionXL):
            tables = _local_xl_tables(layer, builder)
    elif isinstance(layer, attention.MultiHeadedAttentionXL):  # It and the next ignore the cap.
        q, k = _widened_for_xl(layer, builder, q, k)
    elif isinstance(layer, attention.MultiHeadedAttentionRPE):
        tables = _learned_tables(layer, builder)
    elif p.atten_logit_cap and p.atten_logit_cap > 0:
        options["cap"] = p.atten_logit_cap

    weights = {name: w for name, w in tables._asdict().items() if isinstance(w, np.ndarray)}
    for name, table in weights.items():
        options |= {name: True, "distances": len(table), "first_distance": tables.first_distance}
    attend = Attend(scale=1.0, name=builder.name(layer), **options)
    context = attend(q, k, v, key_mask=builder.mask)
    attend.set_weights(list(weights.values()))

    heads, (key_heads, size) = p.num_heads, v.shape[2:]
    if 1 < key_heads < heads:  # Lingvo then lists the first head of each group, then the second.
        groups = reshaped(context, key_heads, heads // key_heads, size)
        context = keras.layers.Permute((1, 3, 2, 4))(groups)
    context = reshaped(context, heads * size)
    return builder.convert(layer.post, context) if p.enable_ctx_post_proj else context


@rule.register
def _projection(
    layer: attention.MultiHeadedProjectionLayer,
    builder: Builder,
    x: KerasTensor,
    gain: np.ndarray | None = None,
    shift: np.ndarray | float = 0.0,
) -> KerasTensor:
    """The heads lie side by side on the last axis. With a `gain`, gives `y * gain + shift`."""
    if layer.params.make_output_proj_no_op:
        return x
    require(layer, input_proj_bias_rank_3=False)
    name, matrix = builder.name(layer), builder.values.matrix(layer, "w")
    bias = builder.values.own(layer).get("b")
    if gain is None:
        return projected(name, x, matrix, bias)
    if (scaled := refitting.scaled(matrix, gain, layer.path)) is None:
        return rescaled(projected(name, x, matrix, bias), gain, shift)
    if bias is not None or np.any(shift):
        bias = (0 if bias is None else bias.ravel()) * gain + shift
    return projected(name, x, scaled, bias)


def _heads(
    layer: attention.MultiHeadedAttention, builder: Builder, x: KerasTensor
) -> tuple[KerasTensor, KerasTensor, KerasTensor]:
    """The queries, keys and values. The queries are scaled, and in XL attention include u."""
    p, gain = layer.params, _query_gain(layer, builder)
    # Gains that differ within a head do not commute with a rotation, which comes first.
    gain_is_late = p.rope_tpl is not None and gain.size > 1
    found: dict[str, KerasTensor] = {}
    for name in (name for name in _PROJECTIONS if name in layer.children):
        child, roles = layer.children[name], _PROJECTIONS[name]
        heads, size = child.params.num_heads, child.params.dim_per_head // len(roles)
        folded = {}
        if "q" in roles and not gain_is_late:
            gains, shifts = np.ones((heads, len(roles), size)), np.zeros((heads, len(roles), size))
            gains[:, 0] = gain
            shifts[:, 0] = builder.values.own(layer).u if isinstance(layer, _XL) else 0
            folded = {"gain": gains.ravel(), "shift": shifts.ravel()}
        y = reshaped(builder.convert(child, x, **folded), heads, len(roles) * size)
        parts = ops.split(y, len(roles), 3) if len(roles) > 1 else [y]
        found.update(zip(roles, parts, strict=True))
    q, k = found["q"], found["k"]
    if x.shape[-1] != p.num_heads * layer.dim_per_head:
        require(layer, enable_value_proj=True)
    v = found["v"] if p.enable_value_proj else reshaped(x, p.num_heads, layer.dim_per_head)
    if p.rope_tpl is not None:
        q, k = positions.rotated(layer.rope, q), positions.rotated(layer.rope, k)
    return (rescaled(q, gain, 0.0) if gain_is_late else q), k, v


def _query_gain(layer: attention.MultiHeadedAttention, builder: Builder) -> np.ndarray:
    """One number, or one for each feature of a head."""
    p = layer.params
    if not p.enable_query_scale:
        return np.ones(1)
    if not p.enable_per_dim_scale:
        return np.full(1, (p.hidden_dim // p.num_heads) ** -0.5)
    learned = builder.values.own(layer.per_dim_scale).per_dim_scale
    return np.logaddexp(0, learned) / math.log(2) / math.sqrt(len(learned))  # a softplus


def _local_xl_tables(layer: attention.LocalSelfAttentionXL, builder: Builder) -> _Tables:
    """With r the projected sinusoids of a distance,

    (q + u) . k + (q + v) . r  =  (q + u) . (k + r) + (v - u) . r
    """
    p, own = layer.params, builder.values.own(layer)
    distances = np.arange(-p.right_context, p.left_context)
    angles = distances[:, None] * positions.sinusoid_rates(layer.pos_emb)
    r = _by_distance(layer.pos_proj, builder, np.hstack([np.sin(angles), np.cos(angles)]))
    if p.skip_term_b:  # That term is q . r.
        return _Tables(-p.right_context, relative_bias=(own.v * r).sum(-1))
    return _Tables(-p.right_context, r, ((own.v - own.u) * r).sum(-1))


def _learned_tables(layer: attention.MultiHeadedAttentionRPE, builder: Builder) -> _Tables:
    p, rows = layer.params, builder.values.own(layer.key_emb).w
    if "key_pos_proj" in layer.children:
        rows = _by_distance(layer.key_pos_proj, builder, rows)
    return _Tables(-p.rel_pos_radius, rows.reshape(len(rows), p.num_heads, -1))


def _by_distance(
    projection: attention.MultiHeadedProjectionLayer, builder: Builder, rows: np.ndarray
) -> np.ndarray:
    """`[distances, heads, size]`, from one embedding for each distance."""
    check_kind(projection)
    product = rows @ builder.values.matrix(projection, "w").dense()
    return product.reshape(len(rows), projection.params.num_heads, -1)


def _widened_for_xl(
    layer: attention.MultiHeadedAttentionXL, builder: Builder, q: KerasTensor, k: KerasTensor
) -> tuple[KerasTensor, KerasTensor]:
    """Queries and keys whose products include the term (q + v) . W s(i - j), at any distance.

    Here s(i) holds the sines and cosines of position i. With a = (q + v) Wᵀ, the formulas for the
    sum of two angles make a . s(i - j) the product of a, rotated by i, with s(-j).
    """
    p, own = layer.params, builder.values.own(layer)
    check_kind(layer.pos_proj)
    heads, rates = p.num_heads, positions.sinusoid_rates(layer.pos_emb)
    waves = ops.repeat(ops.expand_dims(Sinusoids((-rates).tolist())(k), 2), heads, 2)
    back = refitting.transposed_by_head(builder.values.matrix(layer.pos_proj, "w"), heads)
    if p.skip_term_b:  # Without q, a is a constant.
        a = rescaled(waves, 0.0, (own.v.ravel() @ back.dense()).reshape(heads, -1))
    else:
        bias = (own.v - own.u).ravel() @ back.dense()  # The queries include u.
        a = projected(builder.name(layer.pos_proj), reshaped(q, back.shape.inputs), back, bias)
        a = reshaped(a, heads, p.rel_pos_emb_dim)
    return ops.concatenate([q, Rotary(rates.tolist())(a)], 3), ops.concatenate([k, waves], 3)
