"""Keras' attention layers as `narrow` sees them: projections that share their heads."""

import inspect
from collections.abc import Mapping

from keras import layers
from keras.layers import Layer

from compressproj.core.nests import Nest
from compressproj.layers import StructuredLayer
from compressproj.models import copying, tree
from compressproj.models.nodes import Node

OUTPUT = "attention_output"  # the name of the projection that reads the heads

_CLASSES = (layers.MultiHeadAttention, layers.GroupQueryAttention)
_PROJECTIONS = ("query", "key", "value", "gate", OUTPUT)


def projections(layer: Layer) -> dict[str, Layer]:
    """The projections by name. A user's subclass has none, since it may use its heads otherwise."""
    if _stock(layer) not in _CLASSES:
        return {}
    return {part.name: part for _, part in list(tree.walk(layer))[1:] if part.name in _PROJECTIONS}


def arguments(node: Node) -> dict[str, Nest]:
    """The arguments of a call, by name, but for `training`."""
    positional, given = node.arguments
    named = {name: value for name, value in given.items() if name != "training"}
    return inspect.signature(node.operation.call).bind(*positional, **named).arguments


def config(layer: Layer) -> dict[str, Nest]:
    """The options of the layer, without any plan of its compression."""
    return _stock(layer).get_config(layer)


def head_count(layer: Layer) -> int:
    """The heads that can be removed one by one. A key head goes with all that it serves."""
    if isinstance(layer, layers.MultiHeadAttention):
        return layer.num_heads
    return layer.num_query_heads if shares_one_key_head(layer) else layer.num_key_value_heads


def shares_one_key_head(layer: Layer) -> bool:
    return isinstance(layer, layers.GroupQueryAttention) and layer.num_key_value_heads == 1


def with_heads(layer: Layer, count: int, replacements: Mapping[int, Layer]) -> Layer:
    """A layer with a `head_count` of `count`. `replacements` has its narrow projections by `id`."""
    if isinstance(layer, layers.MultiHeadAttention):
        sizes = {"num_heads": count}
    elif shares_one_key_head(layer):
        sizes = {"num_query_heads": count}
    else:
        sizes = {"num_key_value_heads": count, "num_query_heads": count * layer.num_repeats}
    new = _stock(layer).from_config(config(layer) | sizes)
    new.build_from_config(layer.get_build_config())
    blanks, ours = projections(new), {}
    for name, old in projections(layer).items():
        part = replacements.get(id(old)) or copying.replaced(old, {})
        if isinstance(part, StructuredLayer):
            ours[id(blanks[name])] = part
            continue
        blanks[name].trainable = part.trainable
        for variable, source in zip(blanks[name].weights, part.weights, strict=True):
            variable.assign(source)
            variable.trainable = source.trainable
    new = copying.replaced(new, ours, share=True)
    copying.mark_resized(new)
    return new


def _stock(layer: Layer) -> type[Layer]:
    return layer.stock if isinstance(layer, copying.Converted) else type(layer)
