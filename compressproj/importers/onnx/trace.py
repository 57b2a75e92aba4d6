"""What the reader knows of a file's tensors, and the calls that will become layers.

Every number that the model computes for one example has an *id*. A tensor of the file is a `View`,
which is an array of ids. So a transpose, a slice or a scatter changes only that array, and a layer
can take its input in the order in which the numbers already lie.

The length of a free axis is not known. It is followed through several made-up lengths, the
*trials*, and a `Clock` has its value in each.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from compressproj.program.builder import MOST_WIDTH

Clock: TypeAlias = tuple[int, ...]
Size: TypeAlias = int | Clock
Ids: TypeAlias = np.ndarray  # The id 0 is a zero.

STEP_CLOCK: Clock = (0, 0)  # The steps of a file that is one step. None of its tensors has them.

_MOST_IDS = 2**28  # in all tensors together


class Refusal(Exception):
    """The file cannot be read. `reason` is a clause, such as "it has peepholes"."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.node = reason, remedy, ""


class NeedsLength(Refusal):
    """The node could be read if the free axis had a fixed size."""


def size_of(trials: Sequence[int]) -> Size:
    return int(trials[0]) if len(set(trials)) == 1 else tuple(map(int, trials))


def relabelled(array: np.ndarray, labels: Sequence[Any], wanted: Sequence[Any]) -> np.ndarray:
    """With its axes, which have those `labels`, as `wanted`. Axes of size 1 come and go."""
    labels = list(labels)
    order = [labels.index(each) for each in wanted if each in labels]
    sizes = [array.shape[labels.index(each)] if each in labels else 1 for each in wanted]
    return array.transpose(order + [a for a in range(array.ndim) if a not in order]).reshape(sizes)


@dataclasses.dataclass(frozen=True, eq=False)
class Varying:
    """A small tensor that follows from the lengths alone: its value in each trial, stacked."""

    trials: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.trials.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.trials.dtype


class Timing(NamedTuple):
    """Where a view's steps are. Its ids are those of one step.

    A step has one entry of the `axis`, unless a reshape has merged others into it. Those are then
    in the order `[outer][steps][inner]`.
    """

    axis: int
    clock: Clock
    inner: int = 1


@dataclasses.dataclass(eq=False)
class View:
    """A tensor of the file. The last two fields are for `idioms.py`."""

    trace: "Trace"
    ids: Ids
    dtype: np.dtype
    timing: Timing | None = None
    formula: tuple[Any, ...] = ()
    curves: dict["View", np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[Size, ...]:
        sizes: list[Size] = list(self.ids.shape)
        if timing := self.timing:
            sizes[timing.axis] = tuple(self.ids.shape[timing.axis] * n for n in timing.clock)
        return tuple(sizes)

    @property
    def ndim(self) -> int:
        return self.ids.ndim

    @property
    def time(self) -> int | None:
        return self.timing.axis if self.timing else None

    @property
    def clock(self) -> Clock | None:
        return self.timing.clock if self.timing else None

    def with_ids(self, ids: Ids) -> "View":
        return View(self.trace, ids, self.dtype, self.timing)

    def aligned(self, labels: Sequence[object], wanted: Sequence[object]) -> "View":
        """With its ids `relabelled`."""
        timing = self.timing and self.timing._replace(axis=wanted.index(labels[self.timing.axis]))
        return View(self.trace, relabelled(self.ids, labels, wanted), self.dtype, timing)

    def order(self) -> list[int]:
        """The axes from the outermost to the innermost, as the numbers lie in the model."""

        def stride(axis: int) -> float:
            middle = [np.s_[:] if a == axis else n // 2 for a, n in enumerate(self.ids.shape)]
            gaps = np.diff(np.unique(self.ids[tuple(middle)]))
            return gaps.min() if gaps.size else math.inf

        return sorted(range(self.ndim), key=lambda axis: -stride(axis))


Value: TypeAlias = View | Varying | np.ndarray


@dataclasses.dataclass(eq=False)
class Source:
    """A tensor of the Keras model, `[batch, *shape]`, with steps after the batch if it has a clock.

    It is an input, a `constant`, the result of a `call`, or a state. A state holds what the ids
    `next` had a step before, and at the first step `initial`.
    """

    name: str
    first: int
    shape: tuple[int, ...]
    dtype: np.dtype
    clock: Clock | None
    constant: np.ndarray | None = None
    call: "Call | None" = None
    next: Ids | None = None
    initial: Ids | None = None

    @property
    def ids(self) -> Ids:
        return np.arange(self.first, self.first + math.prod(self.shape)).reshape(self.shape)


@dataclasses.dataclass(eq=False)
class Call:
    """`make(new, *tensors, **options)` gives the results. `new` is `raising.New`.

    Each tensor has the steps of any `clock`, or if the call `broadcasts` perhaps a single one.
    """

    name: str
    make: Callable[..., Any]
    inputs: list[Ids]
    options: dict[str, Any]
    clock: Clock | None
    results: list[Source]
    broadcasts: bool = False


class Trace:
    """Hands out ids. Each new call gets the `name` of the node that is being read."""

    def __init__(self) -> None:
        self.name = ""
        self.sources: list[Source] = []
        self.clocks: dict[Clock, Source] = {}  # For each, the first tensor that has its steps.
        self.windows: dict[int, list[np.ndarray]] = {}  # of Fourier transforms, by their size
        self._firsts, self._end = [0], 1

    def source(
        self, shape: Sequence[int], dtype: Any = np.float32, clock: Clock | None = None
    ) -> Source:
        check_size(shape)
        dtype = np.dtype(np.float32 if dtype == np.float64 else dtype)
        source = Source(self.name, self._end, tuple(map(int, shape)), dtype, clock)
        self.sources.append(source)
        self._firsts.append(self._end)
        self._end += math.prod(shape)
        if self._end > _MOST_IDS:
            raise Refusal(f"the file computes over {_MOST_IDS:,} numbers for one example")
        if clock:
            self.clocks.setdefault(clock, source)
        return source

    def state(self, shape: Sequence[int], clock: Clock, initial: Ids | None = None) -> Source:
        """A state, whose `next` is still to be set."""
        source = self.source(shape)
        source.clock, source.initial = clock, initial
        source.next = source.ids
        return source

    def owners(self, ids: Ids) -> list[Source]:
        """The sources of those ids, in the order in which they were made."""
        ends = [ids.min(initial=self._end), ids.max(initial=0)]
        found = np.unique(np.searchsorted(self._firsts, ends, "right"))
        if len(found) > 1:
            found = np.unique(np.searchsorted(self._firsts, ids, "right"))
        return [self.sources[number - 2] for number in found if number > 1 and ids.size]

    def of_states(self, ids: Ids, field: Literal["next", "initial"]) -> tuple[Ids, np.ndarray]:
        """`ids` with that field in place of each that is a state's, and which ones are."""
        found, is_state = np.array(ids), np.zeros(ids.shape, bool)
        for source in (each for each in self.owners(ids) if each.next is not None):
            own = (ids >= source.first) & (ids < source.first + math.prod(source.shape))
            table = getattr(source, field)
            found[own] = 0 if table is None else table.ravel()[ids[own] - source.first]
            is_state |= own
        return found, is_state

    def values(self, ids: Ids) -> np.ndarray | None:
        """What the ids hold, if they are all constant."""
        owners = self.owners(ids)
        constants = [(s.first, s.constant) for s in owners if s.constant is not None]
        if len(constants) < len(owners):
            return None
        found = np.zeros(ids.shape, owners[0].dtype if owners else np.float32)
        for first, constant in constants:
            own = (ids >= first) & (ids < first + constant.size)
            found[own] = constant.ravel()[ids[own] - first]
        return found

    def view(self, value: Value | float, dtype: Any = None) -> View:
        if isinstance(value, View):
            return value
        if isinstance(value, Varying):
            raise NeedsLength("it computes with the length of the free axis")
        array = np.asarray(value, dtype)
        if not array.any():
            return View(self, np.zeros(array.shape, np.int64), array.dtype)
        source = self.source([array.size], array.dtype)
        source.constant = array
        return View(self, np.where(array == 0, 0, source.ids.reshape(array.shape)), array.dtype)

    def clock_of(self, inputs: Sequence[Ids], given: Clock | None = None) -> Clock | None:
        clocks = {given, *(source.clock for ids in inputs for source in self.owners(ids))} - {None}
        if len(clocks) > 1:
            raise NeedsLength("it combines sequences whose lengths may differ")
        return clocks.pop() if clocks else None

    def add(
        self,
        make: Callable[..., Any],
        inputs: Sequence[Ids],
        shape: Sequence[int],
        dtype: Any = np.float32,
        clock: Clock | None | Literal["their own"] = None,
        gives: Clock | None | Literal["the same"] = "the same",
        **options: Any,
    ) -> Source:
        """The result of a new call, whose inputs have that `clock`. It `gives` its own."""
        common = None if clock == "their own" else self.clock_of(inputs, clock)
        result = self.source(shape, dtype, common if gives == "the same" else gives)
        result.call = Call(self.name, make, list(inputs), options, common, [result])
        if result.clock and result.clock != common:
            first = self.clocks[result.clock]
            if first.call and first.call.clock == first.clock:  # It has its steps from a state.
                self.clocks[result.clock] = result
        return result


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_WIDTH:
        raise Refusal(
            f"it makes a tensor of the shape {tuple(shape)}, and one example may have "
            f"{MOST_WIDTH:,} numbers in each",
            "Give smaller shapes, or leave the axis of time free",
        )
