"""Compressed projection layers that are really faster and smaller."""

from compressproj import testing
from compressproj.layers import ProjectionLayer
from compressproj.parsing import parse
from compressproj.pruning.schedules import Polynomial
from compressproj.pruning.updates import PruningCallback, update
from compressproj.structures import (
    BlockDiagonal,
    BlockSparse,
    Dense,
    InputOutput,
    Pruned,
    Structure,
)

__all__ = [
    "BlockDiagonal",
    "BlockSparse",
    "Dense",
    "InputOutput",
    "Polynomial",
    "ProjectionLayer",
    "Pruned",
    "PruningCallback",
    "Structure",
    "parse",
    "testing",
    "update",
]
