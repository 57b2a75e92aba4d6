"""Computes once what follows from the positions alone, such as the sines of each rotary layer."""

import dataclasses
from collections.abc import Hashable

from compressproj.program import operations as op
from compressproj.program.operations import Operation, Value
from compressproj.program.program import Program


def shared_positions(program: Program) -> Program:
    """Readers of such a value get the first that is equal to it. The others are then not needed."""
    lengths = sources_of_lengths(program)
    formulas: dict[Value, Hashable] = {}  # Values with equal formulas are equal.
    firsts: dict[Hashable, Value] = {}
    operations = []
    for operation in program.operations:
        inputs = [firsts.get(formulas.get(x), x) for x in operation.inputs]
        operations.append(dataclasses.replace(operation, inputs=inputs))
        if isinstance(operation, op.Positions):
            formula: Hashable = (operation.rates.tobytes(), lengths[inputs[0]])
        elif all(x in formulas for x in inputs) and (own := _fields(operation)) is not None:
            formula = (operation.KIND, own, *(formulas[x] for x in inputs))
        else:
            continue
        formulas[operation.results[0]] = formula
        if operation.results[0].sequence:
            firsts.setdefault(formula, operation.results[0])
    return dataclasses.replace(program, operations=operations)


def _fields(operation: Operation) -> Hashable | None:
    match operation:
        case (
            op.Constant(row=array) | op.Gather(selection=(array,)) | op.Assemble(selection=(array,))
        ):
            return array.dtype, array.tobytes()
        case op.Unary() | op.Binary():
            return repr(operation.function)  # As text, -0.0 differs from 0.0.
        case op.Concatenate():
            return ()
    return None


def sources_of_lengths(program: Program) -> dict[Value, Value]:
    """For each value, the earliest one that surely has as many steps."""
    sources = {port.value: port.value for port in program.inputs}
    for operation in program.operations:
        inputs = operation.inputs[:1] if isinstance(operation, op.Attention) else operation.inputs
        found = {sources[x] for x in inputs if x.sequence}
        is_kept = operation.keeps_length and len(found) == 1
        for y in operation.results:
            sources[y] = next(iter(found)) if is_kept and y.sequence else y
    return sources
