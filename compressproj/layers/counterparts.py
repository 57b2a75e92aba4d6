"""Counterparts: the layers of ours that can stand in for Keras' own."""

from collections.abc import Sequence

import keras

from compressproj.core import plugins
from compressproj.layers.base import StructuredLayer
from compressproj.layers.options import Config


def find(layer: keras.layers.Layer) -> type[StructuredLayer] | None:
    """The class that stands in for `layer`. Subclasses that inherit that answer do not count."""
    kinds = [kind for kind in plugins.subclasses(StructuredLayer) if kind.stands_for(layer)]
    return min(kinds, key=lambda kind: len(kind.__mro__), default=None)


def shared_config(
    layer: keras.layers.Layer, options: Sequence[str], weights: Sequence[str]
) -> Config:
    """The arguments that a counterpart takes over from `layer`."""
    kinds = ("initializer", "regularizer", "constraint")
    names = [*options, *(f"{weight}_{kind}" for weight in weights for kind in kinds)]
    config = {n: getattr(layer, n) for n in [*names, "name", "trainable", "activity_regularizer"]}
    return config | {"dtype": layer.dtype_policy}
