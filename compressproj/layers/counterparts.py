"""Finds the layer of ours that can stand in for one of Keras'."""

import keras

from compressproj.core import plugins
from compressproj.layers.base import StructuredLayer


def find(layer: keras.layers.Layer) -> type[StructuredLayer] | None:
    """Of a class and the subclasses that inherit its answer, the class itself."""
    kinds = [kind for kind in plugins.subclasses(StructuredLayer) if kind.stands_for(layer)]
    return min(kinds, key=lambda kind: len(kind.__mro__), default=None)
