"""Makes the Keras layers for the calls of a trace that some outputs need."""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from compressproj.importers.onnx import state
from compressproj.importers.onnx.trace import Call, Clock, Ids, Refusal, Source, Trace
from compressproj.layers.frames import Constant, Select
from compressproj.models.recording import one_line


class New:
    """Makes layers. One with weights gets the current `name`, and any other its kind after that."""

    def __init__(self) -> None:
        self.name = ""
        self._names: set[str] = set()
        self._tied: dict[tuple, keras.Layer] = {}

    def __call__(
        self,
        kind: type,
        *arguments: Any,
        weights: Sequence[Any] = (),
        tied: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        """A function that calls the layer. If `tied`, one layer serves for equal weights."""
        arrays = [np.asarray(each, np.float32) for each in weights]
        key = kind, *map(_digest, arrays if tied else ())
        if tied and key in self._tied:
            return self._tied[key]
        name = self.unique(self.name if weights else f"{self.name}.{kind.__name__.lower()}")
        layer = self._tied[key] = kind(*arguments, **options, name=name)

        def call(*positional: Any, **named: Any) -> Any:
            outputs = layer(*positional, **named)
            layer.set_weights(arrays)
            return outputs

        return call

    def unique(self, name: str) -> str:
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        self._names.add(found := next(each for each in names if each not in self._names))
        return found


class Raiser:
    """Keeps the tensor of each source that has been made."""

    def __init__(self, trace: Trace) -> None:
        self.new, self._trace = New(), trace
        self._tensors: dict[Source, KerasTensor] = {}
        self._made: dict[tuple, KerasTensor] = {}
        self._lines: dict[bytes, Ids] = {}

    def add_input(self, source: Source, x: KerasTensor) -> None:
        self._tensors[source] = self._shaped(x, source.shape, source.clock)

    def output(self, ids: Ids, clock: Clock | None) -> KerasTensor:
        """`[batch, *ids.shape]`, with the steps of any `clock` after the batch."""
        result = Source("output", 0, ids.shape, np.dtype(np.float32), clock)
        path = [Call("output", lambda _, x: x, [ids], {}, clock, [result])]
        while path:  # A chain of calls can be longer than Python's stack.
            call = path[-1]
            call.inputs = [state.settled(self._trace, x, self._lines) for x in call.inputs]
            needed = [source for x in call.inputs for source in self._trace.owners(x)]
            needed += [self._trace.clocks[call.clock]] if call.clock else []
            missing = [
                s.call
                for s in needed
                if s.call and s not in self._tensors and s not in call.results
            ]
            if not missing:
                self._make(path.pop())
            elif missing[0] in path:
                raise _cycle(path[path.index(missing[0]) :])
            else:
                path.append(missing[0])
        return self._tensors[result]

    def _make(self, call: Call) -> None:
        self.new.name = call.name
        try:
            own = [self._trace.clock_of([ids]) for ids in call.inputs]
            broadcasts = call.broadcasts and call.clock in own
            pairs = zip(call.inputs, own, strict=True)
            given = [
                ops.expand_dims(self._tensor(ids, None), 1)
                if broadcasts and call.clock and not clock
                else self._tensor(ids, call.clock or clock)
                for ids, clock in pairs
            ]
            results = keras.tree.flatten(call.make(self.new, *given, **call.options))
        except (Refusal, ValueError, TypeError) as error:
            of_keras = Refusal(f"Keras has no layer for it ({one_line(error)})")
            fault = error if isinstance(error, Refusal) else of_keras
            fault.node = call.name
            raise fault from None
        for source, y in zip(call.results, results, strict=True):
            self._tensors[source] = self._shaped(y, source.shape, source.clock)

    def _tensor(self, ids: Ids, clock: Clock | None) -> KerasTensor:
        """By the plainest means that there are, since `cp.narrow` follows units through those."""
        key = _digest(ids), clock
        if key not in self._made:
            self._made[key] = self._assembled(ids, clock)
        return self._made[key]

    def _assembled(self, ids: Ids, clock: Clock | None) -> KerasTensor:
        owners = self._trace.owners(ids)
        if (values := self._trace.values(ids)) is not None:
            return self._constant(values, clock)
        if len(owners) == 1 and ids.all() and (y := self._boxed(owners[0], ids, clock)) is not None:
            return y
        columns = np.searchsorted(
            [s.first for s in owners], ids.reshape(-1, *ids.shape[-1:]), "right"
        )
        if ids.ndim and ids.all() and len(owners) > 1 and (columns == columns[0]).all():
            cuts = np.flatnonzero(np.diff(columns[0])) + 1
            if len(cuts) < 2 * len(owners):
                parts = [self._tensor(part, clock) for part in np.split(ids, cuts, -1)]
                return self.new(layers.Concatenate)(parts)
        parts, places, taken = [], np.full(ids.shape, -1), 0
        for source in owners:
            own = (ids >= source.first) & (ids < source.first + math.prod(source.shape))
            used = source.ids.ravel() if source.constant is None else np.unique(ids[own])
            parts.append(self._tensor(used, clock))
            places[own], taken = taken + np.searchsorted(used, ids[own]), taken + len(used)
        return self.new(Select, places)(
            self.new(layers.Concatenate)(parts) if len(parts) > 1 else parts[0]
        )

    def _boxed(self, source: Source, ids: Ids, clock: Clock | None) -> KerasTensor | None:
        """The tensor by a slice and a transpose, if those can give it."""
        key: list[int | slice] = []
        firsts = []  # For each axis that stays, how many entries come before its place changes.
        by_axis = np.unravel_index(ids.ravel() - source.first, source.shape)
        for places, size in zip(by_axis, source.shape, strict=True):
            start, last = int(places[0]), int(places[-1])
            first = int(np.argmax(places != start))
            step = int(places[first]) - start
            stop = last + (1 if step > 0 else -1)
            if not step:
                key.append(-1 if start == size - 1 > 0 else start)
                continue
            is_whole = (start, stop, step) == (0, size, 1)
            key.append(np.s_[:] if is_whole else slice(start, stop if stop >= 0 else None, step))
            firsts.append(first)
        order = np.argsort(firsts)[::-1].tolist()
        if not np.array_equal(source.ids[(*key, ...)].transpose(order).ravel(), ids.ravel()):
            return None
        x, leading = self._tensors[source], 1 + bool(source.clock)
        is_all = np.array_equal(source.ids.ravel(), ids.ravel())
        if not is_all and any(each != np.s_[:] for each in key):
            x = x[(*[np.s_[:]] * leading, *key)]
        if order != sorted(order):
            axes = *range(1, leading), *(axis + leading for axis in order)
            x = self.new(layers.Permute, axes)(x)
        x = self._shaped(x, ids.shape, source.clock)
        if clock and not source.clock:  # It is the same at each step.
            zeros = self._constant(np.zeros([1] * ids.ndim, source.dtype), clock)
            x = (ops.logical_or if source.dtype == bool else ops.add)(ops.expand_dims(x, 1), zeros)
        return x

    def _constant(self, values: np.ndarray, clock: Clock | None) -> KerasTensor:
        like = self._tensors[self._trace.clocks[clock] if clock else next(iter(self._tensors))]
        name, self.new.name = self.new.name, f"{self.new.name}.constant"
        options: dict[str, Any] = {"trainable": False, "weights": [values.ravel()]}
        y = self.new(Constant, values.shape, bool(clock), **options)(like)
        self.new.name = name
        return y if values.dtype.kind == "f" else ops.cast(y, values.dtype.name)

    def _shaped(self, x: KerasTensor, shape: Sequence[int], clock: Clock | None) -> KerasTensor:
        leading = 1 + bool(clock)
        own = x.shape[leading:]
        if tuple(own) == tuple(shape):
            return x
        if [n for n in own if n != 1] != [n for n in shape if n != 1]:
            return self.new(layers.Reshape, (*[-1] * bool(clock), *shape))(x)
        ones = [leading + axis for axis, size in enumerate(own) if size == 1]
        x = ops.squeeze(x, ones) if ones else x
        for axis in (leading + axis for axis, size in enumerate(shape) if size == 1):
            x = ops.expand_dims(x, axis)
        return x


def _digest(array: np.ndarray) -> tuple[bytes, tuple[int, ...]]:
    return hashlib.sha256(array.tobytes()).digest(), array.shape


def _cycle(calls: Sequence[Call]) -> Refusal:
    line = next((call for call in calls if call.make is state.history), calls[0])
    names = ", ".join(dict.fromkeys(call.name for call in calls[::-1] if call is not line))
    return Refusal(
        f"the state {line.name!r} goes round through {names}, which are no LSTM, GRU or RNN, and "
        "no delay line",
        "If it is in `state`, leave it out there, so that it stays an input and an output",
    )
