"""The functions, products and statistics, which cells use as well as plain operations."""

import math
from collections.abc import Callable

import numpy as np

from compressproj.export.onnx import GUARDED
from compressproj.export.onnx.nodes import Name, Nodes
from compressproj.program.matrices import Selection, Stages
from compressproj.program.operations import Function


def _sigmoid(n: Nodes, x: Name, *_: float) -> Name:
    """ONNX Runtime's own is right only to 1e-7, and so is 0 where a logarithm needs it."""
    if not GUARDED.get():
        return n("Sigmoid", x)
    return n("Reciprocal", n("Add", n("Exp", n("Neg", x)), 1.0))


def _gelu(n: Nodes, x: Name, *_: float) -> Name:
    """ONNX Runtime fuses these very nodes into one."""
    return n("Mul", n("Mul", x, 0.5), n("Add", n("Erf", n("Div", x, math.sqrt(2))), 1.0))


def _tanh_gelu(n: Nodes, x: Name, *_: float) -> Name:
    cubic = n("Add", x, n("Mul", n("Pow", x, 3.0), 0.044715))
    if GUARDED.get():
        return n("Mul", x, _sigmoid(n, n("Mul", cubic, math.sqrt(8 / math.pi))))
    tanh = n("Tanh", n("Mul", cubic, math.sqrt(2 / math.pi)))  # ONNX Runtime fuses this form.
    return n("Mul", n("Mul", x, 0.5), n("Add", tanh, 1.0))


def _log1p(n: Nodes, x: Name, *_: float) -> Name:
    """The ratio of `x` to what the sum has kept of it makes up for the rounding of that sum."""
    total = n("Add", x, 1.0)
    kept = n("Sub", total, 1.0)
    ratio = n("Where", n("Equal", kept, x), 1.0, n("Div", x, kept))
    return n("Where", n("Equal", kept, 0.0), x, n("Mul", n("Log", total), ratio))


def _arctan2(n: Nodes, y: Name, x: Name) -> Name:
    def is_negative(z: Name) -> Name:
        return n("Less", n("Add", z, n("Reciprocal", z)), 0.0)  # So is -0.0.

    height, width = n("Abs", y), n("Abs", x)
    # Two zeros have the slope 0, and two infinities the slope 1.
    slope = n("Where", n("Equal", height, width), n("Sign", height), n("Div", height, width))
    angle = n("Atan", slope)
    angle = n("Where", is_negative(x), n("Sub", math.pi, angle), angle)
    return n("Mul", angle, n("Where", is_negative(y), -1.0, 1.0))


# The others have an operator of the same name, with a capital.
_OF_ONE: dict[str, Callable[[Nodes, Name, float, float], Name]] = {
    "linear": lambda n, x, a, b: x,
    "affine": lambda n, x, a, b: n("Add", n("Mul", x, a), b),
    "clip": lambda n, x, a, b: n("Clip", x, a, b),
    "leaky_relu": lambda n, x, a, b: n("LeakyRelu", x, alpha=a),
    "hard_sigmoid": lambda n, x, a, b: n("HardSigmoid", x, alpha=1 / 6),
    "elu": lambda n, x, a, b: n(
        "Where", n("Greater", x, 0.0), n("Mul", x, b), n("Elu", x, alpha=a)
    ),
    "ramp": lambda n, x, a, b: n("HardSigmoid", x, alpha=a, beta=b),
    "sigmoid": _sigmoid,
    "silu": lambda n, x, a, b: n("Mul", x, _sigmoid(n, x)),
    "hard_silu": lambda n, x, a, b: n("HardSwish", x),
    "gelu": _gelu,
    "tanh_gelu": _tanh_gelu,
    "log1p": _log1p,
    "expm1": lambda n, x, a, b: n("Mul", n("Tanh", n("Mul", x, 0.5)), n("Add", n("Exp", x), 1.0)),
    "truncate": lambda n, x, a, b: n("Mul", n("Sign", x), n("Floor", n("Abs", x))),
}

OF_TWO: dict[str, Callable[[Nodes, Name, Name], Name]] = {
    "add": lambda n, a, b: n("Add", a, b),
    "subtract": lambda n, a, b: n("Sub", a, b),
    "multiply": lambda n, a, b: n("Mul", a, b),
    "divide": lambda n, a, b: n("Div", a, b),
    "maximum": lambda n, a, b: n("Max", a, b),
    "minimum": lambda n, a, b: n("Min", a, b),
    "power": lambda n, a, b: n("Pow", a, b),
    "arctan2": _arctan2,
    "equal": lambda n, a, b: n.floats(n("Equal", a, b)),
    "not_equal": lambda n, a, b: n.floats(n("Not", n("Equal", a, b))),
    "less": lambda n, a, b: n.floats(n("Less", a, b)),
    "less_equal": lambda n, a, b: n.floats(n("LessOrEqual", a, b)),
    "prelu": lambda n, a, b: n("Where", n("Less", a, 0.0), n("Mul", a, b), a),
    "keep": lambda n, a, b: n("Where", n.flags(b), a, 0.0),
}


def applied(n: Nodes, function: Function, x: Name) -> Name:
    name, a, b = function
    return _OF_ONE[name](n, x, a, b) if name in _OF_ONE else n(name.capitalize(), x)


def extreme(n: Nodes, kind: str, x: Name, axis: int) -> Name:
    """`kind` is "Max" or "Min". ONNX Runtime's reductions skip NaN, and Keras' hand it on."""
    return n("Where", n("IsNaN", n("ReduceL1", x, [axis])), math.nan, n(f"Reduce{kind}", x, [axis]))


def real_steps(n: Nodes, x: Name, mask: Name | None = None) -> Name:
    """For each example, how many steps of `x` the mask keeps, in float64."""
    if mask:
        return n("ReduceSum", n.doubles(n.flags(mask)), [1])
    return n("Add", n.doubles(n.zeros(x, 1)), n.doubles(n.size(x, 1)))


def multiplied(n: Nodes, x: Name, width: int, stages: Stages) -> Name:
    """`x` has rows of `width`. Factors stay factors, and each is written with its zeros."""
    runs = width // stages.inputs
    for item in stages.items:
        if isinstance(item, Selection):
            starts = np.arange(runs)[:, None] * (width // runs)
            x = n("Gather", x, (starts + item.features).ravel(), axis=2)
            width = runs * len(item.features)
            continue
        matrix = item.in_full()
        count = width // len(matrix)
        width = count * matrix.shape[1]
        if count == 1:
            x = n("MatMul", x, matrix)
        else:
            x = n.rows(n("MatMul", n.rows(x, count, len(matrix)), matrix), width)
    return x


def by_runs(n: Nodes, x: Name, width: int, size: int, function: Callable[[Name], Name]) -> Name:
    """Applies a function of the last axis to each run of `size` features."""
    return function(x) if size == width else n.rows(function(n.rows(x, width // size, size)), width)


def standardized(n: Nodes, x: Name, epsilon: float, centred: bool) -> Name:
    """Over the last axis, without a gain or a bias. ONNX Runtime fuses these nodes with those."""
    if centred:
        x = n("Sub", x, n("ReduceMean", x, [-1]))
    return n("Div", x, n("Sqrt", n("Add", n("ReduceMean", n("Pow", x, 2.0), [-1]), float(epsilon))))
