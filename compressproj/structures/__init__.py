"""One file a structure; `base.py` is the interface."""

from compressproj.structures.base import Structure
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
    "Dense",
    "HandOver",
    "InputOutput",
    "LowRank",
    "MixedBlock",
    "Monarch",
    "Pruned",
    "Structure",
]
