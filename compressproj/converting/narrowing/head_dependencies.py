"""Follows the heads of attention: in Keras' layers, and where a model spells attention out.

Each function gives the units of a node's outputs, or None if it does not know the node.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from compressproj.converting.narrowing import multi_head, passages, resized_layers, sized_operations
from compressproj.converting.narrowing.groups import Features, Group, Heads, keep_whole, pair_up
from compressproj.converting.narrowing.ledger import Ledger
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.layers.attention import Attend
from compressproj.models.nodes import GraphTensor, LayerNode, Node


def through_multi_head(ledger: Ledger, node: LayerNode) -> list[Features] | None:
    """Gives an attention layer a group of its heads. Its inputs and output keep their width."""
    layer, given = node.operation, multi_head.arguments(node)
    parts = multi_head.projections(layer)
    if not all(resized_layers.width(p) and id(p) in ledger.paths for p in parts.values()):
        return None
    path, count = node.path, multi_head.head_count(layer)
    new = Group(count, [path], None if count > 1 else "it has only one head", is_heads=True)
    heads = ledger.attentions.setdefault(id(layer), (layer, new))[1]
    mask: Nest = given.get("attention_mask")
    shape = mask.spec.shape if isinstance(mask, GraphTensor) else np.shape(mask)
    if len(shape) > 3 and any(size != 1 for size in shape[1:-2]):
        keep_whole((heads,), "its attention_mask has an axis for its heads")
    if given.get("return_attention_scores"):
        keep_whole((heads,), "it returns the scores of all its heads")
    stays = f"the attention layer {path} keeps the width of its inputs and its output"
    for x in node.inputs:
        keep_whole(ledger.features(x), stays)
    key = given["value"] if given.get("key") is None else given["key"]
    sources = given | {"gate": given["query"], "key": key}
    shapes = {id(call.operation): tuple(call.inputs[0].spec.shape) for call in node.inner}
    made = {}
    for name, part in parts.items():
        ledger.parts[ledger.paths[id(part)]] = path
        inputs = math.prod(resized_layers.einsum_sizes(part)[0])
        if name == multi_head.OUTPUT:
            reads: Features = (heads.finer(inputs // count, path),)
        elif isinstance(sources[name], GraphTensor):
            reads = ledger.features(sources[name])
        else:  # A model with a fixed batch size may attend to a constant.
            reads = (Group(inputs, obstacle=stays),)
        (made[name],) = ledger.add_dependent(part, shapes[id(part)], reads, []) or ()
        is_shared = name in ("key", "value") and multi_head.shares_one_key_head(layer)
        if name == multi_head.OUTPUT or is_shared:
            keep_whole((made[name],), stays)
        else:
            heads.join(made[name], path, np.arange(made[name].width) * count // made[name].width)
    heads.root.owners = [path]
    output, *scores = nests.leaves(node.outputs, GraphTensor)
    is_flat = output.spec.shape[-1] == made[multi_head.OUTPUT].width
    own = (made[multi_head.OUTPUT],) if is_flat else ledger.features(output)
    return [own, *map(ledger.features, scores)]


def through_heads(ledger: Ledger, node: Node) -> Sequence[Features | Heads] | None:
    """The units of the outputs of a node that reads heads, and treats each of them alone."""
    heads = {x: ledger.heads[x.index] for x in node.inputs if x.index in ledger.heads}
    heads = {x: own for x, own in heads.items() if own.group.width > 1}  # One is broadcast.
    if not heads or any(own.group.root.obstacle for own in heads.values()):
        return None
    first = node.inputs[0]
    if first in heads and heads[first].axis == -2 and (size := first.spec.shape[-1]):
        merged = (heads[first].group.finer(size, node.path),)
        if len(resized_layers.einsum_sizes(node.operation)[0]) == 2:
            return through_einsum(ledger, node, merged)
        if sized_operations.merges_heads(node) and ledger.add_sized(node, merged[0], -1):
            return [merged]
    count = math.gcd(*(own.group.width for own in heads.values()))
    obstacle = f"{node.path} applies its units to all heads"
    if count == 1 or not (axes := _output_axes(ledger, node, heads, count)):
        return None
    for x in node.inputs:
        keep_whole(ledger.features(x), obstacle)
    common = [g.coarser(count, g.width // count, node.path) for g, _ in heads.values()]
    (shared,) = pair_up([(group,) for group in common], node.path)
    made: list[Features | Heads] = []
    for y, axis in zip(nests.leaves(node.outputs, GraphTensor), axes, strict=True):
        if y.spec.shape[axis] is None:
            return None
        group = shared.finer(y.spec.shape[axis] // count, node.path)
        made.append((group,) if axis == -1 else Heads(group, axis))
    return made


def through_sized(ledger: Ledger, node: Node) -> list[Features | Heads] | None:
    """The units of the output of a reshape into heads, or of a slice such as half of a GLU."""
    heads, part = sized_operations.into_heads(node), sized_operations.equal_part(node)
    reads = ledger.features(node.inputs[0]) if heads or part else ()
    if len(reads) != 1 or reads[0].root.obstacle:
        return None
    if part:
        group = reads[0].coarser(len(part), 1, node.path)
        return [(group,)] if ledger.add_sized(node, group, -1) else None
    assert heads
    group = reads[0].coarser(*heads, node.path)
    return [Heads(group, -2)] if ledger.add_sized(node, group, -2) else None


def through_einsum(ledger: Ledger, node: Node, reads: Features) -> list[Features | Heads] | None:
    """The units of the output of an `EinsumDense`. If it makes two axes, they are heads."""
    layer, (_, sizes) = node.operation, resized_layers.einsum_sizes(node.operation)
    made = ledger.add_dependent(layer, tuple(node.inputs[0].spec.shape), reads, [])
    if not made or len(sizes) > 2:
        return None
    return [made if len(sizes) == 1 else Heads(made[0].coarser(sizes[0], sizes[1], node.path), -2)]


def _output_axes(
    ledger: Ledger, node: Node, heads: Mapping[GraphTensor, Heads], count: int
) -> list[int] | None:
    """The axis of each output that holds the heads, if the node can do with fewer of them."""
    layer = node.operation
    if type(layer) is Attend:
        given = multi_head.arguments(node)
        for x in given["query"], given["key"], given["value"]:
            is_followed = isinstance(x, GraphTensor) and x in heads and heads[x].axis == -2
            if not is_followed and not (isinstance(x, GraphTensor) and x.spec.shape[-2] == 1):
                return None
        query = heads.get(given["query"])
        return [-2] if query and ledger.add_sized(node, query.group, -2) else None
    if not passages.can_be_probed(node, -2) and not resized_layers.mixes_units(layer):
        return None
    ledger.keep_sizes(node, f"{node.path} is applied to each head too")
    return passages.axes_of_heads(node, {x: own.axis for x, own in heads.items()}, count)
