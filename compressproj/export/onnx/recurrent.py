"""A recurrent operation: ONNX's fused operator where that fits, and else a Scan over its steps."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from onnx import helper

from compressproj.export.onnx import GUARDED, formulas
from compressproj.export.onnx.nodes import FAR, Name, Nodes, State, described
from compressproj.program.matrices import Stages
from compressproj.program.operations import (
    LINEAR,
    Multiply,
    NestedRecurrent,
    Operation,
    Recurrent,
    Value,
)
from compressproj.program.program import Program

# The operator for each cell, and the places of its gates among Keras'.
_FUSED = {
    "elman": ("RNN", [0]),
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [0, 1, 2]),
    "reset_first_gru": ("GRU", [0, 1, 2]),
}


@dataclasses.dataclass(eq=False, kw_only=True)
class _FusedCell(Recurrent):
    """A cell for a fused operator, which itself multiplies its first input by the `kernel`."""

    kernel: Stages


@dataclasses.dataclass(eq=False, kw_only=True)
class _NestedFusedCell(NestedRecurrent, _FusedCell):
    pass


def with_fused_cells(program: Program) -> Program:
    """The program in which each cell that fits a fused operator has absorbed its input product."""
    products = {
        operation.results[0]: operation
        for operation in program.operations
        if isinstance(operation, Multiply) and operation.function == LINEAR
    }
    operations: list[Operation] = []
    for operation in program.operations:
        if isinstance(operation, Recurrent) and _fits_fused(operation):
            product = products[operation.inputs[0]]
            operations.remove(product)
            kind = _NestedFusedCell if isinstance(operation, NestedRecurrent) else _FusedCell
            operation = kind(**vars(operation), kernel=product.stages)
            operation.inputs = [*product.inputs, *operation.inputs[1:]]
        operations.append(operation)
    return dataclasses.replace(program, operations=operations)


def _fits_fused(cell: Recurrent) -> bool:
    """The fused operators take lengths, and no mask with gaps in it."""
    extras = cell.masked or cell.cap or cell.zoneout or cell.gain.size
    projects = cell.second is not None and cell.cell != "reset_first_gru"
    plain = all(name in ("sigmoid", "tanh", "relu") for name in _activations(cell))
    return cell.cell in _FUSED and plain and not extras and not projects


def written(
    cell: Recurrent, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    sequences, initial = inputs[: 1 + cell.masked], inputs[1 + cell.masked :]
    start = _resumed(n, cell, initial, state) if "seen" in state else initial or [*state.values()]
    outputs, *final = _never_empty(n, cell, sequences, start)
    next_state = dict(zip(state, final, strict=False))
    if "seen" in state:
        steps = n.floats(formulas.real_steps(n, *sequences))
        next_state["seen"] = n("Max", state["seen"], n("Min", steps, 1.0))
    return [outputs, *final], next_state


def nested(
    cell: NestedRecurrent, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    """Each run becomes an example of a plain cell, and with `positions` each run of each step."""
    runs, count, leading = cell.runs, 1 + cell.masked, n("Shape", inputs[0], end=2)
    inner = runs * (cell.positions or 1)
    own = {k: v for k, v in vars(cell).items() if k not in ("runs", "positions")}
    plain = (_FusedCell if isinstance(cell, _FusedCell) else Recurrent)(**own)
    plain.inputs, plain.results = (
        [Value(x.width // (runs if i >= first else inner), i < first) for i, x in enumerate(values)]
        for values, first in [(cell.inputs, count), (cell.results, 1)]
    )

    def shaped(x: Name, *sizes: Name | list[int]) -> Name:
        return n("Reshape", x, n.joined(sizes, 0), allowzero=1)

    batch, steps = n.size(inputs[0], 0), n.size(inputs[0], 1)
    examples = n("Mul", n("Mul", batch, steps) if cell.positions else batch, [runs])

    def folded(x: Name, value: Value) -> Name:
        if not value.sequence or cell.positions:
            return shaped(x, examples, [cell.positions if value.sequence else 1, value.width])
        by_run = n("Transpose", n.rows(x, runs, value.width), perm=[0, 2, 1, 3])
        return shaped(by_run, examples, steps, [value.width])

    ends = np.cumsum(list(plain.state.values()))
    cells = folded(state["cells"], Value(ends[-1], False)) if state else None
    fields = zip(plain.state.items(), ends, strict=True)
    start = {name: n.part(cells, end - size, end) for (name, size), end in fields if cells}
    given = [folded(*pair) for pair in zip(inputs, plain.inputs, strict=True)]
    (outputs, *final), after = written(plain, n, given, start)
    if not cell.positions:
        by_run = shaped(outputs, batch, [runs], steps, [plain.results[0].width])
        outputs = n("Transpose", by_run, perm=[0, 2, 1, 3])
    rows = [leading, *[leading if cell.positions else n.joined([batch, [1]], 0)] * len(final)]
    made = zip([outputs, *final], rows, cell.results, strict=True)
    if state:
        state = {"cells": shaped(n.joined([*after.values()], 2), batch, [runs * ends[-1]])}
    return [shaped(y, own, [value.width]) for y, own, value in made], state


def _resumed(n: Nodes, cell: Recurrent, initial: Sequence[Name], state: State) -> list[Name]:
    """What a chunk starts from: the stream's `state`, or where that is all zeros the `initial`."""
    begun = n.flags(n("ReduceL1", n.joined(list(state.values()), 2), [2]))
    carried = [field for name, field in state.items() if name != "seen"]
    fields = [n("Where", begun, own, given) for own, given in zip(carried, initial, strict=True)]
    return [*fields, state["seen"]] if cell.masked else fields


def _never_empty(
    n: Nodes, cell: Recurrent, sequences: Sequence[Name], state: Sequence[Name]
) -> list[Name]:
    """The cell's outputs and its final state. With no `state`, the cell starts from zeros.

    ONNX Runtime's loops end the process on an empty batch or sequence. So such an input is padded
    to one example or step, and what the loop makes of the padding is dropped.
    """
    loop: Callable[..., list[Name]] = _fused if isinstance(cell, _FusedCell) else _scanned
    if not GUARDED.get():
        return loop(n, cell, sequences, state)
    shape = n("Shape", sequences[0], end=2)
    empty = n("Equal", shape, 0)
    # These are for all axes, since ONNX Runtime misreads a Pad with `axes` behind a Transpose.
    pads = n.joined([[0, 0, 0], n.integers(empty), [0]], 0)
    padded = [n("Pad", x, pads) for x in sequences]
    padded_state = [n("Pad", field, n("Mul", pads, [0, 0, 0, 1, 0, 0])) for field in state]
    outputs, *final = loop(n, cell, padded, padded_state)
    first = _with_zeros(n, state, list(cell.state.values()), sequences[0])
    no_steps = n.part(empty, 1, 2)
    # An empty batch broadcasts with the one example of padding to an empty batch.
    final = [n("Where", no_steps, old, new) for old, new in zip(first, final, strict=False)]
    return [n("Slice", outputs, [0, 0], shape, [0, 1]), *final]


def _with_zeros(
    n: Nodes, state: Sequence[Name], widths: Sequence[int], batch_like: Name
) -> list[Name]:
    """A field for each of the `widths`: those of `state`, and then zeros."""
    return [*state, *(n.zeros(batch_like, width) for width in widths[len(state) :])]


def _fused(
    n: Nodes, cell: _FusedCell, sequences: Sequence[Name], state: Sequence[Name]
) -> list[Name]:
    (x,), (kind, order), units = sequences, _FUSED[cell.cell], cell.units
    recurrent, bias = cell.recurrent.in_full(), np.zeros((2, len(order) * units))
    if cell.second:
        recurrent = np.hstack([recurrent[:, : 2 * units], cell.second.in_full()[:, -units:]])
    bias[0] = cell.bias[: bias.shape[1]]
    if cell.cell == "gru":
        bias[1, -units:] = cell.bias[-units:]
    columns = np.arange(len(order) * units).reshape(-1, units)[order].ravel()
    weights = [matrix[:, columns].T[None] for matrix in (cell.kernel.in_full(), recurrent)]
    outputs, *final = n.several(
        len(cell.results),
        kind,
        _time_first(n, x),
        *weights,
        bias[:, columns].reshape(1, -1),
        *([""] if state else []),  # The lengths of the sequences are left out.
        *(_time_first(n, field) for field in state),
        hidden_size=units,
        activations=[name.capitalize() for name in _activations(cell)],
        direction="reverse" if cell.reverse else "forward",
        linear_before_reset=int(cell.cell == "gru") if kind == "GRU" else None,
    )
    outputs = _time_first(n, n("Squeeze", outputs, [1]))
    outputs = n.part(outputs, -1, -FAR, 1, -1) if cell.reverse else outputs  # As computed.
    final = [_time_first(n, field) for field in final]
    if not GUARDED.get():
        return [outputs, *final]
    # The operators clip a NaN away. `spoilt` is 0 until the step that reads one, and then NaN.
    sizes = n("ReduceL1", n.part(x, -1, -FAR, 1, -1) if cell.reverse else x, [2])
    sizes = n("Add", sizes, n("ReduceL1", state[0], [2])) if state else sizes
    spoilt = n("Min", n("CumSum", sizes, 1), 0.0)
    last = n.part(spoilt, -1, FAR, 1)
    return [n("Add", outputs, spoilt), *(n("Add", field, last) for field in final)]


def _scanned(
    n: Nodes, cell: Recurrent, sequences: Sequence[Name], state: Sequence[Name]
) -> list[Name]:
    # The loop needs `seen` only to give zeros for the masked steps before the first real one.
    widths = [width for name, width in cell.state.items() if name != "seen" or cell.masked]
    state = _with_zeros(n, state, widths, sequences[0])
    body = Nodes(n)
    old, now = [body.new_name("state") for _ in state], [body.new_name("step") for _ in sequences]
    x, *mask = (body("Unsqueeze", each, [1]) for each in now)
    fields = old[: len(cell.results) - 1]
    new = _step(body, cell, x, fields)
    if cell.zoneout:
        kept, pairs = float(cell.zoneout), zip(fields, new, strict=True)
        new = [body("Add", body("Mul", a, kept), body("Mul", b, 1 - kept)) for a, b in pairs]
    output = new[0]
    if mask:
        real = body.flags(mask[0])
        new = [body("Where", real, b, a) for a, b in zip(fields, new, strict=True)]
        output = body("Where", real, new[0], 0.0) if cell.zero_masked else new[0]
    if len(old) > len(fields):  # The last field is `seen`.
        new.append(body("Max", old[-1], body.floats(body.flags(mask[0]))))
        output = body("Where", body.flags(new[-1]), output, 0.0)
    results = [*(body("Identity", field) for field in new), body("Squeeze", output, [1])]
    *final, outputs = n.several(
        len(results),
        "Scan",
        *state,
        *sequences,
        body=helper.make_graph(
            body.nodes, body.new_name("cell"), described(old + now), described(results)
        ),
        num_scan_inputs=len(sequences),
        scan_input_axes=[1] * len(sequences),
        scan_input_directions=[int(cell.reverse)] * len(sequences),
        scan_output_axes=[1],
    )
    return [outputs, *final[: len(fields)]]


def _step(n: Nodes, cell: Recurrent, x: Name, state: Sequence[Name]) -> list[Name]:
    units, h, width = cell.units, state[0], cell.inputs[0].width

    def gate(y: Name, index: int) -> Name:
        return n.part(y, index * units, (index + 1) * units)

    product = formulas.multiplied(n, h, cell.recurrent.inputs, cell.recurrent)
    if cell.gain.size and not cell.shift.size:  # The input is normalised with the product.
        product, x = n("Add", x, product), n("Sub", x, x)
    x = n("Add", x, cell.bias[:width])
    if cell.gain.size:
        product = formulas.by_runs(
            n, product, width, units, lambda y: formulas.standardized(n, y, cell.epsilon, True)
        )
        product = n("Mul", product, cell.gain)
        product = n("Add", product, cell.shift) if cell.shift.size else product

    def opened(index: int) -> Name:
        total = n("Add", gate(x, index), gate(product, index))
        if cell.gate.name == "sigmoid":  # The operator is quicker, and a gate needs no exact tails.
            return n("Sigmoid", total)
        return formulas.applied(n, cell.gate, total)

    if cell.cell == "elman":
        return [formulas.applied(n, cell.update, n("Add", x, product))]
    if cell.cell in ("gru", "reset_first_gru"):
        z, r = opened(0), opened(1)
        if cell.second:
            term = n.part(formulas.multiplied(n, n("Mul", r, h), units, cell.second), -units, FAR)
        else:
            term = n("Mul", r, n("Add", gate(product, 2), cell.bias[width:]))
        g = formulas.applied(n, cell.update, n("Add", gate(x, 2), term))
        return [n("Add", n("Mul", z, h), n("Mul", n("Sub", 1.0, z), g))]
    first = int(cell.cell == "lstm")  # The place of the forget gate.
    f = opened(first)
    g = formulas.applied(n, cell.update, n("Add", gate(x, first + 1), gate(product, first + 1)))
    c = n("Add", n("Mul", f, state[1]), n("Mul", opened(0) if first else n("Sub", 1.0, f), g))
    c = n("Clip", c, -float(cell.cap), float(cell.cap)) if cell.cap else c
    m = n("Mul", opened(first + 2), formulas.applied(n, cell.squash, c))
    return [formulas.multiplied(n, m, units, cell.second) if cell.second else m, c]


def _activations(cell: Recurrent) -> list[str]:
    if cell.cell == "elman":
        return [cell.update.name]
    names = [cell.gate.name, cell.update.name]
    return [*names, cell.squash.name] if "lstm" in cell.cell else names


def _time_first(n: Nodes, x: Name) -> Name:
    """Swaps the batch and the steps, and so also swaps them back."""
    return n("Transpose", x, perm=[1, 0, 2])
