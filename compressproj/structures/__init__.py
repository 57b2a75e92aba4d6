"""One file a structure; `base.py` is the interface."""

from compressproj.structures.base import Cost, Draw, Shape, Structure, Variable
from compressproj.structures.block_diagonal import BlockDiagonal
from compressproj.structures.block_sparse import BlockSparse
from compressproj.structures.dense import Dense
from compressproj.structures.input_output import InputOutput
from compressproj.structures.pruned import Pruned

__all__ = [
    "BlockDiagonal",
    "BlockSparse",
    "Cost",
    "Dense",
    "Draw",
    "InputOutput",
    "Pruned",
    "Shape",
    "Structure",
    "Variable",
]
