"""Rounds a program's matrices to 8 bits, all or some of them."""

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Sequence

import numpy as np

from compressproj.core import int8
from compressproj.shipping.program import file
from compressproj.shipping.program import operations as op
from compressproj.shipping.program.matrices import (
    Codebook,
    Multiplication,
    Scales,
    Stages,
    StoredMatrix,
)
from compressproj.shipping.program.operations import Operation, Program

MOST_INPUTS = 2**17  # The sum of more products might not fit in 32 bits.

# It is given the name of an operation, one of its matrices, and whether that is read by rows: as a
# table, or transposed. It returns the matrix to take that one's place.
Change = Callable[[str, StoredMatrix, bool], StoredMatrix]


@dataclasses.dataclass(eq=False)
class Candidate:
    """A matrix of the program, however many operations share it. `name` is the first of those."""

    name: str
    in_int8: StoredMatrix | None  # It is None if int8 cannot hold the matrix.


class Quantizer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._candidate_of: dict[tuple[int, bool], Candidate] = {}
        by_content: dict[tuple[bytes, bool], Candidate] = {}

        def note(name: str, matrix: StoredMatrix, by_input: bool) -> StoredMatrix:
            key = hashlib.sha256(file.matrix_bytes(matrix)).digest(), by_input
            if key not in by_content:
                by_content[key] = Candidate(name, _in_int8(matrix, by_input))
            self._candidate_of[id(matrix), by_input] = by_content[key]
            return matrix

        _with_matrices(program, note)
        self.candidates = list(by_content.values())

    def program(self, chosen: Collection[Candidate]) -> Program:
        """The program with those matrices in int8."""

        def change(_: str, matrix: StoredMatrix, by_input: bool) -> StoredMatrix:
            candidate = self._candidate_of[id(matrix), by_input]
            return (candidate.in_int8 or matrix) if candidate in chosen else matrix

        return _with_matrices(self._program, change)


def too_lossy(
    candidates: Sequence[Candidate], error: Callable[[Sequence[Candidate]], float], tolerance: float
) -> dict[Candidate, float]:
    """Those whose rounding alone gives an `error` past the tolerance, each with that error.

    The errors of rounding add up. So a group that passes as a whole is not looked into, and a
    large model with few such matrices takes few runs.
    """
    if not candidates or (found := error(candidates)) <= tolerance:
        return {}
    if len(candidates) == 1:
        return {candidates[0]: found}
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    return too_lossy(first, error, tolerance) | too_lossy(second, error, tolerance)


def twin_product(matrix: StoredMatrix, row: np.ndarray) -> np.ndarray:
    """What the runtime must give for one row and an int8 matrix, whose scales say which way."""
    assert matrix.scales
    sources, targets = matrix.places()[:: -1 if matrix.scales.by_input else 1]
    count = matrix.inputs if matrix.scales.by_input else matrix.outputs
    largest, values = np.abs(row).max(), matrix.values()
    whole = np.append(np.rint(row * (np.float32(int8.LARGEST) / largest)), 0).astype(np.float64)
    targets = np.broadcast_to(targets, values.shape).ravel()
    sums = np.bincount(targets, (values * whole[sources]).ravel(), count + 1)[:count]
    return sums * matrix.scales.values * (largest / int8.LARGEST)


def _in_int8(matrix: StoredMatrix, by_input: bool) -> StoredMatrix | None:
    """A codebook stays one, so all its outputs share one scale."""
    weights = matrix.weights
    floats = weights.entries if isinstance(weights, Codebook) else matrix.values()
    terms, count = (matrix.inputs, matrix.outputs)[:: -1 if by_input else 1]
    if terms > MOST_INPUTS or not np.isfinite(floats).all():
        return None
    if isinstance(weights, Codebook):
        entries, scales = int8.quantized(floats, np.zeros((1, 1), int), 1)
        weights = Codebook(entries, weights.codes)
    else:
        inputs, outputs = matrix.places()
        if matrix.pattern:  # What stands in a block's padding must not count towards a scale.
            floats = np.where((inputs < matrix.inputs) & (outputs < matrix.outputs), floats, 0)
        weights, scales = int8.quantized(floats, inputs if by_input else outputs, count + 1)
    return dataclasses.replace(matrix, weights=weights, scales=Scales(scales[:count], by_input))


def _with_matrices(program: Program, change: Change) -> Program:
    operations = [_operation_with(operation, change) for operation in program.operations]
    return dataclasses.replace(program, operations=operations)


def _operation_with(operation: Operation, change: Change) -> Operation:
    def changed(stages: Stages) -> Stages:
        items = [
            item._replace(matrix=change(operation.name, *item))
            if isinstance(item, Multiplication)
            else item
            for item in stages.items
        ]
        return Stages(stages.inputs, tuple(items))

    if isinstance(operation, op.Lookup):
        return dataclasses.replace(operation, table=change(operation.name, operation.table, True))
    if isinstance(operation, op.Multiply):
        return dataclasses.replace(operation, stages=changed(operation.stages))
    if isinstance(operation, op.Recurrent):
        recurrent, second = changed(operation.recurrent), operation.second
        return dataclasses.replace(
            operation, recurrent=recurrent, second=second and changed(second)
        )
    return operation
