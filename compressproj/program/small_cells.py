"""Joins small recurrent layers that run side by side inside a frame, such as two directions.

A step of such a layer waits for the one before it, and leaves most of a vector empty. Several of
them as one block-diagonal layer take hardly longer than one.
"""

import dataclasses
import graphlib
import heapq
from collections.abc import Hashable, Sequence

import numpy as np

from compressproj.program import operations as op
from compressproj.program.matrices import Selection, Stages
from compressproj.program.operations import NestedRecurrent, Operation, Value
from compressproj.program.program import Program
from compressproj.program.sharing import sources_of_lengths

_MOST_UNITS = 32  # of a joined layer


def joined_cells(program: Program) -> Program:
    earlier: dict[Value, frozenset[Operation]] = {}  # the nested cells that lead to each value
    alike: dict[Hashable, list[list[NestedRecurrent]]] = {}
    lengths = sources_of_lengths(program)
    for each in program.operations:
        before = frozenset[Operation]().union(*(earlier.get(x, ()) for x in each.inputs))
        if isinstance(each, NestedRecurrent):
            if _is_plain(each):
                form = each.cell, each.gate, each.update, each.squash, each.runs, each.positions
                groups = alike.setdefault(
                    (before, form, lengths[each.inputs[0]], each.inputs[0].sequence), [[]]
                )
                if sum(cell.units for cell in [*groups[-1], each]) > _MOST_UNITS:
                    groups.append([])
                groups[-1].append(each)
            before |= {each}
        earlier |= dict.fromkeys(each.results, before)
    changed: dict[Operation, list[Operation]] = {}
    for cells in (cells for groups in alike.values() for cells in groups if len(cells) > 1):
        changed |= {cell: [] for cell in cells} | {cells[0]: _joined(cells)}
    return dataclasses.replace(program, operations=_in_order(program.replacing(changed).operations))


def _is_plain(cell: NestedRecurrent) -> bool:
    extras = len(cell.inputs) > 1 or cell.second or cell.cap or cell.zoneout or cell.gain.size
    matrix = cell.recurrent.matrices[0]
    is_dense = len(cell.recurrent.items) == 1 and matrix.is_dense
    return is_dense and not extras and not cell.obstacle


def _joined(cells: Sequence[NestedRecurrent]) -> list[Operation]:
    """One gather gives the joined cell its inputs, and others give each cell's results back."""
    first, units = cells[0], sum(cell.units for cell in cells)
    gates, leading = first.recurrent.outputs // first.units, (first.runs, first.positions or 1)
    matrix, biases = np.zeros((units, gates, units)), []
    numbers, places, taken, start = [], [], 1, 0
    for cell in cells:
        own = np.arange(start, start := start + cell.units)
        matrix[own[0] : start, :, own[0] : start] = cell.recurrent.in_full().reshape(
            len(own), gates, -1
        )
        biases.append(cell.bias.reshape(-1, cell.units))
        features = np.arange(taken, taken := taken + cell.inputs[0].width).reshape(
            *leading, gates, -1
        )
        numbers.append(features[:, ::-1] if cell.reverse else features)
        places.append(own)
    inputs = np.concatenate(numbers, -1).ravel()
    x = Value(len(inputs), first.inputs[0].sequence)
    results = [Value(y.width // first.units * units, y.sequence) for y in first.results]
    sources = [cell.inputs[0] for cell in cells]
    made: list[Operation] = [
        op.Assemble(Selection(inputs), name=first.name, inputs=sources, results=[x]),
        dataclasses.replace(
            first,
            units=units,
            recurrent=Stages.dense(matrix.reshape(units, -1)),
            bias=np.hstack(biases).ravel(),
            reverse=False,
            inputs=[x],
            results=results,
        ),
    ]
    for cell, own in zip(cells, places, strict=True):
        for whole, y in zip(results, cell.results, strict=True):
            selection = Selection(np.arange(whole.width).reshape(-1, units)[:, own].ravel())
            made.append(op.Gather(selection, name=cell.name, inputs=[whole], results=[y]))
    return made


def _in_order(operations: Sequence[Operation]) -> list[Operation]:
    """Each after those whose results it reads, and else as they are."""
    makers = {y: place for place, each in enumerate(operations) for y in each.results}
    needs = {
        i: [makers[x] for x in each.inputs if x in makers] for i, each in enumerate(operations)
    }
    sorter, ready, found = graphlib.TopologicalSorter(needs), list[int](), []
    sorter.prepare()
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        found.append(operations[place])
    return found
