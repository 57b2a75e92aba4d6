"""The stages that a matrix is a chain of: `x W` is x after each stage in turn.

A stage is data: a kind, some sizes and some tensors. The products, the native loop, the exports and
the count of multiply-adds all read the same chain. The kinds here are those for a user's structure.
"""

from compressproj.structures.stages.dense import DenseStage, DiagonalStage, SharedStage
from compressproj.structures.stages.permutation import PermutationStage

__all__ = ["DenseStage", "DiagonalStage", "PermutationStage", "SharedStage"]
