"""The rules for attention: Keras' layers and function, and our own layer."""

from keras import layers

from compressproj.export.lowering.rules import lower_call, rule_for
from compressproj.layers.attention import Attend
from compressproj.program.attention import Band, Scoring, attended
from compressproj.program.builder import Tensor


@rule_for(Attend)
def _attend(
    layer: Attend, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None
) -> Tensor:
    scale = query.features[-1] ** -0.5 if layer.scale is None else layer.scale
    band, tables = Band(layer.before, layer.after), (layer.relative_keys, layer.relative_bias)
    scoring = Scoring(scale, band, layer.cap or 0, layer.first_distance, *tables)
    return attended(query, key, value, key_mask, scoring)


@rule_for(layers.MultiHeadAttention, layers.GroupQueryAttention)
def _multi_head(
    layer: layers.Layer,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    query_mask: None = None,
    value_mask: None = None,
    key_mask: None = None,
    use_causal_mask: bool = False,
) -> Tensor:
    is_grouped = isinstance(layer, layers.GroupQueryAttention)
    stock = layers.GroupQueryAttention if is_grouped else layers.MultiHeadAttention
    options = stock.get_config(layer)
    reach = options["sliding_window"] and options["sliding_window"] - 1
    query, key, value = (x.as_sequence() for x in (query, key or value, value))
    q = _projected(layer._query_dense, query)
    k, v = _projected(layer._key_dense, key), _projected(layer._value_dense, value)
    band = Band(reach, 0 if use_causal_mask else reach)
    y = attended(q, k, v, value_mask, Scoring(q.features[-1] ** -0.5, band))
    y = y * _projected(layer._gate_dense, query) if options["use_gate"] else y
    return _projected(layer._output_dense, y)


def _projected(inner: layers.Layer, x: Tensor) -> Tensor:
    """The operations get the inner layer's path, by which an export in int8 knows its matrix."""
    builder, outer = x.builder, x.builder.name
    builder.name = f"{outer}/{inner.name}"
    y = lower_call(inner, x)
    builder.name = outer
    return y
