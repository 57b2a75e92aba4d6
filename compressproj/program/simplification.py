"""Makes a program shorter and quicker, with the same results but for rounding."""

import collections
import dataclasses

import numpy as np

from compressproj.program import operations as op
from compressproj.program.matrices import Codebook, Selection, StoredMatrix
from compressproj.program.merging import merged_projections, read_in_place
from compressproj.program.operations import LINEAR, Operation, Program, Value
from compressproj.program.sharing import shared_positions


def simplified(program: Program, fold_tables: bool) -> Program:
    """Drops what no output needs, and fuses each operation into the one before it where it can.

    With `fold_tables`, a small embedding is multiplied into the matrix that reads it.
    """
    program = _fused(_needed(program), fold_tables=False)
    program = merged_projections(_needed(_fused(_needed(program), fold_tables)))
    return _needed(shared_positions(read_in_place(_fused(program, fold_tables=False))))


def _needed(program: Program) -> Program:
    wanted, kept = {port.value for port in program.outputs}, []
    for operation in reversed(program.operations):
        if not wanted.isdisjoint(operation.results):
            wanted.update(operation.inputs)
            kept.append(operation)
    return dataclasses.replace(program, operations=kept[::-1])


def _fused(program: Program, fold_tables: bool) -> Program:
    """A fused operation takes the place of the second of its two. The first is then not needed."""
    readers = collections.Counter(value for each in program.operations for value in each.inputs)
    readers.update(port.value for port in program.outputs)
    makers: dict[Value, Operation] = {}
    operations = []
    for operation in program.operations:
        sources = [makers.get(value) for value in operation.inputs]
        if isinstance(operation, op.Binary) and operation.function in ("add", "multiply"):
            sources.sort(key=lambda source: isinstance(source, op.Constant))
        first = sources[0] if sources else None
        fused: Operation | None = None
        only_reader = first is not None and readers[first.results[0]] == 1
        if isinstance(first, op.Lookup) and isinstance(operation, op.Multiply) and fold_tables:
            fused = _folded_table(first, operation, only_reader)
        elif isinstance(first, op.Multiply) and first.function == LINEAR and only_reader:
            fused = _after_product(first, operation, sources[-1])
        elif type(first) is op.Window and isinstance(operation, op.Window):
            fused = _padded_window(first, operation)
        elif isinstance(first, op.Gather) and isinstance(operation, op.Gather):
            features = first.selection.features[operation.selection.features]
            fused = dataclasses.replace(operation, selection=Selection(features))
        if fused and first:
            operation = dataclasses.replace(fused, inputs=first.inputs, results=operation.results)
        makers.update(dict.fromkeys(operation.results, operation))
        operations.append(operation)
    return dataclasses.replace(program, operations=operations)


def _after_product(
    product: op.Multiply, after: Operation, second_source: Operation | None
) -> op.Multiply | None:
    """A bias, a scale such as a batch normalisation's, or an activation joins the product."""
    outputs = product.stages.outputs
    scale: np.ndarray | float = 1.0
    shift: np.ndarray | float = 0.0
    if isinstance(after, op.Unary) and after.function.name == "affine":
        scale, shift = after.function.a, after.function.b
    elif isinstance(after, op.Unary):
        return dataclasses.replace(product, function=after.function)
    elif isinstance(after, op.Binary) and isinstance(second_source, op.Constant):
        row = second_source.row
        fits = len(row) == outputs and after.results[0].width == product.results[0].width
        if not fits or after.function not in ("add", "multiply"):
            return None
        scale, shift = (1.0, row) if after.function == "add" else (row, 0.0)
    else:
        return None
    stages, scales = product.stages, np.broadcast_to(np.float32(scale), outputs)
    if (scales != 1).any():
        last = stages.last_matrix()
        if last is None or isinstance(last.weights, Codebook) or not np.isfinite(scales).all():
            return None
        stages = stages.with_last_matrix(last.scaled(scales))
    bias = (product.bias if product.bias.size else 0) * scales + shift
    bias = bias.astype(np.float32) if bias.any() else op.NO_FLOATS
    return dataclasses.replace(product, stages=stages, bias=bias)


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
    if not only_pads or window.same:
        return None
    before, after = window.before + padding.before, window.after + padding.after
    return dataclasses.replace(window, before=before, after=after)
