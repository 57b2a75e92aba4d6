"""The native path: C++ ops and their loader. Imports nothing else of the project."""

from compressproj.kernels.loader import load
from compressproj.kernels.loops import Gates, loop
from compressproj.kernels.losses import cross_entropy
from compressproj.kernels.operands import Operand, block_diagonal, by_gate, dense, masked, sparse
from compressproj.kernels.products import product

__all__ = [
    "Gates",
    "Operand",
    "block_diagonal",
    "by_gate",
    "cross_entropy",
    "dense",
    "load",
    "loop",
    "masked",
    "product",
    "sparse",
]
