"""Lets a model be loaded that shares a layer with a model inside it. Keras 3 only runs those."""

from collections.abc import Mapping
from typing import Any

import keras

from compressproj.compat import symbolic
from compressproj.importers.tf_keras.layers.functions import register


@register
class Functional(keras.Model):
    """A functional model. Keras gives it that base class once it is made from tensors."""

    def get_config(self) -> dict[str, Any]:
        """Describes the model twice, so that each shared layer is marked as such.

        Keras marks a layer on meeting it again, and by then the layer's first config is a copy.
        """
        super().get_config()
        return super().get_config()

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Mapping[str, Any] | None = None
    ) -> keras.Model:
        """Renumbers the calls of shared layers, and then loads the model.

        A config counts a layer's calls in this graph alone, but Keras reads those numbers as
        counting all of the layer's calls.
        """
        shared = {  # Keras will find these very layers again.
            described["name"]: keras.saving.deserialize_keras_object(described, custom_objects)
            for described in config["layers"]
            if "shared_object_id" in described and described["inbound_nodes"]
        }
        earlier = {name: symbolic.call_count(layer) for name, layer in shared.items()}
        layers = [
            described | {"inbound_nodes": _shifted(described["inbound_nodes"], earlier)}
            for described in config["layers"]
        ]
        changed = {"layers": layers, "output_layers": _shifted(config["output_layers"], earlier)}
        return super().from_config(config | changed, custom_objects)


def _shifted(nest: Any, earlier: dict[str, int]) -> Any:
    """Adds a layer's `earlier` calls to each reference to one of its tensors in a config.

    A reference names a layer, one of its calls, and one of that call's results.
    """
    match nest:
        case [str(layer), int(call), int(result)]:
            return [layer, call + earlier.get(layer, 0), result]
        case dict():
            return {key: _shifted(value, earlier) for key, value in nest.items()}
        case list() | tuple():
            return type(nest)(_shifted(item, earlier) for item in nest)
    return nest
