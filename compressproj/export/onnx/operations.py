"""The ONNX nodes of each kind of operation but the recurrent one.

A kind that never carries state registers with `written`, and any other with `written_with_state`.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx

from compressproj.export.onnx import formulas
from compressproj.export.onnx.nodes import Name, Nodes
from compressproj.program import operations as op
from compressproj.program.builder import Unsupported

State = dict[str, Name]  # A tensor for each field of `Operation.state`. Empty outside a stream.

FAR = 2**62  # As the end of a slice, it lies beyond any axis.
_MOST_PLAIN_TERMS = 128  # A longer sum would drift in float32.


@functools.singledispatch
def written(operation: op.Operation, n: Nodes, *inputs: Name) -> Name | Sequence[Name]:
    """The results of an operation that carries no state."""
    raise Unsupported(f"this format has no {operation.KIND}", operation.name)


@functools.singledispatch
def written_with_state(
    operation: op.Operation, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[Sequence[Name], State]:
    """The results of any operation, and its next state."""
    results = written(operation, n, *inputs)
    return [results] if isinstance(results, str) else results, {}


@written.register
def _(operation: op.Constant, n: Nodes, batch_like: Name) -> Name:
    return n("Add", n.zeros(batch_like, 1), operation.row)


@written.register
def _(operation: op.Unary, n: Nodes, x: Name) -> Name:
    return formulas.applied(n, operation.function, x)


@written.register
def _(operation: op.Binary, n: Nodes, a: Name, b: Name) -> Name:
    return formulas.OF_TWO[operation.function](n, a, b)


@written.register
def _(operation: op.Gather, n: Nodes, x: Name) -> Name:
    features = operation.selection.features
    if (np.diff(features) == 1).all():
        return n.part(x, features[0], features[-1] + 1)
    return n("Gather", x, features, axis=2)


@written.register
def _(operation: op.Concatenate, n: Nodes, *parts: Name) -> Name:
    return n.joined(parts, 2)


@written.register
def _(operation: op.Normalize, n: Nodes, x: Name) -> Name:
    def normalized(y: Name) -> Name:
        y = formulas.standardized(n, y, operation.epsilon, operation.centred)
        y = n("Mul", y, operation.gain) if operation.gain.size else y
        return n("Add", y, operation.bias) if operation.bias.size else y

    return formulas.by_runs(n, x, operation.inputs[0].width, operation.size, normalized)


@written.register
def _(operation: op.Softmax, n: Nodes, x: Name) -> Name:
    if operation.form == "sparsemax":
        raise Unsupported("this format has no sparsemax", operation.name)
    kind = "Softmax" if operation.form == "softmax" else "LogSoftmax"
    return formulas.by_runs(n, x, operation.inputs[0].width, operation.size, lambda y: n(kind, y))


@written.register
def _(operation: op.Reduce, n: Nodes, x: Name) -> Name:
    width, inner = operation.results[0].width, operation.inner
    x = n.rows(x, width // inner, operation.count, inner)
    if operation.form == "argmax":
        numbers = n("Where", n("IsNaN", x), -math.inf, x)
        return n.rows(n.floats(n("ArgMax", numbers, axis=3)), width)
    if operation.form != "sum":
        return n.rows(formulas.extreme(n, operation.form.capitalize(), x, 3), width)
    if operation.count > _MOST_PLAIN_TERMS:
        return n.rows(n.floats(n("ReduceSum", _doubles(n, x), [3])), width)
    return n.rows(n("ReduceSum", x, [3]), width)


@written.register
def _(operation: op.Multiply, n: Nodes, x: Name) -> Name:
    width, stages = operation.inputs[0].width, operation.stages
    y = formulas.multiplied(n, x, width, stages)
    if operation.bias.size:
        y = n("Add", y, np.tile(operation.bias, width // stages.inputs))
    return formulas.applied(n, operation.function, y)


@written.register
def _(operation: op.Lookup, n: Nodes, ids: Name) -> Name:
    rows = n("Gather", operation.table.in_full(), n("Cast", ids, to=onnx.TensorProto.INT64))
    n.nodes[-1].name = n.new_name(operation.name)  # An error for an unknown id then names it.
    return n.rows(rows, operation.results[0].width)


@written.register
def _(operation: op.Rfft, n: Nodes, x: Name) -> list[Name]:
    spectra = n("DFT", n("Reshape", x, [-1, operation.length, 1]), onesided=1)
    shape = n.joined([n("Shape", x, end=2), [operation.results[0].width]], 0)
    # In a bin that is real, any rounding error, and even -0.0, would turn a phase of π into -π.
    is_complex = 2 * np.arange(operation.length // 2 + 1)[:, None] % operation.length != 0
    parts = (
        n.part(spectra, 0, 1),
        n("Where", n.flags(n.constant(is_complex)), n.part(spectra, 1, 2), 0.0),
    )
    return [n("Reshape", part, shape, allowzero=1) for part in parts]


@written.register
def _(operation: op.Irfft, n: Nodes, real: Name, imaginary: Name) -> Name:
    """The upper half of the spectrum mirrors the lower, with its imaginary parts negated."""
    length, places = operation.length, np.arange(operation.length)
    parts = [n("Reshape", part, [-1, length // 2 + 1, 1]) for part in (real, imaginary)]
    whole = n("Gather", n.joined(parts, 2), np.minimum(places, length - places), axis=1)
    signs = np.stack([np.ones(length), np.sign(length - 2 * places) * (places > 0)], 1)
    signal = n.part(n("DFT", n("Mul", whole, signs), inverse=1), 0, 1)
    shape = n.joined([n("Shape", real, end=2), [operation.results[0].width]], 0)
    return n("Reshape", signal, shape, allowzero=1)


@written.register
def _(operation: op.Pick, n: Nodes, x: Name) -> Name:
    return n("Gather", x, [operation.index], axis=1)


@written.register
def _(operation: op.Slice, n: Nodes, x: Name) -> Name:
    return n.part(x, operation.start, operation.stop, 1, operation.stride)


@written.register
def _(operation: op.Join, n: Nodes, *parts: Name) -> Name:
    return n.joined(parts, 1)


@written.register
def _(operation: op.Regroup, n: Nodes, x: Name) -> Name:
    (result,) = operation.results
    return n("Reshape", x, [0, operation.steps if result.sequence else 1, result.width])


@written_with_state.register
def _(
    window: op.Window, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    (x,), width, reach, stride = inputs, window.inputs[0].width, window.reach, window.stride
    if state:
        x = n.joined([n("Reshape", state["history"], [0, reach, width]), x], 1)
        state = {"history": n("Reshape", n.part(x, -reach, FAR, 1), [0, 1, reach * width])}
    elif window.same:
        steps = n.size(x, 1)
        count = n("Div", n("Add", steps, [stride - 1]), [stride])
        last_start = n("Mul", n("Sub", count, [1]), [stride])
        overhang = n("Max", n("Sub", n("Add", last_start, [reach + 1]), steps), [0])
        before = n("Div", overhang, [2])
        pads = n.joined([[0], before, [0, 0], n("Sub", overhang, before), [0]], 0)
        x = n("Pad", x, pads, float(window.fill))
    else:
        x = n("Pad", x, [0, window.before, 0, 0, window.after, 0], float(window.fill))
    offsets = range(0, reach + 1, window.dilation)
    taps = [n.part(x, offset, offset - reach or FAR, 1, stride) for offset in offsets]
    if window.by_feature:
        stacked = n.joined([n("Unsqueeze", tap, [3]) for tap in taps], 3)
        return [n.rows(stacked, window.taps * width)], state
    return [n.joined(taps, 2)], state


@written_with_state.register
def _(pool: op.Pool, n: Nodes, inputs: Sequence[Name], state: State) -> tuple[list[Name], State]:
    (x, *mask), kind = inputs, "Sum" if pool.form == "mean" else pool.form.capitalize()
    neutral = {"Sum": 0.0, "Max": -math.inf, "Min": math.inf}[kind]
    x = n("Where", n.flags(mask[0]), x, neutral) if mask else x
    steps = real_steps(n, x, *mask)
    if kind != "Sum":
        extreme, steps = formulas.extreme(n, kind, x, 1), n.floats(steps)
        if state:
            so_far = n("Where", n.flags(state["steps"]), state["extreme"], neutral)
            extreme, steps = n(kind, extreme, so_far), n("Add", steps, state["steps"])
        return [extreme], {"extreme": extreme, "steps": steps}
    sums = {"total": n("ReduceSum", _doubles(n, x), [1]), "steps": steps}
    for field, carried in state.items():
        name = field.removesuffix("_remainder")
        sums[name] = n("Add", sums[name], _doubles(n, carried))
    exact = n("Div", sums["total"], sums["steps"]) if pool.form == "mean" else sums["total"]
    result = n.floats(exact)
    if state:
        state = {name: n.floats(y) for name, y in sums.items()}
        state |= {f"{name}_remainder": _remainder(n, y) for name, y in sums.items()}
    return [result], state


def real_steps(n: Nodes, x: Name, mask: Name | None = None) -> Name:
    """For each example, how many steps of `x` the mask keeps, in float64."""
    if mask:
        return n("ReduceSum", _doubles(n, n.flags(mask)), [1])
    return n("Add", _doubles(n, n.zeros(x, 1)), _doubles(n, n.size(x, 1)))


def _doubles(n: Nodes, x: Name) -> Name:
    return n("Cast", x, to=onnx.TensorProto.DOUBLE)


def _remainder(n: Nodes, exact: Name) -> Name:
    """What float32 rounds off. A sum that is not finite has none."""
    rounded = n.floats(exact)
    lost = n.floats(n("Sub", exact, _doubles(n, rounded)))
    return n("Where", n("Less", n("Abs", rounded), math.inf), lost, 0.0)
