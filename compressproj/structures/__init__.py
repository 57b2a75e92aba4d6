"""One file a structure; `base.py` is the interface."""

from compressproj.core.shapes import Shape
from compressproj.core.theta import Draw, Variable
from compressproj.structures.base import Cost, Structure
from compressproj.structures.block_diagonal import BlockDiagonal
from compressproj.structures.block_sparse import BlockSparse
from compressproj.structures.clustered import Clustered
from compressproj.structures.dense import Dense
from compressproj.structures.input_output import InputOutput
from compressproj.structures.low_rank import HandOver, LowRank
from compressproj.structures.mixed_block import MixedBlock
from compressproj.structures.monarch import Monarch
from compressproj.structures.pruned import Pruned

__all__ = [
    "BlockDiagonal",
    "BlockSparse",
    "Clustered",
    "Cost",
    "Dense",
    "Draw",
    "HandOver",
    "InputOutput",
    "LowRank",
    "MixedBlock",
    "Monarch",
    "Pruned",
    "Shape",
    "Structure",
    "Variable",
]
