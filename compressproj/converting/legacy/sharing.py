"""Models that share a layer with a model inside them. Keras 3 runs those, but cannot load them."""

import collections
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.models import functional

from compressproj.converting.legacy.functions import register
from compressproj.converting.legacy.old import Old, all_layers, is_graph, nodes


def graphs_that_share(model: Old) -> set[int]:
    """The `id` of each graph that has a layer in common with another, and then of `model` too."""
    parts = {id(g): set(map(id, _parts(g))) for g in all_layers(model) if is_graph(g)}
    users = collections.Counter(part for own in parts.values() for part in own)
    sharing = {graph for graph, own in parts.items() if any(users[part] > 1 for part in own)}
    return sharing | {id(model)} if sharing else sharing


def _parts(graph: Old) -> Iterator[Old]:
    """The layers that the graph itself calls, with those inside them, down to other graphs."""
    pending = [node.layer for node in nodes(graph)]
    while pending:
        yield (layer := pending.pop())
        if not is_graph(layer):
            pending += layer._flatten_layers(recursive=False, include_self=False)


@register
class Functional(functional.Functional):
    def get_config(self) -> dict[str, Any]:
        """Keras marks a layer as shared on meeting it again, when the first config is a copy."""
        super().get_config()
        return super().get_config()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        """A config counts a layer's calls in this graph, but Keras reads that as all its calls."""
        shared = {  # Keras will find these very layers again.
            described["name"]: keras.saving.deserialize_keras_object(described, custom_objects)
            for described in config["layers"]
            if "shared_object_id" in described and described["inbound_nodes"]
        }
        earlier = {name: len(layer._inbound_nodes) for name, layer in shared.items()}
        layers = [
            described | {"inbound_nodes": _shifted(described["inbound_nodes"], earlier)}
            for described in config["layers"]
        ]
        changed = {"layers": layers, "output_layers": _shifted(config["output_layers"], earlier)}
        return super().from_config(config | changed, custom_objects)


def _shifted(nest: Any, earlier: dict[str, int]) -> Any:
    """A tensor is named by a layer, one of its calls, and one of that call's results."""
    match nest:
        case [str(layer), int(call), int(result)]:
            return [layer, call + earlier.get(layer, 0), result]
        case dict():
            return {key: _shifted(value, earlier) for key, value in nest.items()}
        case list() | tuple():
            return type(nest)(_shifted(item, earlier) for item in nest)
    return nest
