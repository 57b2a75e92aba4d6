"""Matrices as the ops read them. `src/layout.h` describes the same three layouts."""

from typing import NamedTuple

import tensorflow as tf

_DIAGONAL, _SPARSE, _MASKED = range(3)


class Layout(NamedTuple):
    kind: int
    inputs: int
    outputs: int
    groups: int = 1
    blocks: int = 1
    height: int = 1
    width: int = 1


class Operand(NamedTuple):
    layout: Layout
    values: tf.Tensor
    index: tf.Tensor  # the rows of a sparse matrix, or the mask of a masked one
    starts: tf.Tensor


def dense(w: tf.Tensor, groups: int = 1) -> Operand:
    return Operand(Layout(_DIAGONAL, w.shape[0], w.shape[1], groups), w, _nothing(), _nothing())


def block_diagonal(blocks: tf.Tensor, groups: int) -> Operand:
    k, inputs, outputs = blocks.shape
    layout = Layout(_DIAGONAL, k * inputs, k * outputs, groups, k)
    return Operand(layout, blocks, _nothing(), _nothing())


def sparse(
    values: tf.Tensor,
    rows: tf.Tensor,
    starts: tf.Tensor,
    sizes: tuple[int, int, int],
    block: tuple[int, int],
) -> Operand:
    """`sizes` are the inputs, outputs and groups."""
    return Operand(Layout(_SPARSE, *sizes, 1, *block), values, rows, starts)


def masked(w: tf.Tensor, mask: tf.Tensor, groups: int, block: tuple[int, int]) -> Operand:
    inputs, outputs = w.shape
    return Operand(Layout(_MASKED, inputs, outputs, groups, 1, *block), w, mask, _nothing())


def _nothing() -> tf.Tensor:
    return tf.constant([], tf.int32)
