"""Turns the stages of a structure, which hold tensors, into those of a program."""

import numpy as np

from compressproj.program.matrices import (
    Codebook,
    Multiplication,
    Pattern,
    Selection,
    Stages,
    StoredMatrix,
    transposition,
)
from compressproj.structures.matrices import Held
from compressproj.structures.stages import DenseStage, DiagonalStage, PermutationStage, SharedStage
from compressproj.structures.stages.base import Stage
from compressproj.structures.stages.codebook import CodebookStage
from compressproj.structures.stages.sparse import SparseStage


def stages_of(frozen: Held) -> Stages:
    """A structure that has no stages, or a kind of stage of its own, is written in full."""
    converted = [_converted(stage) for stage in frozen.stages()]
    if not converted or None in converted:
        return Stages.dense(frozen.dense())
    return Stages(frozen.shape.inputs, tuple(item for items in converted for item in items or ()))


def _converted(stage: Stage) -> list[Multiplication | Selection] | None:
    if isinstance(stage, PermutationStage):
        return [transposition(stage.axes, stage.order)]
    if isinstance(stage, SharedStage):
        shared = Multiplication(StoredMatrix.dense(np.asarray(stage.joined().matrix)))
        if stage.stride == 1:
            return [shared]
        before = transposition((stage.runs, shared.matrix.inputs, stage.stride), (0, 2, 1))
        after = transposition((stage.runs, stage.stride, shared.matrix.outputs), (0, 2, 1))
        return [before, shared, after]
    matrix = _stored(stage)
    return [Multiplication(matrix)] if matrix else None


def _stored(stage: Stage) -> StoredMatrix | None:
    if isinstance(stage, DenseStage):
        return StoredMatrix.dense(np.asarray(stage.matrix))
    if isinstance(stage, DiagonalStage):
        blocks = np.asarray(stage.blocks, np.float32)
        return StoredMatrix(*stage.sizes, blocks, stage.groups, len(blocks))
    if isinstance(stage, SparseStage):
        weights: np.ndarray | Codebook = np.asarray(stage.values, np.float32)
        kept = stage.block_rows, stage.starts
    elif isinstance(stage, CodebookStage):
        entries = np.asarray(stage.codebook, np.float32).reshape(stage.codebook.shape[0], -1)
        scales = None if stage.scales is None else np.asarray(stage.scales, np.float32)
        weights = Codebook(entries, np.asarray(stage.codes), scales)
        if stage.kept is None:
            return StoredMatrix(*stage.sizes, weights)
        kept = stage.kept
    else:
        return None
    pattern = Pattern(stage.grid.block, np.diff(kept[1]), np.asarray(kept[0], np.int64))
    return StoredMatrix(*stage.sizes, weights, stage.grid.groups, pattern=pattern)
