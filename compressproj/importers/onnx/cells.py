"""Recognises an LSTM, a GRU or a plain RNN that is spelled out in products, gates and sums.

The next h is expanded as a polynomial, whose factors are activations and the old state. So the
order in which a file adds and multiplies does not matter, nor how it splits its matrices.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import elementwise, products
from compressproj.importers.onnx.recurrent import ACTIVATIONS, Cell, cell_options, recurrent
from compressproj.importers.onnx.trace import Call, Ids, Refusal, Source, Trace

Polynomial = dict[tuple[bytes, ...], float]  # A factor is given by the bytes of its ids.

_DEEPEST = 8  # sums and products, one inside the other


class _NoCell(Exception):
    pass


class _Linear(NamedTuple):
    """A sum of inputs, each with its matrix, and a bias. All ids here are `[runs, width]`."""

    terms: list[tuple[Ids, np.ndarray]]
    bias: Any = 0.0

    def times(self, factor: Any) -> "_Linear":
        return _Linear([(ids, matrix * factor) for ids, matrix in self.terms], self.bias * factor)

    def plus(self, other: "_Linear") -> "_Linear":
        return _Linear(self.terms + other.terms, self.bias + other.bias)

    def parted(self, x: Ids) -> tuple[np.ndarray, "_Linear"]:
        """The matrix of `x`, and the rest."""
        matrix, rest = (
            np.zeros((x.shape[1], self.terms[0][1].shape[1] if self.terms else x.shape[1])),
            [],
        )
        places = {column.tobytes(): place for place, column in enumerate(x.T)}
        for ids, weights in self.terms:
            own = np.array([places.get(column.tobytes(), -1) for column in ids.T])
            np.add.at(matrix, own[own >= 0], weights[own >= 0])
            rest += [(ids[:, own < 0], weights[own < 0])] if (own < 0).any() else []
        return matrix, _Linear(rest, self.bias)


def recognise(trace: Trace) -> None:
    """Each next state that is the h of a cell becomes the result of a recurrent layer."""
    states = [source for source in trace.sources if source.next is not None]
    before = {
        int(new): int(old)
        for s in states
        for old, new in zip(s.ids.flat, np.ravel(s.next), strict=True)
    }
    for source in dict.fromkeys(y for s in states for y in trace.owners(np.asarray(s.next))):
        if source.call and source.call.make is elementwise.entrywise:
            try:
                _Reader(trace, before, source).replace()
            except _NoCell:
                continue


def carry(trace: Trace, call: Call, x: Ids, state: Sequence[Ids], hidden: Sequence[Source]) -> None:
    """Lets a recurrent call carry that state. The `hidden` sources then exist only inside it."""
    initial = [trace.of_states(ids, "initial")[0] for ids in state]
    call.inputs, call.clock = [x, *(initial if any(ids.any() for ids in initial) else ())], None
    call.results = call.results[:1]
    for source in hidden:
        source.call = Call(call.name, _hidden, [], {}, None, [source])


def _hidden(_: Any) -> None:
    raise Refusal("the file reads the c of this LSTM, which Keras' layer keeps to itself")


class _Reader:
    def __init__(self, trace: Trace, before: dict[int, int], source: Source) -> None:
        self._trace, self._before, self._source = trace, before, source
        self._after = source.ids.reshape(-1, source.shape[-1])
        self._h = self._old(self._after)

    def replace(self) -> None:
        """Raises `_NoCell` if the source is none."""
        terms, hidden, state = self._polynomial(self._after), [], [self._h]
        if len(terms) == 1 and len(factors := next(iter(terms))) == 1:
            update, total = self._activation(factors[0])
            kind, gate, sums, inner = layers.SimpleRNN, update, [total], None
        elif len(terms) == 1:
            (gate, update, sums, c), kind, inner = self._lstm(terms), layers.LSTM, None
            hidden, state = self._trace.owners(c), [self._h, self._old(c)]
        else:
            kind, (gate, update, sums, inner) = layers.GRU, self._gru(terms)
        recurrents, others = zip(*(each.parted(self._h) for each in sums), strict=True)
        columns = [ids for each in others for ids, _ in each.terms]
        if (
            not columns
            or not any(matrix.any() for matrix in recurrents)
            or len(self._source.shape) > 2
        ):
            raise _NoCell
        x = np.unique(np.hstack(columns), axis=1)
        kernel = np.hstack(
            [
                each.parted(x)[0] if each.terms else np.zeros((x.shape[1], self._h.shape[1]))
                for each in others
            ]
        )
        bias = np.concatenate([np.broadcast_to(each.bias, self._h.shape[1]) for each in sums])
        if inner is not None:
            bias = np.stack(
                [bias, np.pad(np.broadcast_to(inner, self._h.shape[1]), (2 * self._h.shape[1], 0))]
            )
        cell = Cell(
            kind,
            cell_options(kind, gate, update, inner is not None),
            [kernel, np.hstack(recurrents), bias],
        )
        name = self._name or self._source.name
        call = self._source.call = Call(
            name, recurrent, [], {"cell": cell, "over_time": True}, None, [self._source]
        )
        leading = self._source.shape[:-1]
        carry(
            self._trace,
            call,
            x.reshape(*leading, -1),
            [ids.reshape(*leading, -1) for ids in state],
            hidden,
        )

    _name = ""  # that of the first product

    def _lstm(self, terms: Polynomial) -> tuple[str, str, list[_Linear], Ids]:
        """h = o squash(c), and c = f c + i g."""
        ((factors, weight),) = terms.items()
        for output, squashed in (
            itertools.permutations(factors) if len(factors) == 2 and weight == 1 else ()
        ):
            update, (c,) = self._function(self._ids(squashed))
            if not all(int(each) in self._before for each in c.flat):
                continue
            old, parts = self._old(c).tobytes(), self._polynomial(c)
            kept, added = (
                sorted(parts, key=lambda key: old not in key) if len(parts) == 2 else ((), ())
            )
            if old not in kept or {len(kept), len(added)} != {2} or set(parts.values()) != {1}:
                continue
            (gate, o), (forget, f) = (
                self._activation(output),
                self._activation(kept[kept.index(old) - 1]),
            )
            (first, i), (second, g) = sorted(
                map(self._activation, added), key=lambda each: each[0] != gate
            )
            if (forget, first, second) == (gate, gate, update):
                return gate, update, [i, f, g, o], c
        raise _NoCell

    def _gru(self, terms: Polynomial) -> tuple[str, str, list[_Linear], Any]:
        """h = z h + (1 - z) g. With 1 - z in place of z, the sign of the gate's sum changes."""
        h = self._h.tobytes()
        for z, g in itertools.permutations({factor for key in terms for factor in key} - {h}, 2):
            for sign, alone in [(1, g), (-1, h)]:
                if terms == {(alone,): 1, _key(z, h): sign, _key(z, g): -sign}:
                    (gate, keep), (update, total) = self._activation(z), self._activation(g)
                    if sign == 1 or gate in ("sigmoid", "hard_sigmoid"):
                        reset, candidate, inner = self._reset(total, gate)
                        return gate, update, [keep.times(sign), reset, candidate], inner
        raise _NoCell

    def _reset(self, total: _Linear, gate: str) -> tuple[_Linear, _Linear, Any]:
        """The reset gate's sum, the candidate's without that gate, and any bias inside the reset."""
        for source in (each for ids, _ in total.terms for each in self._trace.owners(ids)):
            call = source.call
            if (
                not call
                or call.options.get("function") is not ops.multiply
                or len(call.inputs) != 2
            ):
                continue
            if source.ids.size != self._h.size:
                continue
            product = source.ids.reshape(self._h.shape)
            matrix, rest = total.parted(product)
            for r, other in itertools.permutations(self._operands(product)[1]):
                if self._function(r)[0] != gate or rest.parted(self._h)[0].any():
                    continue
                reset = self._activation(r.tobytes())[1]
                if np.array_equal(other, self._h):
                    return reset, rest.plus(_Linear([(self._h, matrix)])), None
                inner = self._linear(other)
                own, more = inner.parted(self._h)
                if not more.terms and np.array_equal(matrix, np.eye(len(matrix))):
                    return reset, rest.plus(_Linear([(self._h, own)])), inner.bias
        raise _NoCell

    def _old(self, ids: Ids) -> Ids:
        if not all(int(each) in self._before for each in ids.flat):
            raise _NoCell
        return np.reshape([self._before[int(each)] for each in ids.flat], ids.shape)

    def _ids(self, factor: bytes) -> Ids:
        return np.frombuffer(factor, np.int64).reshape(self._h.shape)

    def _operands(self, ids: Ids) -> tuple[Any, list[Any]]:
        """The function that makes each of the ids, and what it gets for them: ids or a number."""
        owners = self._trace.owners(ids)
        call = owners[0].call if len(owners) == 1 and ids.all() else None
        if not call or call.make is not elementwise.entrywise:
            return None, []
        tensors = (
            np.broadcast_to(x, owners[0].shape).ravel()[ids - owners[0].first] for x in call.inputs
        )
        return call.options["function"], [
            next(tensors) if n is None else n for n in call.options["numbers"]
        ]

    def _function(self, ids: Ids) -> tuple[Any, list[Any]]:
        function, operands = self._operands(ids)
        return (function, operands) if function in ACTIVATIONS else (None, [np.zeros_like(ids)])

    def _activation(self, factor: bytes) -> tuple[str, _Linear]:
        function, (total,) = self._function(self._ids(factor))
        if not function:
            raise _NoCell
        return function, self._linear(total)

    def _polynomial(self, x: Any, depth: int = _DEEPEST) -> Polynomial:
        if not isinstance(x, np.ndarray):
            return {(): x}
        function, operands = self._operands(x) if depth else (None, [])
        if function not in (ops.add, ops.subtract, ops.multiply, ops.negative):
            return {(x.tobytes(),): 1}
        *left, right = (self._polynomial(each, depth - 1).items() for each in operands)
        if function is ops.multiply:
            terms = [(_key(*a, *b), u * v) for (a, u), (b, v) in itertools.product(left[0], right)]
        else:
            terms = [
                *itertools.chain(*left),
                *((b, v if function is ops.add else -v) for b, v in right),
            ]
        if len(terms) > _DEEPEST:
            raise _NoCell
        sums = {key: sum(v for own, v in terms if own == key) for key, _ in terms}
        return {key: weight for key, weight in sums.items() if weight}

    def _linear(self, x: Any, depth: int = _DEEPEST) -> _Linear:
        if not isinstance(x, np.ndarray):
            return _Linear([], x)
        if (constant := self._trace.values(x)) is not None and (constant == constant[0]).all():
            return _Linear([], constant[0])
        function, operands = self._operands(x) if depth else (None, [])
        if function in (ops.add, ops.subtract):
            left, right = (self._linear(each, depth - 1) for each in operands)
            return left.plus(right.times(1 if function is ops.add else -1))
        if function is ops.multiply and not all(isinstance(each, np.ndarray) for each in operands):
            ids, factor = operands if isinstance(operands[0], np.ndarray) else operands[::-1]
            return self._linear(ids, depth - 1).times(factor)
        source, *others = self._trace.owners(x)
        if (
            depth
            and not others
            and x.all()
            and (call := source.call)
            and call.make in (products.dense, elementwise.affine)
        ):
            rows, columns = np.divmod(x - source.first, source.shape[-1])
            offset = call.options["offset"]
            is_plain = (rows == rows[:, :1]).all() and (columns == columns[0]).all()
            if is_plain and all(
                w is None or np.size(w) == source.shape[-1]
                for w in (offset, call.options.get("scale"))
            ):
                inputs = call.inputs[0].reshape(-1, call.inputs[0].shape[-1])[rows[:, 0]]
                bias = _Linear([], 0.0 if offset is None else offset.ravel()[columns[0]])
                if call.make is elementwise.affine:
                    scale = call.options["scale"]
                    inner = self._linear(inputs[:, columns[0]], depth - 1)
                    return inner.times(1 if scale is None else scale.ravel()[columns[0]]).plus(bias)
                if len(kernel := call.options["kernel"]) == 1:
                    self._name = self._name or call.name
                    return _Linear([(inputs, kernel[0][:, columns[0]])], bias.bias)
        return _Linear([(x, np.eye(x.shape[1]))])


def _key(*factors: bytes) -> tuple[bytes, ...]:
    return tuple(sorted(factors))
