"""Keras 3 layers that own the variables of structured matrices."""

from compressproj.layers.base import StructuredLayer
from compressproj.layers.projection import ProjectionLayer

__all__ = ["ProjectionLayer", "StructuredLayer"]
