"""A program's matrices, and the chains of stages that multiply by them."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np


class Pattern(NamedTuple):
    """The blocks kept: how many there are in each column of the grid, and their rows."""

    block: tuple[int, int]
    counts: np.ndarray
    rows: np.ndarray


class Codebook(NamedTuple):
    """Stands for the weights `entries[codes]`. A dense matrix may have `scales` for its outputs."""

    entries: np.ndarray
    codes: np.ndarray
    scales: np.ndarray | None = None


class Scales(NamedTuple):
    """Of int8 weights: one for each output, or one for each input, or a single one for all."""

    values: np.ndarray
    by_input: bool


@dataclasses.dataclass(frozen=True, eq=False)
class StoredMatrix:
    """One matrix of the file, whose outputs are `groups` equal parts.

    With a `pattern`, the weights are `[kept, height, width]`. Without one they are
    `[blocks, inputs / blocks, outputs / blocks]`, the blocks on a diagonal. One block is dense.
    With `scales` the weights are whole numbers, and the matrix is ready to be written to the file.
    """

    inputs: int
    outputs: int
    weights: np.ndarray | Codebook
    groups: int = 1
    blocks: int = 1
    pattern: Pattern | None = None
    scales: Scales | None = None

    @classmethod
    def dense(cls, matrix: np.ndarray) -> "StoredMatrix":
        return cls(matrix.shape[0], matrix.shape[1], np.asarray(matrix, np.float32))

    @property
    def is_dense(self) -> bool:
        return self.pattern is None and self.blocks == 1 and isinstance(self.weights, np.ndarray)

    @property
    def units(self) -> int:
        return self.outputs // self.groups

    @property
    def bytes(self) -> int:
        """Roughly the size of the matrix in the file."""
        if isinstance(self.weights, Codebook):
            return self.weights.entries.nbytes + self.weights.codes.size
        return self.weights.nbytes

    def values(self) -> np.ndarray:
        """The weights in the shape that the class describes, with any codebook looked up."""
        weights = self.weights
        flat = weights.entries[weights.codes] if isinstance(weights, Codebook) else weights
        if isinstance(weights, Codebook) and weights.scales is not None:
            flat = flat.reshape(self.inputs, -1) * weights.scales
        if self.pattern:
            return flat.reshape(len(self.pattern.rows), *self.pattern.block)
        return flat.reshape(self.blocks, self.inputs // self.blocks, -1)

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The input and the output of each of `values`, as arrays that broadcast to those.

        The padding of a partial block gets the input `inputs`, or the output `outputs`.
        """
        if self.pattern is None:
            inputs = np.arange(self.inputs).reshape(self.blocks, -1, 1)
            outputs = np.arange(self.outputs).reshape(self.groups, self.blocks, -1).swapaxes(0, 1)
            return inputs, outputs.reshape(self.blocks, 1, -1)
        (height, width), counts, rows = self.pattern
        columns = np.repeat(np.arange(len(counts)), counts)[:, None, None]
        group, column = np.divmod(columns, len(counts) // self.groups)
        units = column * width + np.arange(width)
        inputs = rows[:, None, None] * height + np.arange(height)[:, None]
        outputs = np.where(units < self.units, group * self.units + units, self.outputs)
        return np.minimum(inputs, self.inputs), outputs

    def in_full(self) -> np.ndarray:
        if self.is_dense:
            return self.values()[0]
        padded = np.zeros((self.inputs + 1, self.outputs + 1), np.float32)
        padded[self.places()] = self.values()
        return padded[:-1, :-1]

    def scaled(self, scales: np.ndarray) -> "StoredMatrix":
        """With each output multiplied by its scale. Any codebook is written out."""
        weights = self.values() * np.append(scales, 0)[self.places()[1]]
        return dataclasses.replace(self, weights=weights.astype(np.float32))

    def outputs_between(self, begin: int, end: int) -> "StoredMatrix | None":
        """The matrix of those outputs alone, or None if it cannot be cut there."""
        if self.is_dense:
            return StoredMatrix.dense(self.in_full()[:, begin:end])
        if isinstance(self.weights, Codebook) or begin % self.units or end % self.units:
            return None
        first, last, pattern = begin // self.units, end // self.units, self.pattern
        if pattern is None:
            run = self.units // self.blocks
            weights = self.values()[:, :, first * run : last * run]
        else:
            counts = pattern.counts.reshape(self.groups, -1)
            kept = np.s_[counts[:first].sum() : counts[:last].sum()]
            weights = self.values()[kept]
            pattern = Pattern(pattern.block, counts[first:last].ravel(), pattern.rows[kept])
        return StoredMatrix(self.inputs, end - begin, weights, last - first, self.blocks, pattern)


class Affine(NamedTuple):
    """(x + shift) * scale, for each feature of a run."""

    shift: np.ndarray
    scale: np.ndarray


class Multiplication(NamedTuple):
    """A stage that multiplies each run of a row that is as long as the matrix's inputs.

    Only a matrix in int8 has a change `before` or `after` its product.
    """

    matrix: StoredMatrix
    transposed: bool = False
    before: Affine | None = None
    after: Affine | None = None

    @property
    def sizes(self) -> tuple[int, int]:
        """The features of a run, before and after."""
        inputs, outputs = self.matrix.inputs, self.matrix.outputs
        return (outputs, inputs) if self.transposed else (inputs, outputs)

    def in_full(self) -> np.ndarray:
        return self.matrix.in_full().T if self.transposed else self.matrix.in_full()


class Selection(NamedTuple):
    """A stage that makes a row of these features of another."""

    features: np.ndarray


@dataclasses.dataclass(frozen=True)
class Stages:
    """A linear map of rows of `inputs` features. Without `items` it is the identity."""

    inputs: int
    items: tuple[Multiplication | Selection, ...] = ()

    @classmethod
    def dense(cls, *matrices: np.ndarray) -> "Stages":
        """The product of those matrices."""
        items = tuple(Multiplication(StoredMatrix.dense(np.asarray(m))) for m in matrices)
        return cls(matrices[0].shape[0], items)

    @property
    def outputs(self) -> int:
        width = self.inputs
        for item in self.items:
            if isinstance(item, Selection):
                width = len(item.features)
            else:
                width = width // item.sizes[0] * item.sizes[1]
        return width

    @property
    def matrices(self) -> list[StoredMatrix]:
        return [item.matrix for item in self.items if isinstance(item, Multiplication)]

    def last_matrix(self) -> StoredMatrix | None:
        """The matrix of the last stage, if that gives the outputs just as they are."""
        last = self.items[-1]
        whole = isinstance(last, Multiplication) and not last.transposed
        return self.matrices[-1] if whole and self.matrices[-1].outputs == self.outputs else None

    def with_last_matrix(self, matrix: StoredMatrix) -> "Stages":
        return Stages(self.inputs, (*self.items[:-1], Multiplication(matrix)))

    def outputs_between(self, begin: int, end: int) -> "Stages":
        """The map to those outputs alone where it can be cut so, and else the whole map."""
        last = self.last_matrix()
        part = last and last.outputs_between(begin, end)
        return self.with_last_matrix(part) if part else self

    def transposed(self) -> "Stages":
        """The transposed map. Each selection must be a permutation, as those of a structure are."""
        items = [
            Selection(np.argsort(item.features))
            if isinstance(item, Selection)
            else Multiplication(item.matrix, not item.transposed)
            for item in self.ungrouped().items
        ]
        return Stages(self.outputs, tuple(reversed(items)))

    def ungrouped(self) -> "Stages":
        """The same map, by matrices of one group."""
        return Stages(self.inputs, tuple(item for each in self.items for item in _ungrouped(each)))

    def times(self, rows: np.ndarray) -> np.ndarray:
        for item in self.items:
            if isinstance(item, Selection):
                rows = rows[:, item.features]
            else:
                matrix = item.in_full()
                rows = (rows.reshape(-1, len(matrix)) @ matrix).reshape(len(rows), -1)
        return rows

    def in_full(self) -> np.ndarray:
        first, *others = self.items
        if isinstance(first, Multiplication) and len(matrix := first.in_full()) == self.inputs:
            return Stages(matrix.shape[1], tuple(others)).times(matrix)
        return self.times(np.eye(self.inputs, dtype=np.float32))


def transposition(axes: tuple[int, ...], order: tuple[int, ...]) -> Selection:
    return Selection(np.arange(math.prod(axes)).reshape(axes).transpose(order).ravel())


def _ungrouped(item: Multiplication | Selection) -> list[Multiplication | Selection]:
    """The stage without groups. In a chain of stages, only a diagonal matrix can have any."""
    if isinstance(item, Selection) or item.matrix.groups == 1:
        return [item]
    matrix = item.matrix
    axes = (matrix.blocks, matrix.groups, matrix.units // matrix.blocks)
    return [Multiplication(dataclasses.replace(matrix, groups=1)), transposition(axes, (1, 0, 2))]
