"""Gives a matrix that was cut, joined or reordered the structure that it had, if that is exact."""

import contextlib
import math
import warnings

import numpy as np

from compressproj.core.shapes import Shape
from compressproj.structures import BlockDiagonal, BlockSparse, Dense, Pruned, Structure
from compressproj.structures.fitting import relative_error
from compressproj.structures.matrices import Held

_ROUNDING = 1e-5  # A fit with a larger relative error is another matrix.
_BLOCK = (4, 16)  # for the zeros that diagonal blocks leave, where they are no longer diagonal


def exactly(
    structure: Structure, matrix: np.ndarray, groups: int, name: str, transposed: bool = False
) -> Held:
    """`matrix` was rearranged from one of the frozen `structure`, and perhaps `transposed`."""
    shape = Shape(matrix.shape[0], matrix.shape[1], groups)
    if not isinstance(structure, BlockSparse):
        with contextlib.suppress(ValueError):  # The structure may not fit the new sizes.
            structure.variables(shape)
            held = Held.fitted(structure, matrix, shape, matrix != 0)
            if not relative_error(held.dense(), matrix) > _ROUNDING:
                return held
    if isinstance(structure, BlockSparse | BlockDiagonal):
        return _without_zeros(structure, matrix, shape, transposed)
    warnings.warn(
        f"{name} does not keep the form {structure} in Keras' layout, and is converted as a dense "
        "matrix; use sizes that its blocks divide, or compress the Keras model again.",
        stacklevel=2,
    )
    return Held.fitted(Dense(), matrix, shape, None)


def scaled(held: Held, gains: np.ndarray, name: str) -> Held | None:
    """The matrix with each column times its gain, or None if the structure may not hold that."""
    if type(held.structure) not in (BlockDiagonal, BlockSparse, Dense):
        return None
    return exactly(held.structure, (held.dense() * gains).astype(np.float32), 1, name)


def block_diagonal(blocks: np.ndarray) -> Held:
    """The matrix that has `[blocks, inputs, outputs]` on its diagonal."""
    count, inputs, outputs = blocks.shape
    matrix = np.zeros((count, inputs, count, outputs), np.float32)
    matrix[range(count), :, range(count)] = blocks
    shape = Shape(count * inputs, count * outputs)
    structure = BlockDiagonal(count) if count > 1 else Dense()
    return Held.fitted(structure, matrix.reshape(shape.inputs, shape.outputs), shape, None)


def transposed_by_head(held: Held, heads: int) -> Held:
    """For a projection into heads, the matrix that takes each head back by its own transpose."""
    blocks = block_diagonal(held.dense().T.reshape(heads, -1, held.shape.inputs))
    if not isinstance(held.structure, BlockSparse | BlockDiagonal):
        return blocks
    return _without_zeros(held.structure, blocks.dense(), blocks.shape, transposed=True)


def _without_zeros(
    structure: BlockSparse | BlockDiagonal, matrix: np.ndarray, shape: Shape, transposed: bool
) -> Held:
    block = _BLOCK
    if isinstance(structure, BlockSparse):
        height, width = structure.block
        block = (width, height) if transposed else (height, width)
    return min((_sparse(matrix, shape, each) for each in _aligned(block)), key=_work)


def _aligned(block: tuple[int, int]) -> list[tuple[int, int]]:
    """A cut may have gone through a row of blocks, which lower blocks then follow better."""
    height, width = block
    return [(lower, width) for lower in range(height, 0, -1) if height % lower == 0]


def _sparse(matrix: np.ndarray, shape: Shape, block: tuple[int, int]) -> Held:
    return Held.fitted(Pruned(0.0, block), matrix, shape, matrix != 0).frozen()


def _work(held: Held) -> int:
    return math.prod(held.theta["values"].shape)
