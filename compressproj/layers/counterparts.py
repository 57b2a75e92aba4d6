"""Finds the layer of ours that can stand in for one of Keras'."""

import keras

from compressproj import plugins
from compressproj.layers.base import StructuredLayer


def find(layer: keras.layers.Layer) -> type[StructuredLayer] | None:
    kinds = plugins.subclasses(StructuredLayer)
    return next((k for k in kinds if "stands_for" in vars(k) and k.stands_for(layer)), None)
