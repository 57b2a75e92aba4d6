"""Copies a model layer by layer, with some of its layers and variables replaced."""

from keras.layers import Layer

from compressproj.models.converted import ConvertingCopier
from compressproj.models.copier import Replacements


def replaced(model: Layer, replacements: Replacements, *, share: bool = False) -> Layer:
    """An uncompiled copy of `model`. `replacements` are by the `id` of a layer or variable.

    A variable may be replaced by a `Weight`. With `share`, what holds nothing replaced is not
    copied but used in both models.
    """
    return ConvertingCopier(model, replacements, share).copy(model)
