"""Reads the sums and products that have made some ids, which are all `[runs, width]` here."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from compressproj.importers.onnx import elementwise, products
from compressproj.importers.onnx.elementwise import operands_of
from compressproj.importers.onnx.trace import Ids, Trace

Polynomial = dict[tuple[bytes, ...], float]  # Each factor is given by the bytes of its ids.

_DEEPEST = 8  # sums and products, one inside the other
_MOST_TERMS = 8


class Linear(NamedTuple):
    """A sum of inputs, each times its matrix, and a bias. `name` is that of its first product."""

    terms: list[tuple[Ids, np.ndarray]]
    bias: np.ndarray
    name: str = ""

    @classmethod
    def of(cls, trace: Trace, x: Any, width: int, depth: int = _DEEPEST) -> "Linear":
        """`x` is ids or a number. What is no sum or product is an input."""
        constant = trace.values(x) if np.ndim(x) else np.full((1, width), x)
        if constant is not None and (constant == constant[0]).all():
            return cls([], constant[0])
        function, operands = operands_of(trace, x) if depth else (None, [])
        parts = (cls.of(trace, each, width, depth - 1) for each in operands)
        if function in (ops.add, ops.subtract):
            return next(parts).plus(next(parts).times(1 if function is ops.add else -1))
        if function is ops.multiply and not all(map(np.ndim, operands)):
            part, factor = sorted(parts, key=lambda each: not each.terms)
            return part.times(factor.bias)
        of_layer = cls._of_layer(trace, x, depth) if depth else None
        return of_layer or cls([(x, np.eye(width))], np.zeros(width))

    @classmethod
    def _of_layer(cls, trace: Trace, x: Ids, depth: int) -> "Linear | None":
        source, *others = trace.owners(x)
        call, width = source.call, source.shape[-1]
        linear = products.dense, elementwise.affine
        if others or not x.all() or not call or call.make not in linear:
            return None
        rows, (columns, *more) = np.divmod(x - source.first, width)
        weights = {name: call.options.get(name) for name in ("scale", "offset")}
        vectors = {name: w.ravel() for name, w in weights.items() if w is not None}
        is_plain = (rows == rows[:, :1]).all() and all((each == columns).all() for each in more)
        if not is_plain or any(len(w) != width for w in vectors.values()):
            return None
        inputs = call.inputs[0].reshape(-1, call.inputs[0].shape[-1])[rows[:, 0]]
        bias = vectors.get("offset", np.zeros(width))[columns]
        if call.make is elementwise.affine:
            inner = cls.of(trace, inputs[:, columns], len(columns), depth - 1)
            return inner.times(vectors.get("scale", np.ones(width))[columns]).plus(cls([], bias))
        kernel, *groups = call.options["kernel"]
        return None if groups else cls([(inputs, kernel[:, columns])], bias, call.name)

    def times(self, factor: Any) -> "Linear":
        return Linear([(x, w * factor) for x, w in self.terms], self.bias * factor, self.name)

    def plus(self, other: "Linear") -> "Linear":
        return Linear(self.terms + other.terms, self.bias + other.bias, self.name or other.name)

    def parted(self, x: Ids) -> tuple[np.ndarray, "Linear"]:
        """The matrix of `x`, and all the rest."""
        places = {column.tobytes(): place for place, column in enumerate(x.T)}
        matrix, rest = np.zeros((len(x.T), len(self.bias))), []
        for ids, weights in self.terms:
            own = np.array([places.get(column.tobytes(), -1) for column in ids.T])
            np.add.at(matrix, own[own >= 0], weights[own >= 0])
            rest += [(ids[:, own < 0], weights[own < 0])] if (own < 0).any() else []
        return matrix, self._replace(terms=rest)


def polynomial(trace: Trace, x: Any, depth: int = _DEEPEST) -> Polynomial:
    """`x` is ids or a number. What is no sum or product of a few terms is a factor."""
    if not np.ndim(x):
        return {(): x}
    function, operands = operands_of(trace, x) if depth else (None, [])
    if function not in (ops.add, ops.subtract, ops.multiply, ops.negative):
        return {term(x): 1}
    *left, right = (polynomial(trace, each, depth - 1).items() for each in operands)
    if function is ops.multiply:
        terms = [
            (tuple(sorted(a + b)), u * v) for (a, u), (b, v) in itertools.product(left[0], right)
        ]
    else:
        terms = [
            *itertools.chain(*left),
            *((b, v if function is ops.add else -v) for b, v in right),
        ]
    sums = {key: sum(v for own, v in terms if own == key) for key, _ in terms}
    return {k: v for k, v in sums.items() if v} if len(sums) <= _MOST_TERMS else {term(x): 1}


def term(*factors: Ids) -> tuple[bytes, ...]:
    return tuple(sorted(x.tobytes() for x in factors))
