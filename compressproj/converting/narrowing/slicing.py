"""Gives a narrowed matrix its structure back, without compressing it a second time."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from compressproj.core.shapes import Shape
from compressproj.pruning.grid import Grid
from compressproj.structures import BlockSparse, Clustered, Dense, LowRank, Structure
from compressproj.structures.block_sparse import blocks_of
from compressproj.structures.fitting import relative_error
from compressproj.structures.matrices import Held
from compressproj.structures.rounded import Rounded

_EXACT = 1e-5  # a relative error


def sliced(old: Held, rows: np.ndarray, columns: np.ndarray, shape: Shape) -> Held:
    """Exactly those rows and columns of a frozen matrix, in the most similar structure that can."""
    if isinstance(old.structure, Rounded):
        new = sliced(old._replace(structure=old.structure.structure), rows, columns, shape)
        return new._replace(structure=dataclasses.replace(old.structure, structure=new.structure))
    whole, flags = old.dense(), old.unpruned()
    matrix, flags = whole[np.ix_(rows, columns)], whole != 0 if flags is None else flags
    unpruned = flags[np.ix_(rows, columns)]
    for structure in _candidates(old, shape, unpruned, flags.sum()):
        with contextlib.suppress(ValueError):  # The structure does not fit the new sizes.
            new = Held.fitted(structure, matrix, shape, unpruned)
            if relative_error(new.dense(), matrix) < _EXACT:
                return new
    return Held.fitted(Dense(), matrix, shape, None)


def _candidates(old: Held, shape: Shape, unpruned: np.ndarray, before: int) -> Iterator[Structure]:
    """`before` is the count of weights that `old` keeps."""

    def covering(height: int, width: int) -> tuple[BlockSparse, int]:
        """The blocks in which a weight is left, and how many weights those store."""
        block = min(height, shape.inputs), min(width, shape.units)
        grid = Grid(shape.inputs, shape.groups, shape.units, block)
        count = int(np.asarray(blocks_of(unpruned, grid)).sum())
        return BlockSparse.keeping(count, grid), count * math.prod(block)

    own = old.structure
    if isinstance(own, BlockSparse):
        # What is left of the old blocks straddles the new ones, which may then store too much.
        height, width = own.block
        for structure, stored in map(covering, (height, 1, height), (width, width, 1)):
            if stored < before:
                yield structure
    elif isinstance(own, LowRank):
        yield LowRank(min(own.rank_of(old.shape), shape.inputs, shape.outputs))
    elif isinstance(own, Clustered) and own.sparsity:
        yield dataclasses.replace(own, sparsity=covering(1, own.width)[0].sparsity)
    else:
        yield own
    if isinstance(own, BlockSparse) or not unpruned.all():
        yield covering(1, 1)[0]
