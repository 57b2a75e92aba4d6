"""Rounds a program's matrices to 8 bits, all or some of them."""

import dataclasses
import hashlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from compressproj.program import file, int8
from compressproj.program import operations as op
from compressproj.program.equalization import equalization
from compressproj.program.matrices import (
    Affine,
    Codebook,
    Multiplication,
    Scales,
    Stages,
    StoredMatrix,
)
from compressproj.program.operations import Operation, Value
from compressproj.program.program import Program
from compressproj.program.ranges import Range, ranges

MOST_INPUTS = 2**17  # The sum of more products might not fit in 32 bits.
_LANE = 4  # A kernel pads an output's weights to this many, and gives it 8 bytes more.
LEAST_SAVING = 1024  # For fewer bytes, rounding the row takes as long as the product in floats.


class Use(NamedTuple):
    """One product of a matrix. Its rows are those of `source` after the stages `before`.

    A table has no source, and nor has a matrix whose rows exist only inside a cell.
    """

    operation: Operation
    source: Value | None
    before: Stages


@dataclasses.dataclass(eq=False)
class Candidate:
    """A matrix of the program, however many products share it, or however many lookups.

    A table counts as transposed. A product that is tied to a table is a candidate of its own, since
    its weights may be scaled, and the table's may not. Unless they are, the file holds them once.
    """

    in_floats: Multiplication
    in_int8: Multiplication | None  # None if int8 cannot hold the matrix.
    uses: list[Use] = dataclasses.field(default_factory=list)
    range: Range = Range.BOUNDED  # The range of the rows that the matrix multiplies.
    may_scale: bool = True  # Whether each input's weights may be scaled.

    @property
    def name(self) -> str:
        return self.uses[0].operation.name

    @property
    def saves(self) -> bool:
        """Whether the matrix is large enough to be smaller and faster in int8."""
        assert self.in_int8
        loses_codes = self.in_int8.matrix.is_dense and not self.in_floats.matrix.is_dense
        if loses_codes and isinstance(self.uses[0].operation, op.Lookup):
            return False
        terms, count = self.in_floats.sizes
        saved = 3 * self.in_floats.matrix.values().size  # Each weight takes one byte, not four.
        scales, equalizing = 4 * count, sum(vector.nbytes for vector in self.in_int8.before or ())
        return terms > _LANE and saved - scales - equalizing >= LEAST_SAVING

    def keep_rounded(self) -> None:
        """For a matrix that was trained with its rounding: the floats are the rounded weights."""
        assert self.in_int8
        self.may_scale = False
        self.in_floats = self.in_floats._replace(matrix=_unscaled(self.in_int8))

    def equalize(self, mean: np.ndarray, deviation: np.ndarray) -> None:
        """Rounds the matrix anew, with inputs of this mean and deviation made alike in size."""
        plain, (terms, count) = self.in_floats, self.in_floats.sizes
        values, sources, _ = _entries(plain)
        weight = int8.largest(values, sources, terms + 1)[:terms].astype(np.float64)
        may_scale = self.may_scale and not isinstance(plain.matrix.weights, Codebook)
        found = equalization(mean, deviation, weight, self.range == Range.RAW, may_scale)
        if found is None:
            return
        centre, factor = found
        if may_scale:
            weights = values / np.append(np.where(factor > 0, factor, 1), 1)[sources]
            plain = plain._replace(matrix=dataclasses.replace(plain.matrix, weights=weights))
        after = None
        if centre.any():
            means = _times(self.in_floats, centre).astype(np.float32)
            after = Affine(means, np.ones(count, np.float32))
        if rounded := _in_int8(plain):
            self.in_int8 = rounded._replace(before=Affine(-centre, factor), after=after)


_Role = tuple[bool, bool]  # whether a matrix is transposed, and whether it is a table


def _role(item: Multiplication, use: Use) -> _Role:
    return item.transposed, isinstance(use.operation, op.Lookup)


class Quantizer:
    """Lists the matrices of a program as `candidates`, and rounds any choice of them."""

    def __init__(self, program: Program) -> None:
        self._program, known = program, ranges(program)
        self._candidate_of: dict[tuple[int, _Role], Candidate] = {}
        by_content: dict[tuple[bytes, _Role], Candidate] = {}

        def note(item: Multiplication, use: Use) -> Multiplication:
            key = hashlib.sha256(file.matrix_bytes(item.matrix)).digest(), _role(item, use)
            if key not in by_content:
                by_content[key] = Candidate(item, _in_int8(item))
            candidate = self._candidate_of[id(item.matrix), _role(item, use)] = by_content[key]
            candidate.uses.append(use)
            candidate.range = max(candidate.range, known[use.source or use.operation.results[0]])
            if isinstance(use.operation, op.Lookup):
                candidate.may_scale = False
            return item

        _with_matrices(program, note)
        self.candidates = list(by_content.values())

    def program(self, chosen: Collection[Candidate]) -> Program:
        """The program with those matrices in int8."""

        def change(item: Multiplication, use: Use) -> Multiplication:
            candidate = self._candidate_of[id(item.matrix), _role(item, use)]
            return (candidate.in_int8 if candidate in chosen else None) or candidate.in_floats

        return _with_matrices(self._program, change)


def twin_product(item: Multiplication, row: np.ndarray) -> np.ndarray:
    """What the runtime must give for one row and a matrix in int8, before any change `after`."""
    assert item.matrix.scales
    row = (row + item.before.shift) * item.before.scale if item.before else row
    largest = np.abs(row).max()
    sums = _times(item, np.rint(row * (np.float32(int8.LARGEST) / largest)))
    return sums * item.matrix.scales.values * (largest / int8.LARGEST)


def _entries(item: Multiplication) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights, with zeros in a block's padding, and the feature that each reads and adds to."""
    matrix = item.matrix
    values, (inputs, outputs) = matrix.values(), matrix.places()
    if matrix.pattern:
        values = np.where((inputs < matrix.inputs) & (outputs < matrix.outputs), values, 0)
    return (values, outputs, inputs) if item.transposed else (values, inputs, outputs)


def _times(item: Multiplication, row: np.ndarray) -> np.ndarray:
    """In float64, and without any scales."""
    (values, sources, targets), count = _entries(item), item.sizes[1]
    terms = values * np.append(row.astype(np.float64), 0)[sources]
    return np.bincount(np.broadcast_to(targets, terms.shape).ravel(), terms.ravel(), count)[:count]


def _in_int8(item: Multiplication) -> Multiplication | None:
    """A codebook stays one, unless it has scales and those are not the product's outputs'."""
    weights, (terms, count) = item.matrix.weights, item.sizes
    floats, _, owners = _entries(item)
    if terms > MOST_INPUTS or not np.isfinite(floats).all():
        return None
    if isinstance(weights, Codebook) and (weights.scales is None or not item.transposed):
        entries, scales = int8.quantized(weights.entries, np.zeros((1, 1), int), 1)
        whole: np.ndarray | Codebook = Codebook(entries, weights.codes)
        scales = scales if weights.scales is None else scales * weights.scales
    else:
        whole, scales = int8.quantized(floats, owners, count + 1)
    own = Scales(scales[:count], item.transposed)
    return item._replace(matrix=dataclasses.replace(item.matrix, weights=whole, scales=own))


def _unscaled(item: Multiplication) -> StoredMatrix:
    """The floats that a matrix in int8 stands for."""
    weights, scales = item.matrix.weights, item.matrix.scales
    assert scales
    if isinstance(weights, Codebook) and len(scales.values) == 1:
        weights = Codebook(weights.entries * scales.values, weights.codes)
    elif isinstance(weights, Codebook):
        weights = Codebook(weights.entries.astype(np.float32), weights.codes, scales.values)
    else:
        values, _, targets = _entries(item)
        weights = values * np.append(scales.values, np.float32(0))[targets]
    return dataclasses.replace(item.matrix, weights=weights, scales=None)


Change = Callable[[Multiplication, Use], Multiplication]


def _with_matrices(program: Program, change: Change) -> Program:
    operations = [_operation_with(operation, change) for operation in program.operations]
    return dataclasses.replace(program, operations=operations)


def _operation_with(operation: Operation, change: Change) -> Operation:
    def changed(stages: Stages, source: Value | None) -> Stages:
        items = [
            change(item, Use(operation, source, Stages(stages.inputs, stages.items[:place])))
            if isinstance(item, Multiplication)
            else item
            for place, item in enumerate(stages.items)
        ]
        return Stages(stages.inputs, tuple(items))

    if isinstance(operation, op.Lookup):
        use = Use(operation, None, Stages(operation.table.inputs))
        table = change(Multiplication(operation.table, True), use).matrix
        return dataclasses.replace(operation, table=table)
    if isinstance(operation, op.Multiply):
        return _with_means_in_bias(operation, changed(operation.stages, operation.inputs[0]))
    if isinstance(operation, op.Recurrent):
        recurrent, second = changed(operation.recurrent, operation.results[0]), operation.second
        cell = dataclasses.replace(
            operation, recurrent=recurrent, second=second and changed(second, None)
        )
        return _with_quick_gates(cell) if any(m.scales for m in recurrent.matrices) else cell
    return operation


def _with_quick_gates(cell: op.Recurrent) -> op.Recurrent:
    """Gates that are right to 1 in 10,000 will do after a product that is right to 1 in 250."""

    def quick(function: op.Function) -> op.Function:
        is_usual = function.name in ("sigmoid", "tanh")
        return op.Function(f"quick_{function.name}") if is_usual else function

    return dataclasses.replace(
        cell, gate=quick(cell.gate), update=quick(cell.update), squash=quick(cell.squash)
    )


def _with_means_in_bias(product: op.Multiply, stages: Stages) -> op.Multiply:
    *others, last = stages.items
    if not isinstance(last, Multiplication) or not last.after:
        return dataclasses.replace(product, stages=stages)
    means = np.resize(last.after.shift, stages.outputs)  # Each run of a row has the same.
    return dataclasses.replace(
        product,
        stages=Stages(stages.inputs, (*others, last._replace(after=None))),
        bias=means + product.bias if product.bias.size else means,
    )
