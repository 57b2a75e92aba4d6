"""What a program itself says about the range of each of its values, whatever it is given."""

import enum
import math

from compressproj.program import operations as op
from compressproj.program.operations import Function, Operation, Value
from compressproj.program.program import Program

_SQUASHING = {"sigmoid", "tanh", "hard_sigmoid", "softsign", "sin", "cos", "erf"}
_COMPARING = {"equal", "not_equal", "less", "less_equal"}


class Range(enum.IntEnum):
    BOUNDED = 0  # The program bounds it, as a gate, a table or a normalisation does.
    OPEN = 1  # It grows with the inputs.
    RAW = 2  # No matrix has mixed it yet, so each feature may be in a unit of its own.


def ranges(program: Program) -> dict[Value, Range]:
    found = {p.value: Range.BOUNDED if p.dtype == "bool" else Range.RAW for p in program.inputs}
    found |= dict.fromkeys(_embeddings(program) | _paddings(program), Range.BOUNDED)
    constants = {each.results[0] for each in program.operations if isinstance(each, op.Constant)}
    for operation in program.operations:
        given = [found[value] for value in operation.inputs]
        by_constant = not constants.isdisjoint(operation.inputs[-1:])
        found.update(dict.fromkeys(operation.results, _range(operation, given, by_constant)))
        if isinstance(operation, op.Recurrent):  # An LSTM's c is a sum over time.
            found.update(dict.fromkeys(operation.results[2:], Range.OPEN))
    return found


def _embeddings(program: Program) -> set[Value]:
    """The inputs to which an attention's output is added.

    Those are no readings in units of their own, but what earlier layers of a Transformer have made.
    """
    summed = {port.value: {port.value} for port in program.inputs}  # the inputs in each sum
    attended: set[Value] = set()
    found: set[Value] = set()
    for each in program.operations:
        if isinstance(each, op.Attention) or not attended.isdisjoint(each.inputs):
            attended.update(each.results)
        match each:
            case op.Binary(function="add"):
                summed[each.results[0]] = set().union(*(summed.get(x, ()) for x in each.inputs))
                found |= summed[each.results[0]] if each.results[0] in attended else set()
            case op.Binary(function="keep" | "multiply") | op.Unary(function=("affine", _, _)):
                summed[each.results[0]] = summed.get(each.inputs[0], set())
    return found


def _paddings(program: Program) -> set[Value]:
    """The inputs of one feature from which an attention's mask is made."""
    found: set[Value] = set()
    for each in reversed(program.operations):
        if isinstance(each, op.Attention):
            found.update(each.inputs[3:])
        elif isinstance(each, op.Unary | op.Binary) and each.results[0] in found:
            found.update(each.inputs)
    return found & {port.value for port in program.inputs}


def _range(operation: Operation, given: list[Range], by_constant: bool) -> Range:
    widest = max(given, default=Range.BOUNDED)
    match operation:
        case op.Lookup() | op.Softmax(form="softmax" | "sparsemax"):
            return Range.BOUNDED
        case op.Multiply(function=function):
            return _after(function, min(widest, Range.OPEN))
        case op.Unary(function=function):
            return _after(function, widest)
        case op.Normalize():  # Raw readings would still be of unlike sizes.
            return Range.RAW if widest == Range.RAW else Range.BOUNDED
        case op.Recurrent():
            last = operation.squash if "lstm" in operation.cell else operation.update
            return _after(last, Range.OPEN)
        case op.Binary(function=name) if name in _COMPARING:
            return Range.BOUNDED
        case op.Binary(function="keep"):
            return given[0]
        case op.Binary(function="divide" | "power") if not by_constant:
            return max(widest, Range.OPEN)
        case op.Attention():  # It takes means of its values.
            return given[2]
        case op.Positions(rates=rates):
            return Range.BOUNDED if rates.size else Range.OPEN
        case op.Pool(form="sum") | op.Cumsum():
            return max(widest, Range.OPEN)
    return widest


def _after(function: Function, given: Range) -> Range:
    clips = function.name == "clip" and math.isfinite(function.b - function.a)
    if function.name in _SQUASHING or (clips and given != Range.RAW):
        return Range.BOUNDED
    return max(given, Range.OPEN) if function.name in ("exp", "log") else given
