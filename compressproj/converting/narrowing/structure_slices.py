"""Gives a narrowed matrix its structure back, without compressing it a second time."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
from keras.layers import Layer

from compressproj.converting.calibration.survey import Survey, calibrate
from compressproj.converting.calibration.twin import Twin, places
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.narrow_copy import Narrower
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays
from compressproj.models import copying
from compressproj.models.batches import Batches
from compressproj.pruning.grid import Grid
from compressproj.structures import BlockSparse, Clustered, Dense, LowRank, Structure
from compressproj.structures.block_sparse import blocks_of
from compressproj.structures.fitting import relative_error
from compressproj.structures.matrices import Held
from compressproj.structures.rounded import Rounded

_EXACT = 1e-5  # a relative error


def compressed_as_before(
    narrowed: Layer, narrower: Narrower, widths: Mapping[Group, int], batches: Batches | None
) -> Layer:
    """A copy of `narrowed`, in which the matrices that became dense have their structures again."""
    dense, unpruned, notes = places(narrowed), {}, []
    changes: dict[Layer, dict[str, tuple[Structure, Arrays]]] = {}
    for name, held, (rows, columns) in narrower.slices(widths):
        if held.structure == Dense():
            continue
        (layer, matrix), old = dense[name], held.frozen()
        new = _sliced(old, rows, columns, layer.matrices[matrix].shape)
        changes.setdefault(layer, {})[matrix] = new.structure, dict(new.theta)
        unpruned[name] = new.dense() != 0
        if type(new.structure) is not type(old.structure):
            notes.append(
                f"- {name} becomes {new.structure}, since {old.structure} cannot hold what is left "
                "of it; narrow first, and compress afterwards."
            )
    if not changes:
        return narrowed
    if notes:
        warnings.warn("\n".join(["narrow:", *notes]), stacklevel=3)
    small = copying.replaced(
        narrowed, {id(lr): lr.restructured(own) for lr, own in changes.items()}
    )
    if batches:
        calibrate(small, Survey.of(Twin(narrowed), batches, unpruned), batches, unpruned, unpruned)
    return small


def _sliced(old: Held, rows: np.ndarray, columns: np.ndarray, shape: Shape) -> Held:
    """Exactly those rows and columns of a frozen matrix, in the most similar structure that can."""
    if isinstance(old.structure, Rounded):
        new = _sliced(old._replace(structure=old.structure.structure), rows, columns, shape)
        return new._replace(structure=dataclasses.replace(old.structure, structure=new.structure))
    whole, flags = old.dense(), old.unpruned()
    if flags is None:
        flags = whole != 0
    matrix, unpruned = whole[np.ix_(rows, columns)], flags[np.ix_(rows, columns)]
    for structure in _candidates(old, shape, unpruned, flags.sum()):
        with contextlib.suppress(ValueError):  # The structure does not fit the new sizes.
            new = Held.fitted(structure, matrix, shape, unpruned)
            if relative_error(new.dense(), matrix) < _EXACT:
                return new
    return Held.fitted(Dense(), matrix, shape, None)


def _candidates(old: Held, shape: Shape, unpruned: np.ndarray, before: int) -> Iterator[Structure]:
    """The structures to try, from the most similar down. `before` counts the weights of `old`."""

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
        for block in (height, width), (1, width), (height, 1):
            structure, stored = covering(*block)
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
