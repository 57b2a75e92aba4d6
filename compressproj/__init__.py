"""Compressed projection layers that are really faster and smaller."""

from compressproj import testing
from compressproj.layers import ProjectionLayer
from compressproj.models.compressing import compress, freeze
from compressproj.models.saving import load, save
from compressproj.parsing import parse
from compressproj.pruning.callback import PruningCallback
from compressproj.pruning.schedules import Polynomial
from compressproj.pruning.updates import update
from compressproj.reporting.measuring import report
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
    "compress",
    "freeze",
    "load",
    "parse",
    "report",
    "save",
    "testing",
    "update",
]
