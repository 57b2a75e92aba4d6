"""The ports of a stream's state, and the part of them that each operation reads and writes."""

import math
from fractions import Fraction

import onnx
from onnx import helper

from compressproj.export.onnx import GUARDED, attention
from compressproj.export.onnx.nodes import Name, Nodes, State
from compressproj.program.builder import MOST_WIDTH
from compressproj.program.operations import Attention, Operation, Value

_DIGITS = [1, MOST_WIDTH]  # A position is two digits, each of which float32 holds exactly.


class StatePorts:
    """Lays the fields side by side in `state` and `next_state`, in the order of their reading.

    The operations of one rate take the same steps, so they share one `position`. In an unguarded
    file, that and each of attention's caches have ports of their own, as in one written by hand.
    """

    def __init__(self, n: Nodes, rates: dict[Value, Fraction]) -> None:
        self._n, self._rates = n, rates
        self._size = 0
        self._next: dict[int, Name] = {}  # Each field's next value, by its place in `state`.
        self._places: dict[tuple[Operation, str], int] = {}
        self._positions: dict[Fraction, Name] = {}
        self._own_ports: list[tuple[onnx.ValueInfoProto, onnx.ValueInfoProto]] = []

    def read(self, operation: Operation, chunk: Name) -> State:
        """The fields of an operation whose first input is `chunk`.

        A `position` is that of each step, as `[batch, steps, 1]`, and comes with `chunk_steps`.
        """
        state = {}
        for field, width in operation.state.items():
            if field == "position":
                rate = self._rates[operation.inputs[0]]
                steps = state["chunk_steps"] = self._n.size(chunk, 1)
                known = self._positions.get(rate)
                state[field] = self._positions[rate] = known or self._counted(steps)
            elif _has_own_ports(operation, field):
                state[field] = self._n.new_name(field)
            else:
                self._places[operation, field] = self._size
                state[field] = self._taken(_shape(operation, field, width))
        return state

    def write(self, operation: Operation, state: State, next_state: State) -> None:
        for field, width in operation.state.items():
            if _has_own_ports(operation, field):
                shape = ["batch", *_shape(operation, field, width)]
                free = [None if size == attention.GROWING else size for size in shape]
                self._own_ports.append((_port(state[field], shape), _port(next_state[field], free)))
            elif field != "position":
                flat = self._n("Reshape", next_state[field], [0, width])
                self._next[self._places[operation, field]] = flat

    def finish(self) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
        """The inputs and the outputs. Call it after the last operation."""
        fields = [self._next[place] for place in sorted(self._next)] or ["state"]
        self._n.nodes.append(helper.make_node("Concat", fields, ["next_state"], axis=1))
        shape: list[str | int] = ["batch", max(self._size, 1)]
        pairs = [(_port("state", shape), _port("next_state", shape)), *self._own_ports]
        return [given for given, _ in pairs], [made for _, made in pairs]

    def _taken(self, shape: list) -> Name:
        begin, self._size = self._size, self._size + math.prod(shape)
        return self._n("Reshape", self._n.part("state", begin, self._size), [0, *shape])

    def _counted(self, steps: Name) -> Name:
        n, place = self._n, self._size
        if GUARDED.get():
            first = n("ReduceSum", n("Mul", n.integers(self._taken([1, 2])), _DIGITS), [2])
            digits = n("Mod", n("Div", n("Add", first, steps), _DIGITS), MOST_WIDTH)
            self._next[place] = n("Reshape", n.floats(digits), [0, 2])
        else:  # One float counts far enough for a comparison.
            first = n.integers(given := n.new_name("position"))
            after = n.floats(n("Add", first, steps))
            self._own_ports.append((_port(given, ["batch", 1, 1]), _port(after, ["batch", 1, 1])))
        return n("Add", first, n.column(steps))


def _has_own_ports(operation: Operation, field: str) -> bool:
    return isinstance(operation, Attention) and field != "position" and not GUARDED.get()


def _shape(operation: Operation, field: str, width: int) -> list:
    return (
        attention.cache_shape(operation, field) if isinstance(operation, Attention) else [1, width]
    )


def _port(name: Name, shape: list) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
