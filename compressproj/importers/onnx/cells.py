"""Recognises an LSTM, a GRU or a plain RNN that is spelled out in products, gates and sums.

The next h is expanded as a polynomial, whose factors are activations and the old state. So the
order in which a file adds and multiplies does not matter, nor how it splits its matrices.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import elementwise, loops
from compressproj.importers.onnx.algebra import Linear, Polynomial, polynomial, term
from compressproj.importers.onnx.elementwise import operands_of
from compressproj.importers.onnx.recurrent import ACTIVATIONS, Cell, cell_options, recurrent
from compressproj.importers.onnx.trace import Call, Ids, Refusal, Source, Trace

_LONGEST_CYCLE = 16  # calls from the old h to the new one


class _NoCell(Exception):
    pass


class _Gates(NamedTuple):
    """A cell's activations, and the sum that each of its gates takes, in Keras' order."""

    kind: type
    gate: str
    update: str
    sums: list[Linear]
    inner_bias: np.ndarray | None = None  # of a GRU, if its reset gate multiplies that too
    c: Ids | None = None  # of an LSTM, after the step


def recognise(trace: Trace) -> None:
    """Each next state that is the h of a cell becomes the result of a recurrent layer."""
    states = [(source.ids, source.next) for source in trace.sources if source.next is not None]
    before = {
        new: old for ids, after in states for old, new in zip(ids.flat, after.flat, strict=True)
    }
    for source in dict.fromkeys(y for _, after in states for y in trace.owners(after)):
        if source.call and source.call.make is elementwise.entrywise and len(source.shape) < 3:
            with contextlib.suppress(_NoCell):
                _Reader(trace, before, source).replace()


def carry(trace: Trace, call: Call, x: Ids, state: Sequence[Ids], c: Sequence[Source]) -> None:
    """Lets a recurrent call carry that state. Any `c` then exists only in it and at its end."""
    initial = [trace.of_states(ids, "initial")[0] for ids in state]
    call.inputs, call.clock = [x, *(initial if any(ids.any() for ids in initial) else ())], None
    call.results = call.results[:1]
    for source in c:
        source.call = Call(call.name, _hidden, [], {}, None, [source])
        for last in (each for each in trace.sources if loops.is_last_step(each, source)):
            call.results, call.options["gives_c"], last.call = [call.results[0], last], True, call


def _hidden(_: Any) -> None:
    raise Refusal("the file reads the c of this LSTM, which Keras' layer keeps to itself")


class _Reader:
    """Raises `_NoCell` unless `source` is a cell's h. `before` has each next state's own id."""

    def __init__(self, trace: Trace, before: dict[int, int], source: Source) -> None:
        self._trace, self._before, self._source = trace, before, source
        self._next = source.ids.reshape(-1, source.shape[-1])
        self._h = self._old(self._next)
        reached = [self._next]
        for _ in range(_LONGEST_CYCLE):
            calls = {s.call for ids in reached for s in trace.owners(ids) if s.call}
            reached = [ids for call in calls for ids in call.inputs]
            if any(self._h.flat[0] in ids for ids in reached):
                return
        raise _NoCell

    def replace(self) -> None:
        h, mask = self._unmasked(self._next)
        terms = polynomial(self._trace, h)
        if len(terms) > 1:
            gates = self._gru(terms)
        elif term(h) in terms:
            update, total = self._activation(h)
            gates = _Gates(layers.SimpleRNN, update, update, [total])
        else:
            gates = self._lstm(terms, mask)
        x, cell = self._cell(gates)
        state = [self._h] if gates.c is None else [self._h, self._old(gates.c)]
        has_initial = any(self._trace.of_states(ids, "initial")[0].any() for ids in state)
        if mask is not None and has_initial:
            raise _NoCell  # Keras would give zeros before the first real step.
        leading, options = self._source.shape[:-1], {"cell": cell, "over_time": True}
        name = next(filter(None, (each.name for each in gates.sums)), self._source.name)
        call = self._source.call = Call(name, recurrent, [], options, None, [self._source])
        x, *state = (ids.reshape(*leading, -1) for ids in (x, *state))
        carry(self._trace, call, x, state, [] if gates.c is None else self._trace.owners(gates.c))
        if mask is not None:
            call.inputs.append(mask[0, 0, ...])
            call.options["masked"] = True

    def _cell(self, gates: _Gates) -> tuple[Ids, Cell]:
        """The cell's input is all that its gates read beside h."""
        recurrents, others = zip(*(each.parted(self._h) for each in gates.sums), strict=True)
        if not (inputs := [ids for each in others for ids, _ in each.terms]):
            raise _NoCell
        x, bias = np.unique(np.hstack(inputs), axis=1), np.hstack([each.bias for each in others])
        if gates.inner_bias is not None:
            bias = np.stack([bias, np.pad(gates.inner_bias, (2 * len(gates.inner_bias), 0))])
        weights = [np.hstack([each.parted(x)[0] for each in others]), np.hstack(recurrents), bias]
        options = cell_options(gates.kind, gates.gate, gates.update, gates.inner_bias is not None)
        return x, Cell(gates.kind, options, weights)

    def _unmasked(self, after: Ids) -> tuple[Ids, Ids | None]:
        """The new value of a state that keeps its old one at padded steps, and the mask."""
        function, operands = operands_of(self._trace, after)
        if function is not ops.where:
            return after, None
        mask, new, old = operands
        if len(mask) > 1 or (mask != mask[0, 0]).any() or not np.array_equal(old, self._old(after)):
            raise _NoCell
        return new, mask

    def _lstm(self, terms: Polynomial, mask: Ids | None) -> _Gates:
        """h = o squash(c), and c = f c + i g."""
        for output, squashed in itertools.permutations(self._factors(terms), 2):
            update, operands = operands_of(self._trace, squashed)
            if update not in ACTIVATIONS or terms != {term(output, squashed): 1}:
                continue
            if (c := self._stored(operands[0], mask)) is None:
                continue
            parts = polynomial(self._trace, operands[0])
            for factors in itertools.permutations(self._factors(parts, self._old(c)), 3):
                if parts == {term(factors[1], self._old(c)): 1, term(factors[0], factors[2]): 1}:
                    names, sums = zip(*map(self._activation, [*factors, output]), strict=True)
                    if names == (names[0], names[0], update, names[0]):
                        return _Gates(layers.LSTM, names[0], update, list(sums), c=c)
        raise _NoCell

    def _stored(self, new: Ids, mask: Ids | None) -> Ids | None:
        """The next state that holds `new`, or with a `mask` holds it at the real steps."""
        if mask is None:
            return new if new.flat[0] in self._before else None
        states = [s for s in self._trace.sources if s.first in self._before]
        for source in (s for s in states if s.shape == self._source.shape):
            ids = source.ids.reshape(new.shape)
            function, operands = operands_of(self._trace, ids)
            if function is ops.where and np.array_equal(operands[:2], [mask, new]):
                return ids
        return None

    def _gru(self, terms: Polynomial) -> _Gates:
        """h = z h + (1 - z) g. With 1 - z in place of z, the sign of the gate's sum changes."""
        for z, g in itertools.permutations(self._factors(terms, self._h), 2):
            for sign, alone in [(1, g), (-1, self._h)]:
                if terms == {term(alone): 1, term(z, self._h): sign, term(z, g): -sign}:
                    (gate, keep), (update, total) = self._activation(z), self._activation(g)
                    if sign == 1 or gate in ("sigmoid", "hard_sigmoid"):
                        reset, candidate, bias = self._reset(total, gate)
                        return _Gates(
                            layers.GRU, gate, update, [keep.times(sign), reset, candidate], bias
                        )
        raise _NoCell

    def _reset(self, total: Linear, gate: str) -> tuple[Linear, Linear, np.ndarray | None]:
        """The reset gate's sum, the candidate's without that gate, and any bias inside it."""
        sources = (each for ids, _ in total.terms for each in self._trace.owners(ids))
        products = (s.ids.reshape(self._h.shape) for s in sources if s.ids.size == self._h.size)
        for product in products:
            function, operands = operands_of(self._trace, product)
            matrix, rest = total.parted(product)
            is_product = function is ops.multiply and all(map(np.ndim, operands))
            if not is_product or rest.parted(self._h)[0].any():
                continue
            for r, other in itertools.permutations(operands):
                if operands_of(self._trace, r)[0] != gate or np.array_equal(r, self._h):
                    continue
                reset, bias = self._activation(r)[1], None
                if not np.array_equal(other, self._h):  # The gate comes after the product.
                    is_whole = np.array_equal(matrix, np.eye(len(matrix)))
                    gated = Linear.of(self._trace, other, len(matrix))
                    own, (more, bias, _) = gated.parted(self._h)
                    if more or not is_whole:
                        continue
                    matrix = own
                return reset, rest._replace(terms=[*rest.terms, (self._h, matrix)]), bias
        raise _NoCell

    def _old(self, ids: Ids) -> Ids:
        if not all(each in self._before for each in ids.flat):
            raise _NoCell
        return np.reshape([self._before[each] for each in ids.flat], ids.shape)

    def _factors(self, terms: Polynomial, *others: Ids) -> list[Ids]:
        """Those of a polynomial, but for the `others`."""
        found = sorted({factor for key in terms for factor in key} - set(term(*others)))
        return [np.frombuffer(factor, np.int64).reshape(self._h.shape) for factor in found]

    def _activation(self, ids: Ids) -> tuple[str, Linear]:
        function, operands = operands_of(self._trace, ids)
        if function not in ACTIVATIONS:
            raise _NoCell
        return function, Linear.of(self._trace, operands[0], ids.shape[1])
