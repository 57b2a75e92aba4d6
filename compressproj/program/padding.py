"""Keras gives a query without keys the mean of all values, which no stream can know.

A program computes that mean. Where it only reaches the outputs at padded steps, `without_means`
leaves it out, so that the program can stream.
"""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from compressproj.program import operations as op
from compressproj.program import reductions
from compressproj.program.attention import Band, Scoring, attended
from compressproj.program.builder import Shortcut, Tensor, combine, where, zero_beside
from compressproj.program.operations import Operation, Value
from compressproj.program.program import Program


def attended_or_mean(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_mask: Tensor | None,
    key_mask: Tensor | None,
    scoring: Scoring,
) -> Tensor:
    """`attended`, but a padded query and one without keys get the mean. The masks hold 0 and 1."""
    builder = query.builder
    aligned = builder.clock(query.value) is builder.clock(key.value)
    may_outrun_keys = not aligned and scoring.band.before is not None
    if not aligned and builder.for_stream and (key_mask or may_outrun_keys):
        # A stream has as many keys as queries. This sum refuses a whole call that has not.
        ones = (zero_beside(query) + zero_beside(key) + 1).shaped()
        key_mask, aligned, may_outrun_keys = key_mask and key_mask * ones, True, False
        query = query if key_mask else query * ones.shaped(1, 1)
    plain = attended(query, key, value, key_mask, scoring)
    has_keys = (
        _has_keys(query, key, key_mask, scoring.band) if key_mask or may_outrun_keys else None
    )
    if (answered := _product(query_mask, has_keys)) is None:
        return plain
    heads = np.arange(query.features[0]) // (query.features[0] // value.features[0])
    mean = reductions.reduced(value, "mean", 1).gathered(value.numbered()[heads])
    exact = where(answered.shaped(1, 1), plain, mean.shaped(1, *mean.features))
    if aligned and (real := _product(query_mask, key_mask)):  # A real step sees at least itself.
        builder.shortcuts[exact.value] = Shortcut(plain.value, real.value)
    return exact


def _product(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first * second if first and second else first or second


def _has_keys(query: Tensor, key: Tensor, key_mask: Tensor | None, band: Band) -> Tensor:
    zero = zero_beside(query).shaped()
    if key_mask and band == Band():
        return zero + reductions.reduced(key_mask, "max", 1, keepdims=True)
    ones = (zero_beside(key) + 1).shaped(1, 1)
    seen = attended(zero.shaped(1, 1), ones, ones, key_mask, Scoring(1.0, band))
    return combine("not_equal", seen.shaped(), 0.0)


class Shortened(NamedTuple):
    """A program without the means.

    Each of its outputs is as before at the steps where all of that output's `real` flags are set.
    If the means would be missed at other steps too, `reader` names the operation that reads them.
    """

    program: Program
    real: list[list[Value]]
    reader: str | None


def without_means(program: Program, shortcuts: Mapping[Value, Shortcut]) -> Shortened:
    conditions = _Conditions(program)
    # A value is right where all its flags are set. A name among them says that it may be wrong.
    needs: dict[Value, frozenset[Value | str]] = {}
    operations = []

    def short(value: Value) -> Value:
        return shortcuts[value].plain if value in shortcuts else value

    def left(value: Value, mask: Value | None) -> frozenset[Value | str]:
        """What `value` needs, once the steps that `mask` hides are ignored."""
        hidden = conditions.of(mask) if mask and not needs.get(mask) else frozenset()
        own = needs.get(value, frozenset())
        return frozenset(x for x in own if isinstance(x, str) or not conditions.of(x) <= hidden)

    for operation in program.operations:
        kept, mixed = _reads(operation)
        found = frozenset().union(*(left(*pair) for pair in kept))
        if exposed := frozenset().union(*(left(*pair) for pair in mixed)):
            found |= {x for x in exposed if isinstance(x, str)} or {operation.name}
        for y in operation.results:
            own = shortcuts.get(y)
            needs[y] = (
                needs[own.plain] | needs.get(own.real, frozenset()) | {own.real} if own else found
            )
        operations.append(dataclasses.replace(operation, inputs=list(map(short, operation.inputs))))
    at_outputs = [needs.get(port.value, frozenset()) for port in program.outputs]
    outputs = [port._replace(value=short(port.value)) for port in program.outputs]
    return Shortened(
        Program(program.inputs, operations, outputs),
        [[x for x in each if isinstance(x, Value)] for each in at_outputs],
        min((x for each in at_outputs for x in each if isinstance(x, str)), default=None),
    )


_Reads = list[tuple[Value, Value | None]]  # Each input, with any mask under which it is read.


def _reads(operation: Operation) -> tuple[_Reads, _Reads]:
    """The inputs that reach only their own step, and those that reach other steps too."""
    inputs = operation.inputs
    unmasked: _Reads = [(x, None) for x in inputs]
    match operation:
        case op.Positions() | op.Constant():
            return [], []
        case op.Binary(function="keep"):
            return [(inputs[0], inputs[1]), (inputs[1], None)], []
        case op.Binary(function="multiply"):
            return [(inputs[0], inputs[1]), (inputs[1], inputs[0])], []
        case op.Attention() if len(inputs) == 4:
            return unmasked[:1], [(x, inputs[3]) for x in inputs[1:]]
        case op.Attention():
            return unmasked[:1], unmasked[1:]
        case op.Recurrent(masked=True):
            return [], [(inputs[0], inputs[1]), *unmasked[1:]]
        case op.Window(taps=1, stride=1, before=0, after=0):
            return unmasked, []
    return (unmasked, []) if isinstance(operation, op.BY_STEP) else ([], unmasked)


class _Conditions:
    """Says what it takes for a value not to be 0, in terms that equal computations share."""

    def __init__(self, program: Program) -> None:
        self._numbers: dict[Value, float] = {}  # the constants of one feature
        self._flags = {p.value for p in program.inputs if p.dtype == "bool"}  # They hold 0 or 1.
        self._first: dict[Value, Hashable] = {}  # the first value that is computed in the same way
        self._known: dict[Value, frozenset[Hashable]] = {}
        formulas: dict[Hashable, Value] = {}
        for operation in program.operations:
            inputs, y = operation.inputs, operation.results[0]
            formula: Hashable
            if isinstance(operation, op.Constant) and y.width == 1:
                self._first[y] = self._numbers[y] = operation.row.item()
            elif isinstance(operation, op.Unary | op.Binary):
                formula = operation.function, *(self._first.get(x, x) for x in inputs)
                self._first[y] = formulas.setdefault(formula, y)
            elif isinstance(operation, op.Reduce) and inputs[0] in self._flags:
                formula = operation.form, operation.count, operation.inner, self.of(inputs[0])
                self._first[y] = formulas.setdefault(formula, y)
            if self._makes_flags(operation):
                self._flags.add(y)
            if parts := self._parts(operation):
                self._known[y] = frozenset().union(*map(self.of, parts))

    def of(self, value: Value) -> frozenset[Hashable]:
        """`value` is not 0 exactly where all of these hold."""
        return self._known.get(value) or frozenset([self._first.get(value, value)])

    def _parts(self, operation: Operation) -> list[Value]:
        """The inputs that must all be other than 0 for the result to be so, if that is enough."""
        inputs = operation.inputs
        of_flags = self._flags.issuperset(inputs)
        match operation:
            case op.Binary(function="not_equal") if self._numbers.get(inputs[1]) == 0:
                return inputs[:1]
            case op.Binary(function="multiply" | "keep"):
                return inputs
            case op.Binary(function="minimum") | op.Unary(function=("truncate", _, _)) if of_flags:
                return inputs
            case op.Binary(function="maximum") if of_flags:
                return inputs if self.of(inputs[0]) == self.of(inputs[1]) else []
            case op.Gather() if inputs[0].width == 1:
                return inputs
        return []

    def _makes_flags(self, operation: Operation) -> bool:
        match operation:
            case op.Binary(function="equal" | "not_equal" | "less" | "less_equal"):
                return True
            case (
                op.Binary(function="minimum" | "maximum" | "multiply")
                | op.Reduce(form="min" | "max")
                | op.Unary(function=("truncate", _, _))
                | op.Gather()
            ):
                return self._flags.issuperset(operation.inputs)
        return False
