"""Cuts a matrix on `[x, h]` into the one that multiplies x and the one that multiplies h."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from compressproj.pruning import masks
from compressproj.structures.stages.base import Chain
from compressproj.structures.stages.blend import BlendStage
from compressproj.structures.stages.codebook import CodebookStage
from compressproj.structures.stages.dense import DenseStage, SharedStage
from compressproj.structures.stages.sparse import MaskedStage, SparseStage


def cut(chain: Chain, count: int) -> tuple[Chain, Chain]:
    """The chains of the first `count` rows of the matrix, and of its other rows."""
    first, rest = chain[0], chain[1:]
    counts = (count, first.sizes[0] - count)
    if isinstance(first, CodebookStage):
        return cut((first.looked_up(), *rest), count)
    if isinstance(first, BlendStage):
        return cut((DenseStage(first.rows(tf.range(sum(counts)))), *rest), count)
    if isinstance(first, SparseStage):  # How many blocks each part keeps is not known beforehand.
        masked = MaskedStage(first.grid, first.matrix(), masks.pack(first.numbers() >= 0))
        return cut((masked, *rest), count)
    if isinstance(first, DenseStage):
        upper, lower = (DenseStage(part, first.groups) for part in tf.split(first.matrix, counts))
        return (upper, *rest), (lower, *rest)
    if isinstance(first, MaskedStage):
        return tuple((part, *rest) for part in _cut_masked(first, counts))  # type: ignore[return-value]
    if isinstance(first, SharedStage) and rest and count % (first.sizes[0] // first.runs) == 0:
        runs = count * first.runs // first.sizes[0]
        before, after = (dataclasses.replace(first, runs=n) for n in (runs, first.runs - runs))
        above, below = cut(rest, before.sizes[1])
        return (before, *above), (after, *below)
    return (_placing(0, counts[0], counts), *chain), (_placing(count, counts[1], counts), *chain)


def _cut_masked(stage: MaskedStage, counts: tuple[int, int]) -> list[MaskedStage]:
    """Where the cut goes through a row of blocks, all blocks are split into lower ones."""
    height, width = stage.grid.block
    lower = math.gcd(height, counts[0])
    rows = np.split(np.arange(0, sum(counts), lower) // height, [counts[0] // lower])
    return [
        MaskedStage(
            dataclasses.replace(stage.grid, inputs=count, block=(lower, width)),
            w,
            tf.gather(stage.mask, own),
        )
        for count, w, own in zip(counts, tf.split(stage.w, counts), rows, strict=True)
    ]


def _placing(first: int, count: int, counts: tuple[int, int]) -> SharedStage:
    """Puts `count` features among zeros, from the place `first` on. It moves them in long runs."""
    stride = math.gcd(*counts)
    matrix = np.eye(count // stride, sum(counts) // stride, first // stride, np.float32)
    return SharedStage(tf.constant(matrix), 1, stride)
