"""Keras 3 layers that own the variables of structured matrices."""

from compressproj.layers.base import StructuredLayer
from compressproj.layers.convolution import Convolution
from compressproj.layers.einsum_projection import EinsumProjection
from compressproj.layers.embedding import EmbeddingLayer
from compressproj.layers.projection import ProjectionLayer

__all__ = [
    "Convolution",
    "EinsumProjection",
    "EmbeddingLayer",
    "ProjectionLayer",
    "StructuredLayer",
]
