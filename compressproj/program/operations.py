"""The kinds of operation. `docs/model-file.md` defines them; the fields are in the file's order."""

import dataclasses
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
    """`name` is the path of the layer that it comes from."""

    KIND: ClassVar[str]

    _: dataclasses.KW_ONLY
    name: str = ""
    inputs: list[Value] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)

    @property
    def obstacle(self) -> str | None:
        """What keeps it from running in a stream, if anything does."""
        return None

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The widths of what it carries over time."""
        return ()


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
    def state_sizes(self) -> tuple[int, ...]:
        seen_a_step = (1,) if self.initial_state else ()
        return (*(field.width for field in self.results[1:]), *seen_a_step)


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
    by_feature: bool = False

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def obstacle(self) -> str | None:
        padding = (self.before, self.after, self.fill)
        causal = self.reach == 0 if self.same else padding == (self.reach, 0, 0)
        return "has a stride" if self.stride > 1 else None if causal else "is not causal"

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return () if self.obstacle or not self.reach else (self.reach * self.inputs[0].width,)


@dataclasses.dataclass(eq=False)
class Pool(Operation):
    KIND = "pool"
    form: str

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The result so far and its steps, and then for a sum or a mean the remainders of both."""
        return (self.inputs[0].width, 1) * (2 if self.form in ("sum", "mean") else 1)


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


class Port(NamedTuple):
    """An input or an output. `shape` follows the batch, and the steps if the value has those."""

    name: str
    dtype: str
    declared_steps: int
    shape: tuple[int, ...]
    value: Value


@dataclasses.dataclass
class Program:
    inputs: list[Port]
    operations: list[Operation]
    outputs: list[Port]

    def first_obstacle(self) -> tuple[str, str] | None:
        """The name of the first operation that cannot run in a stream, and why it cannot."""
        summaries: set[Value] = set()  # Each is made from a whole sequence, and is none itself.
        for operation in self.operations:
            reads_summary = not summaries.isdisjoint(operation.inputs)
            if reads_summary and any(result.sequence for result in operation.results):
                return operation.name, "reads the end of a whole sequence"
            if operation.obstacle:
                return operation.name, operation.obstacle
            if reads_summary or any(value.sequence for value in operation.inputs):
                summaries.update(result for result in operation.results if not result.sequence)
        return None
