"""Predicts the time of attention itself, which lies between the products of its matrices."""

from keras.layers import Layer

from compressproj.converting.narrowing import multi_head
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.sized_operations import is_function
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.layers.attention import Attend
from compressproj.models.nodes import Node
from compressproj.program.attention import CAUSAL, Band
from compressproj.searching.machine_profile import Profile
from compressproj.searching.matrix_forms import Form

_IN_FLOATS = 2.5  # Keys and values stay floats, and so take longer than weights in int8 do.


def bands(units: Units) -> dict[Group, Band]:
    """For each root of heads, how far its queries see. A mask that is an input sets no limit."""
    found = {}
    for node in units.graph.nodes:
        layer = node.operation
        if id(layer) in units.attentions:
            found[units.attentions[id(layer)][1].root] = _of_multi_head(layer, node)
        elif isinstance(layer, Attend) and (heads := units.heads.get(node.outputs.index)):
            found[heads.group.root] = Band(layer.before, layer.after)
        elif is_function(node, "DotProductAttention") and node.outputs.index in units.heads:
            found[units.heads[node.outputs.index].group.root] = (
                CAUSAL if layer.is_causal else Band()
            )
    return found


def keys_seen(band: Band, steps: float, streams: bool) -> float:
    """The mean count of a query's keys, out of `steps`. A stream is long, and fills its window."""
    if streams and band.before is not None:
        return band.before + 1
    reaches = [steps - 1 if limit is None else min(limit, steps - 1) for limit in band]
    return 1 + sum(reach - reach * (reach + 1) / (2 * steps) for reach in reaches)


def seconds(profile: Profile, width: int, heads: int, keys: float, queries: float) -> float:
    """The time of one call. `width` counts the features of all heads, in values as in keys."""
    products = 2 * profile.product(Form(), width, round(keys), queries)
    return _IN_FLOATS * products + queries * profile.activation(round(heads * keys))


def _of_multi_head(layer: Layer, node: Node) -> Band:
    window = multi_head.config(layer)["sliding_window"]
    band = Band(window - 1, window - 1) if window else Band()
    return band & CAUSAL if multi_head.arguments(node).get("use_causal_mask") is True else band
