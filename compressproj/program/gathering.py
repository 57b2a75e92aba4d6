"""Composes gathers and concatenations, so that a rearrangement moves each feature once."""

import dataclasses
from typing import NamedTuple

import numpy as np

from compressproj.program import operations as op
from compressproj.program.matrices import Selection
from compressproj.program.operations import Operation, Value
from compressproj.program.program import Program


class _Table(NamedTuple):
    """A row by the features of some `sources`, which are numbered from 1. A 0 is a zero."""

    sources: list[Value]
    numbers: np.ndarray

    @classmethod
    def whole(cls, *sources: Value) -> "_Table":
        return cls(list(sources), np.arange(sum(x.width for x in sources)) + 1)

    @property
    def cost(self) -> float:
        """Each stretch of neighbouring features is copied at once."""
        return np.count_nonzero(np.diff(self.numbers) != 1) + len(self.numbers) / 16 + 16

    def through(self, parts: list["_Table"]) -> "_Table":
        """The same row, where `parts` say what each source is made of."""
        sources = list(dict.fromkeys(x for part in parts for x in part.sources))
        firsts = dict(zip(sources, np.cumsum([1, *(x.width for x in sources)]), strict=False))
        renumbered = [np.zeros(1, int)]
        for part in parts:
            own = np.concatenate([[0], *(firsts[x] + np.arange(x.width) for x in part.sources)])
            renumbered.append(own[part.numbers])
        return _Table(sources, np.concatenate(renumbered)[self.numbers]).pruned()

    def pruned(self) -> "_Table":
        """Without the sources that are not read. One stays, to give the number of steps."""
        widths = [x.width for x in self.sources]
        owners = np.searchsorted(np.cumsum(widths), self.numbers)
        is_read = np.bincount(owners[self.numbers > 0], minlength=len(widths)) > 0
        is_read[0] |= not is_read.any()
        dropped = np.cumsum(np.where(is_read, 0, widths))[owners] * (self.numbers > 0)
        kept = [x for x, read in zip(self.sources, is_read, strict=True) if read]
        return _Table(kept, self.numbers - dropped)


def composed(program: Program) -> Program:
    """Each rearrangement reads past those before it, unless that makes for more work."""
    tables: dict[Value, _Table] = {}
    same: dict[Value, Value] = {}  # Such a value is a plain copy of another.
    operations = []
    for operation in program.operations:
        inputs = [same.get(x, x) for x in operation.inputs]
        operation = dataclasses.replace(operation, inputs=inputs)
        if table := _table(operation):
            direct = table.through([tables.get(x) or _Table.whole(x) for x in inputs])
            if direct.cost <= table.cost + sum(tables[x].cost for x in inputs if x in tables):
                table = direct
            operation, y = _operation(table, operation), operation.results[0]
            if isinstance(operation, op.Concatenate) and len(operation.inputs) == 1:
                same[y] = operation.inputs[0]
                continue
            tables[y] = table
        operations.append(operation)
    outputs = [port._replace(value=same.get(port.value, port.value)) for port in program.outputs]
    return Program(program.inputs, operations, outputs)


def _table(operation: Operation) -> _Table | None:
    if isinstance(operation, op.Gather | op.Assemble):
        numbers = operation.selection.features + isinstance(operation, op.Gather)
        return _Table(operation.inputs, numbers)
    return _Table.whole(*operation.inputs) if isinstance(operation, op.Concatenate) else None


def _operation(table: _Table, old: Operation) -> Operation:
    new: Operation = op.Assemble(Selection(table.numbers))
    if np.array_equal(table.numbers, _Table.whole(*table.sources).numbers):
        new = op.Concatenate()
    elif len(table.sources) == 1 and table.numbers.all():
        new = op.Gather(Selection(table.numbers - 1))
    return dataclasses.replace(new, name=old.name, inputs=table.sources, results=old.results)
