"""Makes a program shorter and quicker, with the same results but for rounding."""

import dataclasses

import numpy as np

from compressproj.program import operations as op
from compressproj.program.cropping import uncropped
from compressproj.program.gathering import composed
from compressproj.program.matrices import Codebook, StoredMatrix
from compressproj.program.merging import merged_projections, read_in_place
from compressproj.program.operations import LINEAR, Operation, Value
from compressproj.program.program import Program
from compressproj.program.sharing import shared_positions


def simplified(program: Program, fold_tables: bool) -> Program:
    """Drops what no output needs, and fuses each operation into the one before it where it can.

    With `fold_tables`, a small embedding is multiplied into the matrix that reads it.
    """
    program = _needed(composed(_needed(program)))
    program = _needed(uncropped(_needed(_fused(program, fold_tables=False))))
    program = merged_projections(_needed(_fused(program, fold_tables)))
    return _needed(shared_positions(read_in_place(_fused(composed(program), fold_tables=False))))


def _needed(program: Program) -> Program:
    wanted, kept = {port.value for port in program.outputs}, []
    for operation in reversed(program.operations):
        if not wanted.isdisjoint(operation.results):
            wanted.update(operation.inputs)
            kept.append(operation)
    return dataclasses.replace(program, operations=kept[::-1])


def _fused(program: Program, fold_tables: bool) -> Program:
    """A fused operation takes the place of the second of its two. The first is then not needed."""
    readers = program.readers()
    makers: dict[Value, Operation] = {}
    rows: dict[Value, np.ndarray] = {}  # the constants, and the broadcasts of those
    operations = []
    for operation in program.operations:
        inputs = operation.inputs
        if isinstance(operation, op.Constant):
            rows[operation.results[0]] = operation.row
        elif isinstance(operation, op.Gather) and inputs[0] in rows:
            rows[operation.results[0]] = rows[inputs[0]][operation.selection.features]
        elif isinstance(operation, op.Binary) and operation.function in ("add", "multiply"):
            inputs = sorted(inputs, key=lambda value: value in rows)
        first = makers.get(inputs[0]) if inputs else None
        fused: Operation | None = None
        only_reader = first is not None and readers[first.results[0]] == 1
        if isinstance(first, op.Lookup) and isinstance(operation, op.Multiply) and fold_tables:
            fused = _folded_table(first, operation, only_reader)
        elif isinstance(first, op.Multiply | op.Stencil) and first.function == LINEAR:
            fused = _after_product(first, operation, rows.get(inputs[-1])) if only_reader else None
        elif isinstance(first, op.Normalize) and only_reader:
            fused = _after_normalization(first, operation, rows.get(inputs[-1]))
        elif type(first) is op.Window and isinstance(operation, op.Window):
            fused = _padded_window(first, operation)
        if fused and first:
            operation = dataclasses.replace(fused, inputs=first.inputs, results=operation.results)
        makers.update(dict.fromkeys(operation.results, operation))
        operations.append(operation)
    return dataclasses.replace(program, operations=operations)


def _as_affine(
    after: Operation, row: np.ndarray | None, period: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the shift that `after` gives each run of `period` features, if that is all.

    `row` is its second input, if that is a constant.
    """
    ones, zeros = np.ones(period, np.float32), np.zeros(period, np.float32)
    if isinstance(after, op.Unary) and after.function.name == "affine":
        return ones * after.function.a, zeros + after.function.b
    if not isinstance(after, op.Binary) or after.function not in ("add", "multiply"):
        return None
    if row is None or any(x.width != len(row) for x in after.inputs):
        return None
    if (row.reshape(-1, period) != row[:period]).any():
        return None
    return (ones, row[:period]) if after.function == "add" else (row[:period], zeros)


def _shifted(bias: np.ndarray, scales: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    bias = (bias if bias.size else 0) * scales + shifts
    return bias.astype(np.float32) if bias.any() else op.NO_FLOATS


def _after_product(
    product: op.Multiply | op.Stencil, after: Operation, row: np.ndarray | None
) -> Operation | None:
    """A bias, a scale such as a batch normalisation's, or an activation joins the product."""
    if isinstance(after, op.Unary) and after.function.name != "affine":
        return dataclasses.replace(product, function=after.function)
    period = product.channels if isinstance(product, op.Stencil) else product.stages.outputs
    if not (affine := _as_affine(after, row, period)) or not np.isfinite(affine[0]).all():
        return None
    scales, bias = affine[0], _shifted(product.bias, *affine)
    if isinstance(product, op.Stencil):
        return dataclasses.replace(product, kernel=product.kernel * scales, bias=bias)
    stages = product.stages
    if (scales != 1).any():
        last = stages.last_matrix()
        if last is None or isinstance(last.weights, Codebook):
            return None
        stages = stages.with_last_matrix(last.scaled(scales))
    return dataclasses.replace(product, stages=stages, bias=bias)


def _after_normalization(
    norm: op.Normalize, after: Operation, row: np.ndarray | None
) -> Operation | None:
    if not (affine := _as_affine(after, row, norm.size)) or not np.isfinite(affine[0]).all():
        return None
    gain = (norm.gain if norm.gain.size else 1) * affine[0]
    return dataclasses.replace(norm, gain=gain, bias=_shifted(norm.bias, *affine))


def _folded_table(lookup: op.Lookup, product: op.Multiply, only_reader: bool) -> op.Lookup | None:
    """The table times the product's matrix, if that is no larger than what it replaces."""
    table, stages = lookup.table, product.stages
    gone = [table, *stages.matrices] if only_reader else stages.matrices
    replaced = sum(matrix.bytes for matrix in gone)
    fits = table.outputs == stages.inputs and product.function == LINEAR
    if not fits or 4 * table.inputs * stages.outputs > replaced:
        return None
    rows = stages.times(table.in_full().astype(np.float64))
    rows = rows + product.bias if product.bias.size else rows
    return op.Lookup(StoredMatrix.dense(rows), name=lookup.name)


def _padded_window(padding: op.Window, window: op.Window) -> op.Window | None:
    """Zeros before a convolution make it a causal one, which can stream."""
    only_pads = (padding.taps, padding.stride, padding.same, padding.fill) == (1, 1, False, 0)
    if not only_pads or window.same or window.fill:
        return None
    before, after = window.before + padding.before, window.after + padding.after
    return dataclasses.replace(window, before=before, after=after)
