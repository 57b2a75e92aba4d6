"""The kinds of operation. `docs/model-file.md` defines each kind.

An operation's class says all that the formats need to know of it: its fields are those of the
runtime's file in their order, `obstacle` says whether it streams, and `state` what it then carries.
"""

import dataclasses
from fractions import Fraction
from typing import ClassVar, NamedTuple

import numpy as np

from compressproj.program.matrices import Selection, Stages, StoredMatrix

NO_FLOATS = np.zeros(0, np.float32)  # A vector that an operation does without.


@dataclasses.dataclass(eq=False)
class Value:
    """Rows of `width` floats: one for each example, or in a sequence one for each of its steps."""

    width: int
    sequence: bool


class Function(NamedTuple):
    """A function of one number, with its parameters."""

    name: str = "linear"
    a: float = 0.0
    b: float = 0.0


LINEAR = Function()


@dataclasses.dataclass(eq=False)
class Operation:
    """Makes its `results` from its `inputs`. `name` is the path of the layer that it comes from."""

    KIND: ClassVar[str]

    _: dataclasses.KW_ONLY
    name: str = ""
    inputs: list[Value] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)

    @property
    def obstacle(self) -> str | None:
        """Why the operation cannot stream, as in "runs backwards", or None if it can."""
        return None

    @property
    def state(self) -> dict[str, int]:
        """What the operation carries from chunk to chunk: each field's name and width, in order."""
        return {}

    @property
    def rate(self) -> Fraction:
        """In a stream, the steps of the results for each step of the inputs."""
        return Fraction(1)

    @property
    def keeps_length(self) -> bool:
        """Whether each result that is a sequence has as many steps as the inputs."""
        return self.rate == 1 and not isinstance(self, Slice | Join | Regroup)


@dataclasses.dataclass(eq=False)
class Constant(Operation):
    KIND = "constant"
    row: np.ndarray


@dataclasses.dataclass(eq=False)
class Unary(Operation):
    KIND = "unary"
    function: Function


@dataclasses.dataclass(eq=False)
class Binary(Operation):
    KIND = "binary"
    function: str


@dataclasses.dataclass(eq=False)
class Gather(Operation):
    KIND = "gather"
    selection: Selection


@dataclasses.dataclass(eq=False)
class Assemble(Operation):
    """A gather from the features of all inputs, which are numbered from 1. A 0 gives a zero."""

    KIND = "assemble"
    selection: Selection


@dataclasses.dataclass(eq=False)
class Concatenate(Operation):
    KIND = "concatenate"


@dataclasses.dataclass(eq=False)
class Normalize(Operation):
    KIND = "normalize"
    size: int
    epsilon: float
    centred: bool
    gain: np.ndarray
    bias: np.ndarray


@dataclasses.dataclass(eq=False)
class Softmax(Operation):
    KIND = "softmax"
    form: str
    size: int


@dataclasses.dataclass(eq=False)
class Reduce(Operation):
    KIND = "reduce"
    form: str
    count: int
    inner: int


@dataclasses.dataclass(eq=False)
class Multiply(Operation):
    KIND = "product"
    stages: Stages
    bias: np.ndarray
    function: Function = LINEAR


@dataclasses.dataclass(eq=False)
class Stencil(Operation):
    """A depthwise convolution inside a row. Each tap of a position is a run of `channels`.

    `starts` is `[positions, taps]`, with the first feature of each run. These are numbered from 1,
    and a 0 stands for padding.
    """

    KIND = "stencil"
    channels: int
    starts: Selection
    kernel: np.ndarray  # [taps, channels]
    bias: np.ndarray
    function: Function = LINEAR


@dataclasses.dataclass(eq=False)
class Lookup(Operation):
    KIND = "lookup"
    table: StoredMatrix


@dataclasses.dataclass(eq=False)
class Rfft(Operation):
    KIND = "rfft"
    length: int


@dataclasses.dataclass(eq=False)
class Irfft(Operation):
    KIND = "irfft"
    length: int


@dataclasses.dataclass(eq=False)
class Recurrent(Operation):
    """A cell's loop over time.

    The inputs are the product with the input kernel, a mask if `masked`, and any initial state.
    The results are the sequence of outputs, and the final h and, for an LSTM, c.
    """

    KIND = "recurrent"
    cell: str
    units: int
    recurrent: Stages
    second: Stages | None
    bias: np.ndarray
    gate: Function
    update: Function
    squash: Function
    cap: float
    zoneout: float
    epsilon: float
    gain: np.ndarray
    shift: np.ndarray
    reverse: bool
    masked: bool
    zero_masked: bool

    @property
    def initial_state(self) -> list[Value]:
        return self.inputs[1 + self.masked :]

    @property
    def obstacle(self) -> str | None:
        return "runs backwards" if self.reverse else None

    @property
    def state(self) -> dict[str, int]:
        """`seen` is 1 after a real step. Until then, a chunk starts from the initial state."""
        fields = {name: y.width for name, y in zip(("h", "c"), self.results[1:], strict=False)}
        return fields | {"seen": 1} if self.initial_state else fields


@dataclasses.dataclass(eq=False)
class NestedRecurrent(Recurrent):
    """A cell's loop over each of the `runs` that a row holds.

    It goes along the `positions` of each run, and starts anew in each row. Where `positions` is 0,
    it goes over time.
    """

    KIND = "nested_recurrent"
    runs: int = 1
    positions: int = 0

    @property
    def obstacle(self) -> str | None:
        return None if self.positions else super().obstacle

    @property
    def state(self) -> dict[str, int]:
        """`cells` holds the fields of one run after those of another."""
        floats = sum(y.width for y in self.results[1:]) + self.runs * bool(self.initial_state)
        return {} if self.positions else {"cells": floats}


@dataclasses.dataclass(eq=False)
class Window(Operation):
    KIND = "window"
    taps: int
    dilation: int = 1
    stride: int = 1
    same: bool = False
    before: int = 0
    after: int = 0
    fill: float = 0.0
    by_feature: bool = False  # The file has this field, but a gather after the window is quicker.

    @property
    def reach(self) -> int:
        """How many steps the last tap lies after the first."""
        return (self.taps - 1) * self.dilation

    @property
    def rate(self) -> Fraction:
        return Fraction(1, self.stride)

    @property
    def keeps_length(self) -> bool:
        return self.stride == 1 and (self.same or self.before + self.after == self.reach)

    @property
    def obstacle(self) -> str | None:
        """Each `stride` steps must give one window, which reads none of the steps after them."""
        before, after, fill = (0, 0, 0) if self.same else (self.before, self.after, self.fill)
        is_causal = self.reach - self.stride < before <= self.reach - after and fill == 0
        return None if is_causal else "is not causal"

    @property
    def state(self) -> dict[str, int]:
        """`history` holds the last steps of the input, the oldest first."""
        if self.obstacle or self.same or not self.before:
            return {}
        return {"history": self.before * self.inputs[0].width}


@dataclasses.dataclass(eq=False)
class Depthwise(Window):
    """A window whose taps are added up, each feature by itself, with a weight for each."""

    KIND = "depthwise"
    kernel: np.ndarray = dataclasses.field(default_factory=lambda: NO_FLOATS)  # [taps, features]


@dataclasses.dataclass(eq=False)
class Pool(Operation):
    KIND = "pool"
    form: str

    @property
    def state(self) -> dict[str, int]:
        """A sum or a mean also keeps what float32 rounds off, so a long stream does not drift."""
        width = self.inputs[0].width
        if self.form in ("sum", "mean"):
            return {"total": width, "steps": 1, "total_remainder": width, "steps_remainder": 1}
        return {"extreme": width, "steps": 1}


@dataclasses.dataclass(eq=False)
class Cumsum(Operation):
    KIND = "cumsum"

    @property
    def state(self) -> dict[str, int]:
        return dict.fromkeys(("total", "total_remainder"), self.inputs[0].width)


@dataclasses.dataclass(eq=False)
class Positions(Operation):
    """The number of each step of the input, from 0, whatever the input holds.

    With `rates`, the result is an angle for each: the number times the rate, less whole turns.
    """

    KIND = "positions"
    rates: np.ndarray

    @property
    def state(self) -> dict[str, int]:
        return {"position": 2}


@dataclasses.dataclass(eq=False)
class Attention(Operation):
    """Query i takes a mean of the values j from i - `before` to i + `after`, by their scores.

    The inputs are the queries, the keys, the values, and perhaps a mask that is 0 for padded keys.
    The first three are read from the features at `query_start`, `key_start` and `value_start`, so
    that one product can make them all. With d = i - j - `first_distance`, clipped to the tables,

        score = scale * q[i] . (k[j] + relative_keys[d]) + relative_bias[d]

    and a `cap` other than 0 makes that cap * tanh(score / cap). A query without keys gives zeros.
    """

    KIND = "attention"
    heads: int
    key_heads: int  # Each serves `heads // key_heads` neighbouring heads of queries.
    key_size: int
    value_size: int
    scale: float
    before: int  # -1 sets no limit, as for `after`.
    after: int
    cap: float
    first_distance: int
    relative_keys: np.ndarray  # [distances, heads, key_size], or NO_FLOATS
    relative_bias: np.ndarray  # [distances, heads], or NO_FLOATS
    max_steps: int = 0  # How far it streams, if `before` sets no limit.
    query_start: int = 0
    key_start: int = 0
    value_start: int = 0

    @property
    def obstacle(self) -> str | None:
        if self.after != 0:
            return "attends to later steps"
        return None if self.before >= 0 or self.max_steps else "has no window, and no max_steps"

    @property
    def state(self) -> dict[str, int]:
        """As ONNX carries it: head by head, the oldest step first. The runtime keeps a ring."""
        if self.obstacle:
            return {}
        steps = self.before if self.before >= 0 else self.max_steps - 1
        sizes = {"keys": self.key_size, "values": self.value_size}
        fields = {name: steps * self.key_heads * size for name, size in sizes.items()}
        fields |= {"mask": steps} if len(self.inputs) > 3 else {}
        return (fields if steps else {}) | {"position": 2}


@dataclasses.dataclass(eq=False)
class Pick(Operation):
    KIND = "pick"
    index: int

    @property
    def obstacle(self) -> str | None:
        return None if self.index == -1 else "picks a step other than the last"


@dataclasses.dataclass(eq=False)
class Slice(Operation):
    KIND = "slice"
    start: int
    stop: int
    stride: int

    @property
    def obstacle(self) -> str:
        return "runs backwards" if self.stride < 0 else "slices the steps"


@dataclasses.dataclass(eq=False)
class Spread(Operation):
    """Cuts each row into `count` steps."""

    KIND = "spread"
    count: int

    @property
    def rate(self) -> Fraction:
        return Fraction(self.count)


@dataclasses.dataclass(eq=False)
class Join(Operation):
    KIND = "join"

    @property
    def obstacle(self) -> str:
        return "joins sequences in time"


@dataclasses.dataclass(eq=False)
class Regroup(Operation):
    steps: int

    @property
    def obstacle(self) -> str:
        return "needs a fixed number of steps"


class Flatten(Regroup):
    KIND = "flatten"


class Unflatten(Regroup):
    KIND = "unflatten"


# These make each step from that step alone.
BY_STEP = (
    *(Unary, Binary, Gather, Assemble, Concatenate, Normalize, Softmax, Reduce),
    *(Multiply, Stencil, Lookup, Rfft, Irfft),
)
