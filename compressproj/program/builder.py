"""Builds a program. Computing with a `Tensor` appends operations to that tensor's `Builder`."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from compressproj.program import operations as op
from compressproj.program.matrices import Selection, StoredMatrix
from compressproj.program.operations import Function, Operation, Value

MOST_WIDTH = 2**24  # The runtime's limit. Up to it, a float holds every whole number.

Made = TypeVar("Made")


class Unsupported(Exception):
    """A layer cannot become part of a program, or a program cannot be written in some format.

    `reason` is a clause such as "it pads the batch". `path` names the layer, once that is known.
    """

    remedy: str | None = None  # What a user can do, if there is more to say than to replace it.

    def __init__(self, reason: str, path: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.path = reason, path


def check_width(width: int) -> None:
    if not 1 <= width <= MOST_WIDTH:
        raise Unsupported(f"it makes rows of {width:,} numbers, not 1 to {MOST_WIDTH:,}")


class Shortcut(NamedTuple):
    """`plain` can stand in for another value, at the steps where `real` is not 0."""

    plain: Value
    real: Value


class Builder:
    """Collects a program's operations. Each gets the `name` of the layer that is being lowered.

    `max_steps` is how far the user wants attention without a window to stream, and `for_stream`
    says that the user has asked for a stream.
    """

    def __init__(self, max_steps: int | None = None, for_stream: bool = False) -> None:
        self.max_steps, self.for_stream = max_steps, for_stream
        self.shortcuts: dict[Value, Shortcut] = {}
        self.operations: list[Operation] = []
        self.name = ""
        # For a sequence, the sequences of their own length from which its length follows.
        self._timings: dict[Value, frozenset[Value]] = {}
        self._clocks: dict[frozenset[Value], Value] = {}
        self._made: dict[Hashable, Any] = {}

    def add(self, operation: Operation, inputs: Sequence["Tensor"], results: list[Value]) -> None:
        for value in results:
            check_width(value.width)
        operation.name, operation.results = self.name, results
        operation.inputs = [tensor.value for tensor in inputs]
        self.operations.append(operation)
        read = operation.inputs[:1] if isinstance(operation, op.Attention) else operation.inputs
        timing = frozenset().union(*(self._timings.get(x, {x}) for x in read if x.sequence))
        for y in results:
            if y.sequence and timing and operation.keeps_length:
                self._timings[y] = timing
                self._clocks.setdefault(timing, y if len(timing) > 1 else next(iter(timing)))

    def clock(self, sequence: Value) -> Value:
        """The earliest value that is sure to have as many steps as `sequence`."""
        return self._clocks[self._timings[sequence]] if sequence in self._timings else sequence

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What `make` gave when `key` was first asked for, so that layers can share it."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, array: np.ndarray) -> "Tensor":
        """The same array for each example."""
        value = Value(array.size, False)
        self.add(op.Constant(np.asarray(array, np.float32).ravel()), [], [value])
        return Tensor(self, value, array.shape, False)


Operand: TypeAlias = "Tensor | np.ndarray | float"


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A value, as Keras sees it: `[batch, steps, *features]` if `timed`, else `[batch, *features]`.

    `steps` is None unless the length is fixed. Inside a `TimeDistributed`, a tensor is not timed
    although its value is a sequence.
    """

    builder: Builder
    value: Value
    features: tuple[int, ...]
    timed: bool
    steps: int | None = None
    mask: "Tensor | None" = None

    __array_ufunc__ = None  # NumPy then leaves `array * tensor` to the methods below.

    @property
    def rank(self) -> int:
        return 1 + self.timed + len(self.features)

    def feature_axis(self, axis: int) -> int:
        """The place in `features` of one of Keras' positive axes. It is negative for the steps."""
        return axis - 2 if self.timed else axis - 1

    def changed(self, operation: Operation, features: Sequence[int], *others: "Tensor") -> "Tensor":
        """The result of an operation that makes one row of `features` from each row."""
        sequence = any(tensor.value.sequence for tensor in (self, *others))
        value = Value(math.prod(features), sequence)
        self.builder.add(operation, [self, *others], [value])
        return Tensor(self.builder, value, tuple(features), self.timed, self.steps)

    def resampled(
        self, operation: Operation, features: Sequence[int], *others: "Tensor"
    ) -> "Tensor":
        """The result of an operation that gives a sequence of another length."""
        return dataclasses.replace(self.changed(operation, features, *others), steps=None)

    def summarised(self, operation: Operation, *others: "Tensor") -> "Tensor":
        """The result of an operation that makes one row from a whole sequence."""
        value = Value(self.value.width, False)
        self.builder.add(operation, [self, *others], [value])
        return Tensor(self.builder, value, self.features, False)

    def shaped(self, *features: int) -> "Tensor":
        assert math.prod(features) == self.value.width
        return dataclasses.replace(self, features=features)

    def masked(self, mask: "Tensor | None") -> "Tensor":
        return dataclasses.replace(self, mask=mask)

    def numbered(self) -> np.ndarray:
        """The number of each feature, in the shape of the features."""
        return np.arange(self.value.width).reshape(self.features)

    def gathered(self, numbers: np.ndarray) -> "Tensor":
        """Those features of each row, in the shape of `numbers`. A -1 gives a zero."""
        if (numbers < 0).any():
            return self.changed(op.Assemble(Selection(numbers.ravel() + 1)), numbers.shape)
        if np.array_equal(numbers.ravel(), np.arange(self.value.width)):
            return self.shaped(*numbers.shape)
        return self.changed(op.Gather(Selection(numbers.ravel())), numbers.shape)

    def spread(self) -> "Tensor":
        """This sequence, with its first axis of features merged into the steps."""
        count, *features = self.features
        return self.resampled(op.Spread(count), features) if count > 1 else self.shaped(*features)

    def as_sequence(self) -> "Tensor":
        """This tensor, with the axis after the batch as the steps."""
        if self.timed:
            return self
        if self.value.sequence or not self.features:
            raise Unsupported("it takes another axis than the sequence's own for time")
        steps, *features = self.features
        value = Value(math.prod(features), True)
        self.builder.add(op.Unflatten(steps), [self], [value])
        return Tensor(self.builder, value, tuple(features), True, steps, self.mask)

    def as_row(self) -> "Tensor":
        """This tensor, with any steps among the features."""
        if not self.timed:
            return self
        if self.steps is None:
            raise Unsupported("it needs a fixed number of steps, which keras.Input can declare")
        value = Value(self.steps * self.value.width, False)
        self.builder.add(op.Flatten(self.steps), [self], [value])
        return Tensor(self.builder, value, (self.steps, *self.features), False, mask=self.mask)

    def with_last_axis(self) -> "Tensor":
        """This tensor, in a form whose last axis is one of features."""
        if not self.features and not self.timed:
            raise Unsupported("it works across the batch")
        return self if self.features else self.as_row()

    def map(self, name: str, a: float = 0.0, b: float = 0.0) -> "Tensor":
        """The program's function `name` of each number. `a` and `b` are its parameters."""
        return self.changed(op.Unary(Function(name, float(a), float(b))), self.features)

    def __add__(self, other: Operand) -> "Tensor":
        return combine("add", self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return combine("subtract", self, other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return combine("subtract", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return combine("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return combine("divide", self, other)

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return combine("divide", other, self)

    def __neg__(self) -> "Tensor":
        return self * -1

    def __lt__(self, other: "Tensor | float") -> "Tensor":
        return combine("less", self, other)

    def __gt__(self, other: "Tensor | float") -> "Tensor":
        return combine("less", other, self)

    __radd__, __rmul__ = __add__, __mul__


def combine(function: str, left: Operand, right: Operand) -> Tensor:
    """A function of two arrays that broadcast as in NumPy. At least one is a tensor."""
    tensor, other = (left, right) if isinstance(left, Tensor) else (right, left)
    assert isinstance(tensor, Tensor)
    if not isinstance(other, Tensor) and np.size(other) == 1 and np.ndim(other) <= tensor.rank:
        number = float(np.asarray(other).item())
        sign = 1 if tensor is left else -1
        affine = {
            "add": (1, number),
            "subtract": (sign, -sign * number),
            "multiply": (number, -0.0),  # Adding 0.0 would lose the sign of a zero.
        }
        if function in affine:
            return tensor.map("affine", *affine[function])
    sides = [_as_tensor(side, tensor) for side in (left, right)]
    timed = any(side.timed for side in sides)
    if timed:
        sides = [_by_step(side) for side in sides]
    features = np.broadcast_shapes(*(side.features for side in sides))
    first, second = (
        side if side.value.width == 1 else side.gathered(np.broadcast_to(side.numbered(), features))
        for side in sides
    )
    result = first.changed(op.Binary(function), features, second)
    return dataclasses.replace(result, timed=timed, steps=_common_steps(sides) if timed else None)


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    kept = combine("keep", yes, condition)
    if not isinstance(no, Tensor) and np.ndim(no) == 0 and no == 0:
        return kept
    return kept + combine("keep", no, combine("equal", condition, 0.0))


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """All the features of the parts, on one axis. The parts are all timed, or none is."""
    first, *others = parts
    if not others:
        return first.shaped(first.value.width)
    return first.changed(op.Concatenate(), [sum(part.value.width for part in parts)], *others)


def zero_beside(x: Tensor) -> Tensor:
    """A single feature of 0 for each row of `x`."""
    return x.gathered(np.array([-1]))


def positions(x: Tensor, rates: np.ndarray | None = None) -> Tensor:
    """The number of each step of `x`, or with `rates` an angle for each of them."""
    x = x.as_sequence()
    clock = x.builder.clock(x.value)
    earliest = Tensor(x.builder, clock, (clock.width,), True, x.steps)
    if rates is None:
        return earliest.changed(op.Positions(op.NO_FLOATS), ())
    return earliest.changed(op.Positions(np.ravel(rates).astype(np.float32)), rates.shape)


def by_position(x: Tensor, rows: np.ndarray) -> Tensor:
    """Row t for step t of `x`. A run fails if it has more steps than there are rows."""
    builder, name, numbers = x.builder, x.builder.name, positions(x)
    builder.name = f"{name}, which has positions for {len(rows):,} steps"
    table = StoredMatrix.dense(rows.reshape(len(rows), -1))
    found = numbers.changed(op.Lookup(table), rows.shape[1:])
    builder.name = name
    return found


def _as_tensor(operand: Operand, beside: Tensor) -> Tensor:
    if isinstance(operand, Tensor):
        if operand.rank != beside.rank:
            raise Unsupported("it combines tensors of different ranks, and so mixes the examples")
        return operand
    array = np.asarray(operand, np.float32)
    array = array.reshape((1,) * (beside.rank - array.ndim) + array.shape)
    if array.ndim > beside.rank or len(array) > 1:
        raise Unsupported("it has a constant with an axis for the batch")
    if beside.timed and array.shape[1] == beside.steps != 1:
        return by_position(beside, array[0])
    return beside.builder.constant(array[0])


def _by_step(side: Tensor) -> Tensor:
    """One side of an operation on sequences. An axis of one step stands for all the steps."""
    if not side.timed and side.features[0] == 1:
        return side.shaped(*side.features[1:])
    return side.as_sequence()


def _common_steps(sides: Sequence[Tensor]) -> int | None:
    """The fixed length of the result, if a side has one. A single step broadcasts."""
    lengths = [side.steps for side in sides if side.timed and side.steps != 1]
    return next(filter(None, lengths), None) if lengths else 1
