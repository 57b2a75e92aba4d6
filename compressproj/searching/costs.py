"""Predicts what a whole model would cost, at other widths and with its matrices in other forms."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from compressproj.converting.calibration.survey import Survey
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.core.shapes import Shape
from compressproj.searching import prices
from compressproj.searching.candidates import Form
from compressproj.searching.prices import Profile

_SPARE = 1.4  # With just as many units as ids, the refit is badly conditioned.
_TRAINING = 0.02  # A matrix that the export folds away still slows training, so it counts a little.


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's `widths` by the first layer of each group, and its `forms` by "layer/matrix"."""

    widths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    forms: Mapping[str, Form] = dataclasses.field(default_factory=dict)

    def form(self, matrix: str) -> Form:
        return self.forms.get(matrix, Form())

    def changed(self, name: str, value: int | Form) -> "Layout":
        if isinstance(value, Form):
            return Layout(self.widths, {**self.forms, name: value})
        return Layout({**self.widths, name: value}, self.forms)


class Use(NamedTuple):
    """How the application calls the model. Without a `profile`, bytes count and not time."""

    profile: Profile | None
    batch: int
    streams: bool


@dataclasses.dataclass
class _Part:
    name: str
    shape: Shape
    rows: float  # what it multiplies for one example
    reads: list[tuple[Group, int]]  # each with its count of rows for one unit
    makes: Group | None
    table: "_Part | None" = None  # the embedding that gives all its inputs

    @property
    def is_table(self) -> bool:
        return self.name.endswith("/embeddings")

    def sizes(self, layout: Layout) -> tuple[int, int]:
        def gone(group: Group | None) -> int:
            if group is None or not group.owners:
                return 0
            return group.width - layout.widths.get(group.owners[0], group.width)

        inputs = self.shape.inputs - sum(gone(group) * rows for group, rows in self.reads)
        return inputs, self.shape.outputs - gone(self.makes) * self.shape.groups


class Costs:
    """Only the matrices and gates count: the rest of a model costs the same in every layout."""

    def __init__(self, units: Units, survey: Survey, examples: int, use: Use) -> None:
        self._use, self._parts = use, dict[str, _Part]()
        readers = units.readers
        makers = {own.path: own.makes.root for own in units.dependents.values() if own.makes}
        for name, moments in survey.moments.items():
            layer, matrix = survey.twin.places[name]
            reader = readers.get(name)
            reads = [(group.root, reader.taps) for group in reader.reads] if reader else []
            shape, makes = layer.matrices[matrix].shape, makers.get(name.rpartition("/")[0])
            self._parts[name] = _Part(name, shape, moments.count / examples, reads, makes)
        for part in self._parts.values():
            if len(part.reads) == 1 and part.reads[0][1] == 1 and part.reads[0][0].owners:
                first, *others = part.reads[0][0].owners
                part.table = None if others else self._parts.get(f"{first}/embeddings")

    def shapes(self) -> dict[str, Shape]:
        return {name: part.shape for name, part in self._parts.items()}

    def total(self, layout: Layout) -> float:
        """In seconds for a batch of whole examples, or in bytes."""
        return sum(self.of(name, layout) for name in self._parts)

    def of(self, name: str, layout: Layout) -> float:
        part = self._parts[name]
        form, (inputs, outputs) = layout.form(name), part.sizes(layout)
        table = part.table if _is_folded(part, layout) else None
        if self._use.profile:
            return self._seconds(self._use.profile, part, layout) * (_TRAINING if table else 1)
        own = prices.file_bytes(form, *((outputs, inputs) if part.is_table else (inputs, outputs)))
        if table:
            gone = self.of(table.name, layout)
            return table.shape.inputs * (outputs + 4) + _TRAINING * own - gone
        return own + (0 if part.is_table else 4 * outputs)

    def free_width(self, path: str, layout: Layout) -> float:
        """A folded embedding has no more independent units than ids, so it narrows at no loss."""
        table = self._parts.get(f"{path}/embeddings")
        is_folded = any(p.table is table and _is_folded(p, layout) for p in self._parts.values())
        return _SPARE * table.shape.inputs if table and is_folded else math.inf

    def is_folded(self, name: str, layout: Layout) -> bool:
        return _is_folded(self._parts[name], layout)

    def _seconds(self, profile: Profile, part: _Part, layout: Layout) -> float:
        (inputs, outputs), batch = part.sizes(layout), self._use.batch
        if part.is_table:
            return 0.0
        if part.name.endswith("/recurrent_kernel"):
            calls, after = part.rows, profile.cell(part.shape.groups, outputs // part.shape.groups)
        else:
            calls = part.rows if self._use.streams else 1
            after = profile.outputs(outputs) if part.shape.groups == 1 else 0
        product = profile.product(
            layout.form(part.name), inputs, outputs, batch * part.rows / calls
        )
        return calls * product + after * batch * part.rows


def _is_folded(part: _Part, layout: Layout) -> bool:
    """The export multiplies an embedding into its reader, if their floats get no larger by it."""
    if part.table is None:
        return False

    def floats(own: _Part) -> float:
        (pattern, level), (inputs, outputs) = layout.form(own.name), own.sizes(layout)
        shares = {"rank": level * (inputs + outputs) / (inputs * outputs), "codes": 0.25}
        return inputs * outputs * shares.get(pattern, level)

    is_plain = layout.form(part.table.name).pattern != "rank"
    folded = part.table.shape.inputs * part.sizes(layout)[1]
    return is_plain and folded <= floats(part.table) + floats(part)
