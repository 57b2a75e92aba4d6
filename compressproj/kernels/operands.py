"""Matrices as the ops read them. `runtime/src/base/matrix.h` draws the same three layouts."""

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
    index: tf.Tensor  # The grid rows of a sparse matrix, or the mask of a masked one.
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


def by_gate(operand: Operand) -> list[Operand]:
    """One matrix for each group of the outputs."""
    layout, values, index, starts = operand
    groups, units = layout.groups, layout.outputs // layout.groups
    gate, columns = layout._replace(outputs=units, groups=1), -(-units // layout.width)
    if layout.kind == _SPARSE:
        ends = starts[::columns]
        counts = ends[1:] - ends[:-1]
        own = [starts[g * columns : (g + 1) * columns + 1] - ends[g] for g in range(groups)]
        parts = (tf.split(tensor, counts, num=groups) for tensor in (values, index))
        return [Operand(gate, *tensors) for tensors in zip(*parts, own, strict=True)]
    masks = [
        _bits(index, g * columns, columns) if layout.kind == _MASKED else index
        for g in range(groups)
    ]
    pairs = zip(tf.split(values, groups, -1), masks, strict=True)
    return [Operand(gate, w, mask, starts) for w, mask in pairs]


def joined(values: list[tf.Tensor], operand: Operand) -> tf.Tensor:
    """From the values of each of `by_gate(operand)` to those of the whole."""
    whole = tf.concat(values, 0 if operand.layout.kind == _SPARSE else -1)
    whole.set_shape(operand.values.shape)
    return whole


def _bits(mask: tf.Tensor, first: int, count: int) -> tf.Tensor:
    """The mask of `count` columns of blocks, from the column `first` on."""
    (word, shift), words = divmod(first, 32), -(-count // 32)
    bits = tf.pad(tf.bitcast(mask, tf.uint32), [(0, 0), (0, 1)])[:, word : word + words + 1]
    moved = tf.bitwise.right_shift(bits[:, :-1], shift)
    if shift:
        moved |= tf.bitwise.left_shift(bits[:, 1:], 32 - shift)
    inside = [2 ** min(32, count - 32 * w) - 1 for w in range(words)]
    return tf.bitcast(moved & tf.constant(inside, tf.uint32), tf.int32)


def _nothing() -> tf.Tensor:
    return tf.constant([], tf.int32)
