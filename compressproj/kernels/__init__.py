"""The native path: C++ ops and their loader."""

from compressproj.kernels.loader import load
from compressproj.kernels.loops import Gates, Norm, loop
from compressproj.kernels.losses import cross_entropy
from compressproj.kernels.operands import (
    Operand,
    block_diagonal,
    by_gate,
    chain,
    dense,
    flat,
    masked,
    permutation,
    shared,
    sparse,
)
from compressproj.kernels.products import convolution, lookup, product

__all__ = [
    "Gates",
    "Norm",
    "Operand",
    "block_diagonal",
    "by_gate",
    "chain",
    "convolution",
    "cross_entropy",
    "dense",
    "flat",
    "load",
    "lookup",
    "loop",
    "masked",
    "permutation",
    "product",
    "shared",
    "sparse",
]
