"""Matrices as the ops read them. `runtime/src/base/matrix.h` draws the same layouts."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_DIAGONAL, _SPARSE, _MASKED, _SHARED, _PERMUTATION, _CHAIN = range(6)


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
    stages: tuple[Layout, ...] = ()  # Those of a chain.

    @classmethod
    def parsed(
        cls, fields: Sequence[int], values: tf.Tensor, index: tf.Tensor, starts: tf.Tensor
    ) -> "Operand":
        """The inverse of `fields` and `tensors`."""
        size = len(Layout._fields)
        layout, *stages = (Layout(*fields[i : i + size]) for i in range(0, len(fields), size))
        return cls(layout, values, index, starts, tuple(stages))

    @property
    def fields(self) -> list[int]:
        """The layout as an op's attribute holds it."""
        return list(itertools.chain(self.layout, *self.stages))

    @property
    def tensors(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return self.values, self.index, self.starts

    @property
    def has_gates(self) -> bool:
        """Whether `by_gate` can cut it."""
        return self.layout.kind in (_DIAGONAL, _SPARSE, _MASKED)


def dense(w: tf.Tensor, groups: int = 1) -> Operand:
    return Operand(Layout(_DIAGONAL, w.shape[0], w.shape[1], groups), w, _nothing(), _nothing())


def flat(values: tf.Tensor) -> Operand:
    """A tensor of any shape, as a matrix whose outputs are its last axis."""
    outputs = values.shape[-1] if values.shape.rank else 1
    layout = Layout(_DIAGONAL, values.shape.num_elements() // outputs, outputs)
    return Operand(layout, values, _nothing(), _nothing())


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
    rows, starts = tf.convert_to_tensor(rows), tf.cast(starts, tf.int32)
    # A cast copies, which takes longer than a product of one row.
    rows = (tf.bitcast if rows.dtype == tf.uint32 else tf.cast)(rows, tf.int32)
    return Operand(Layout(_SPARSE, *sizes, 1, *block), values, rows, starts)


def masked(w: tf.Tensor, mask: tf.Tensor, groups: int, block: tuple[int, int]) -> Operand:
    (inputs, outputs), mask = w.shape, tf.cast(mask, tf.int32)
    return Operand(Layout(_MASKED, inputs, outputs, groups, 1, *block), w, mask, _nothing())


def shared(matrix: tf.Tensor, runs: int, stride: int) -> Operand:
    inputs, outputs = (runs * stride * size for size in matrix.shape)
    layout = Layout(_SHARED, inputs, outputs, blocks=runs, width=stride)
    return Operand(layout, matrix, _nothing(), _nothing())


def permutation(sources: np.ndarray, width: int) -> Operand:
    """Span i of the outputs is span `sources[i]` of the inputs. A span has `width` features."""
    layout = Layout(_PERMUTATION, sources.size * width, sources.size * width, width=width)
    return Operand(layout, tf.zeros([0]), tf.constant(sources, tf.int32), _nothing())


def chain(stages: Sequence[Operand], groups: int) -> Operand | None:
    """The product of the stages, for the native loop. None if one is sparse or masked."""
    layouts = tuple(stage.layout for stage in stages)
    if any(layout.kind not in (_DIAGONAL, _SHARED, _PERMUTATION) for layout in layouts):
        return None
    whole = Layout(_CHAIN, layouts[0].inputs, layouts[-1].outputs, groups, len(layouts))
    values = tf.concat([tf.reshape(stage.values, [-1]) for stage in stages], 0)
    return Operand(whole, values, tf.concat([s.index for s in stages], 0), _nothing(), layouts)


def by_stage(operand: Operand) -> list[Operand]:
    """The stages of a chain, with flat values."""
    counts = [_counts(layout) for layout in operand.stages]
    values = tf.split(operand.values, [values for values, _ in counts])
    indices = tf.split(operand.index, [indices for _, indices in counts])
    return [
        Operand(*each, operand.starts) for each in zip(operand.stages, values, indices, strict=True)
    ]


def _counts(stage: Layout) -> tuple[int, int]:
    """The numbers of a stage's values and of its indices."""
    if stage.kind == _PERMUTATION:
        return 0, stage.outputs // stage.width
    repeats = (stage.blocks * stage.width) ** 2 if stage.kind == _SHARED else stage.blocks
    return stage.inputs * stage.outputs // repeats, 0


def by_gate(operand: Operand) -> list[Operand]:
    """One matrix for each group of the outputs."""
    layout, (values, index, starts) = operand.layout, operand.tensors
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
