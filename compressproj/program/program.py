"""A program: its ports, its operations, and whether they stream together."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from compressproj.program.operations import Operation, Value

MOST_RATIO = 2**20  # The runtime streams no sequence that is more times as long or as short.


class Port(NamedTuple):
    """An input or an output. `shape` has its axes but for the batch, and any steps."""

    name: str
    dtype: str
    declared_steps: int
    shape: tuple[int, ...]
    value: Value
    steps_axis: int = 1


@dataclasses.dataclass
class Program:
    """Each operation comes after those whose results it reads."""

    inputs: list[Port]
    operations: list[Operation]
    outputs: list[Port]

    def readers(self) -> collections.Counter[Value]:
        """How often each value is read, by an operation or as an output."""
        read = [value for operation in self.operations for value in operation.inputs]
        return collections.Counter(read + [port.value for port in self.outputs])

    def replacing(self, changed: Mapping[Operation, Sequence[Operation]]) -> "Program":
        """With any number of operations in the place of each of some."""
        operations = [new for each in self.operations for new in changed.get(each, [each])]
        return dataclasses.replace(self, operations=operations)

    def rates(self) -> dict[Value, Fraction]:
        """For each sequence of a stream, its steps for each step of the inputs."""
        found = {port.value: Fraction(1) for port in self.inputs if port.value.sequence}
        for operation in self.operations:
            given = next((found[x] for x in operation.inputs if x.sequence), Fraction(1))
            found |= {y: given * operation.rate for y in operation.results if y.sequence}
        return found

    @property
    def step_multiple(self) -> int:
        """A stream takes a multiple of this many steps at a time."""
        return math.lcm(*(rate.denominator for rate in self.rates().values()))

    def first_obstacle(self) -> tuple[str, str] | None:
        """The name of the first operation that cannot run in a stream, and why it cannot."""
        summaries: set[Value] = set()  # Each is made from a whole sequence, and is none itself.
        rates, multiple = self.rates(), 1
        for operation in self.operations:
            reads_summary = not summaries.isdisjoint(operation.inputs)
            if reads_summary and any(result.sequence for result in operation.results):
                return operation.name, "reads the end of a whole sequence"
            if operation.obstacle:
                return operation.name, operation.obstacle
            if len({rates[x] for x in operation.inputs if x.sequence}) > 1:
                return operation.name, "combines sequences of different rates"
            rate = rates.get(operation.results[0], Fraction(1))
            if max(multiple := math.lcm(multiple, rate.denominator), rate.numerator) > MOST_RATIO:
                return operation.name, "changes the rate too far"
            if reads_summary or any(value.sequence for value in operation.inputs):
                summaries.update(result for result in operation.results if not result.sequence)
        return None
