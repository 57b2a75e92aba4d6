"""The ONNX nodes of each kind of operation."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from compressproj.export.onnx import GUARDED, attention, formulas, recurrent
from compressproj.export.onnx.nodes import FAR, Name, Nodes, State
from compressproj.program import operations as op
from compressproj.program.builder import Unsupported

_MOST_PLAIN_TERMS = 128  # A longer sum would drift in float32.
_MOST_SLICES = 32  # A window of more taps is one gather.


def written(
    operation: op.Operation, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    """The results of an operation, and its next state."""
    for kind, write in _STATEFUL.items():
        if isinstance(operation, kind):
            return write(operation, n, inputs, state)
    if type(operation) not in _STATELESS:
        raise Unsupported(f"this format has no {operation.KIND}", operation.name)
    results = _STATELESS[type(operation)](operation, n, *inputs)
    return [results] if isinstance(results, str) else results, {}


def _gather(operation: op.Gather, n: Nodes, x: Name) -> Name:
    return _taken(n, x, operation.inputs[0].width, operation.selection.features)


def _assemble(operation: op.Assemble, n: Nodes, *parts: Name) -> Name:
    width = sum(x.width for x in operation.inputs)
    return _taken(n, n.joined(parts, 2), width, operation.selection.features - 1)


def _taken(n: Nodes, x: Name, width: int, features: np.ndarray) -> Name:
    """Those features, with a zero for each -1. Whole runs are far quicker to gather."""
    if features[0] >= 0 and (np.diff(features) == 1).all():
        return n.part(x, features[0], features[-1] + 1)
    is_zero = features < 0
    follows = np.where(is_zero[1:], is_zero[:-1], (np.diff(features) == 1) & ~is_zero[:-1])
    firsts = np.flatnonzero(np.append(True, ~follows))
    run = np.gcd.reduce([width, len(features), *firsts, *np.maximum(features[firsts], 0)])
    x = n("Pad", x, [0, 0, 0, 0, 0, run]) if is_zero.any() else x
    if run == 1:
        return n("Gather", x, features, axis=2)
    runs = n.rows(x, width // run + is_zero.any(), run)
    return n.rows(n("Gather", runs, features[::run] // run, axis=2), len(features))


def _stencil(stencil: op.Stencil, n: Nodes, x: Name) -> Name:
    starts, width = stencil.starts.features[:, None], stencil.results[0].width
    features = np.where(starts, starts - 1 + np.arange(stencil.channels), -1).ravel()
    taps = _taken(n, x, stencil.inputs[0].width, features)
    taps = n.rows(taps, width // stencil.channels, *stencil.kernel.shape)
    y = n("ReduceSum", n("Mul", taps, stencil.kernel), [3], keepdims=0)
    y = n("Add", y, stencil.bias) if stencil.bias.size else y
    return formulas.applied(n, stencil.function, n.rows(y, width))


def _spread(spread: op.Spread, n: Nodes, x: Name) -> Name:
    sizes = n("Mul", n("Shape", x, end=2), [1, spread.count])
    return n("Reshape", x, n.joined([sizes, [spread.results[0].width]], 0), allowzero=1)


def _normalize(operation: op.Normalize, n: Nodes, x: Name) -> Name:
    def normalized(y: Name) -> Name:
        y = formulas.standardized(n, y, operation.epsilon, operation.centred)
        y = n("Mul", y, operation.gain) if operation.gain.size else y
        return n("Add", y, operation.bias) if operation.bias.size else y

    return formulas.by_runs(n, x, operation.inputs[0].width, operation.size, normalized)


def _softmax(operation: op.Softmax, n: Nodes, x: Name) -> Name:
    if operation.form == "sparsemax":
        raise Unsupported("this format has no sparsemax", operation.name)
    kind = "Softmax" if operation.form == "softmax" else "LogSoftmax"
    return formulas.by_runs(n, x, operation.inputs[0].width, operation.size, lambda y: n(kind, y))


def _reduce(operation: op.Reduce, n: Nodes, x: Name) -> Name:
    width, inner = operation.results[0].width, operation.inner
    x = n.rows(x, width // inner, operation.count, inner)
    if operation.form == "argmax":
        numbers = n("Where", n("IsNaN", x), -math.inf, x)
        return n.rows(n.floats(n("ArgMax", numbers, axis=3)), width)
    if operation.form != "sum":
        return n.rows(formulas.extreme(n, operation.form.capitalize(), x, 3), width)
    if operation.count > _MOST_PLAIN_TERMS:
        return n.rows(n.floats(n("ReduceSum", n.doubles(x), [3])), width)
    return n.rows(n("ReduceSum", x, [3]), width)


def _multiply(operation: op.Multiply, n: Nodes, x: Name) -> Name:
    width, stages = operation.inputs[0].width, operation.stages
    y = formulas.multiplied(n, x, width, stages)
    if operation.bias.size:
        y = n("Add", y, np.tile(operation.bias, width // stages.inputs))
    return formulas.applied(n, operation.function, y)


def _lookup(operation: op.Lookup, n: Nodes, ids: Name) -> Name:
    rows = n("Gather", operation.table.in_full(), n.integers(ids))
    n.nodes[-1].name = n.new_name(operation.name)  # An error for an unknown id then names it.
    return n.rows(rows, operation.results[0].width)


def _rfft(operation: op.Rfft, n: Nodes, x: Name) -> list[Name]:
    spectra = n("DFT", n("Reshape", x, [-1, operation.length, 1]), onesided=1)
    shape = n.joined([n("Shape", x, end=2), [operation.results[0].width]], 0)
    # In a bin that is real, any rounding error, and even -0.0, would turn a phase of π into -π.
    is_complex = 2 * np.arange(operation.length // 2 + 1)[:, None] % operation.length != 0
    parts = (
        n.part(spectra, 0, 1),
        n("Where", n.flags(n.constant(is_complex)), n.part(spectra, 1, 2), 0.0),
    )
    return [n("Reshape", part, shape, allowzero=1) for part in parts]


def _irfft(operation: op.Irfft, n: Nodes, real: Name, imaginary: Name) -> Name:
    """The upper half of the spectrum mirrors the lower, with its imaginary parts negated."""
    length, places = operation.length, np.arange(operation.length)
    parts = [n("Reshape", part, [-1, length // 2 + 1, 1]) for part in (real, imaginary)]
    whole = n("Gather", n.joined(parts, 2), np.minimum(places, length - places), axis=1)
    signs = np.stack([np.ones(length), np.sign(length - 2 * places) * (places > 0)], 1)
    signal = n.part(n("DFT", n("Mul", whole, signs), inverse=1), 0, 1)
    shape = n.joined([n("Shape", real, end=2), [operation.results[0].width]], 0)
    return n("Reshape", signal, shape, allowzero=1)


# The kinds that never carry state. An entry takes the operation, the nodes, and then each input.
_STATELESS: dict[type[op.Operation], Callable[..., Name | list[Name]]] = {
    op.Assemble: _assemble,
    op.Binary: lambda o, n, a, b: formulas.OF_TWO[o.function](n, a, b),
    op.Concatenate: lambda _, n, *parts: n.joined(parts, 2),
    op.Constant: lambda o, n, batch_like: n("Add", n.zeros(batch_like, 1), o.row),
    op.Flatten: lambda o, n, x: n("Reshape", x, [0, 1, o.results[0].width]),
    op.Gather: _gather,
    op.Irfft: _irfft,
    op.Join: lambda _, n, *parts: n.joined(parts, 1),
    op.Lookup: _lookup,
    op.Multiply: _multiply,
    op.Normalize: _normalize,
    op.Pick: lambda o, n, x: n("Gather", x, [o.index], axis=1),
    op.Reduce: _reduce,
    op.Rfft: _rfft,
    op.Slice: lambda o, n, x: n.part(x, o.start, o.stop, 1, o.stride),
    op.Softmax: _softmax,
    op.Spread: _spread,
    op.Stencil: _stencil,
    op.Unary: lambda o, n, x: formulas.applied(n, o.function, x),
    op.Unflatten: lambda o, n, x: n("Reshape", x, [0, o.steps, o.results[0].width]),
}


def _window(
    window: op.Window, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    (x,), width, reach, stride = inputs, window.inputs[0].width, window.reach, window.stride
    if state:
        x = n.joined([n("Reshape", state["history"], [0, window.before, width]), x], 1)
        history = n.part(x, -window.before, FAR, 1)
        state = {"history": n("Reshape", history, [0, 1, window.before * width])}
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
    if isinstance(window, op.Depthwise):
        return [_depthwise(window, n, x)], state
    if window.taps > _MOST_SLICES:
        return [n.rows(_taps(window, n, x), window.taps * width)], state
    offsets = range(0, reach + 1, window.dilation)
    taps = [n.part(x, offset, offset - reach or FAR, 1, stride) for offset in offsets]
    return [n.joined(taps, 2)], state


def _taps(window: op.Window, n: Nodes, padded: Name) -> Name:
    """`[batch, windows, taps, width]`."""
    end = n("Squeeze", n("Sub", n.size(padded, 1), window.reach))
    starts = n("Unsqueeze", n("Range", 0, end, window.stride), [1])
    return n("Gather", padded, n("Add", starts, np.arange(window.taps) * window.dilation), axis=1)


def _depthwise(window: op.Depthwise, n: Nodes, padded: Name) -> Name:
    """`Conv` is quicker on many steps, but fails on too few, and a quantizer would round it."""
    kernel = window.kernel.reshape(window.taps, -1)
    if GUARDED.get():
        return n("ReduceSum", n("Mul", _taps(window, n, padded), kernel), [2], keepdims=0)
    image = n("Unsqueeze", n("Transpose", padded, perm=[0, 2, 1]), [2])  # Two axes are quicker.
    options = {"dilations": [1, window.dilation], "strides": [1, window.stride]}
    y = n("Conv", image, kernel.T[:, None, None], group=kernel.shape[1], **options)
    return n("Transpose", n("Squeeze", y, [2]), perm=[0, 2, 1])


def _pool(
    pool: op.Pool, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    (x, *mask), kind = inputs, "Sum" if pool.form == "mean" else pool.form.capitalize()
    neutral = {"Sum": 0.0, "Max": -math.inf, "Min": math.inf}[kind]
    x = n("Where", n.flags(mask[0]), x, neutral) if mask else x
    steps = formulas.real_steps(n, x, *mask)
    if kind != "Sum":
        extreme, steps = formulas.extreme(n, kind, x, 1), n.floats(steps)
        if state:
            so_far = n("Where", n.flags(state["steps"]), state["extreme"], neutral)
            extreme, steps = n(kind, extreme, so_far), n("Add", steps, state["steps"])
        return [extreme], {"extreme": extreme, "steps": steps}
    sums = {"total": n("ReduceSum", n.doubles(x), [1]), "steps": steps}
    for field, carried in state.items():
        name = field.removesuffix("_remainder")
        sums[name] = n("Add", sums[name], n.doubles(carried))
    exact = n("Div", sums["total"], sums["steps"]) if pool.form == "mean" else sums["total"]
    result = n.floats(exact)
    if state:
        state = {name: n.floats(y) for name, y in sums.items()}
        state |= {f"{name}_remainder": _remainder(n, y) for name, y in sums.items()}
    return [result], state


def _cumsum(
    _: op.Cumsum, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    x = n.doubles(inputs[0])
    if not state:
        return [n.floats(n("CumSum", x, 1))], {}
    so_far = n("Add", n.doubles(state["total"]), n.doubles(state["total_remainder"]))
    sums = n("CumSum", n.joined([so_far, x], 1), 1)
    total = n.part(sums, -1, FAR, 1)
    state = {"total": n.floats(total), "total_remainder": _remainder(n, total)}
    return [n.floats(n.part(sums, 1, FAR, 1))], state


def _remainder(n: Nodes, exact: Name) -> Name:
    """What float32 rounds off. A sum that is not finite has none."""
    rounded = n.floats(exact)
    lost = n.floats(n("Sub", exact, n.doubles(rounded)))
    return n("Where", n("Less", n("Abs", rounded), math.inf), lost, 0.0)


# The kinds that may carry state. An entry takes and gives what `written` does.
_STATEFUL: dict[type[op.Operation], Callable[..., tuple[list[Name], State]]] = {
    op.Attention: attention.written,
    op.Cumsum: _cumsum,
    op.NestedRecurrent: recurrent.nested,
    op.Pool: _pool,
    op.Positions: attention.positions,
    op.Recurrent: recurrent.written,
    op.Window: _window,
}
