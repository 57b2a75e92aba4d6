"""One step of the search: the changes that save a share of a model's cost at the least error."""

import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin, places
from compressproj.converting.narrowing.groups import keep_whole
from compressproj.converting.narrowing.narrow_copy import Narrower
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.core import deadline
from compressproj.core.nests import Nest
from compressproj.models import batches, tree
from compressproj.searching import matrix_forms
from compressproj.searching.costs import Costs, Layout, Workload
from compressproj.searching.matrix_forms import Estimator, Form
from compressproj.structures import Structure
from compressproj.training.distances import Kind

_CUTS = (0.9, 0.8, 0.68, 0.5)  # In each pattern, the mildest form below each such share is tried.
_LEAST_SAVING = 0.002  # of the whole cost


class Version(NamedTuple):
    """A model, and how it differs from the given one."""

    model: Layer
    layout: Layout


class _HeadCount(int):
    """A width that is spoken of as heads."""


class Move(NamedTuple):
    """A new width for the group that a layer leads, or a new form for a matrix."""

    name: str
    value: int | Form

    @property
    def kind(self) -> str:
        return self.value.pattern if isinstance(self.value, Form) else "units"

    @property
    def level(self) -> float:
        return self.value.level if isinstance(self.value, Form) else self.value

    def goes_as_far_as(self, other: "Move") -> bool:
        return (self.name, self.kind) == (other.name, other.kind) and self.level <= other.level

    def mildest(self) -> "Move":
        """The mildest move of this name and kind. To ban that one is to ban them all."""
        value = Form(self.kind, math.inf) if isinstance(self.value, Form) else sys.maxsize
        return Move(self.name, value)

    def __str__(self) -> str:
        if isinstance(self.value, Form):
            return f"{self.name} to {self.value}"
        noun = "head" if isinstance(self.value, _HeadCount) else "unit"
        return f"{self.name} to {self.value} {noun}{'s' * (self.value != 1)}"


class Step(NamedTuple):
    moves: list[Move]  # with the largest error last
    saving: float  # the share of the predicted cost
    is_single: bool = False  # whether all moves but the last are free of error

    def __str__(self) -> str:
        return ", ".join(map(str, reversed(self.moves)))


class Stepper:
    """Surveys one version on a sample, and can then plan and take any number of steps from it.

    A move whose error cannot be estimated is left out, and the exception goes to `on_error`.
    """

    def __init__(
        self,
        start: Version,
        sample: Sequence[Nest],
        kinds: Sequence[Kind],
        workload: Workload,
        on_error: Callable[[str, Exception], None],
    ) -> None:
        self.start, self._sample, self._kinds = start, sample, kinds
        units = Units(start.model, sample[0])
        for group in units.groups:
            if start.layout.width(group) != group.width:  # A layout could not record another cut.
                keep_whole((group,), "its last key head has made other units of it")
        self._survey = Survey.of(Twin(start.model), sample, kinds=kinds)
        self._narrower = Narrower(units, self._survey, sample)
        self._groups = {group.owners[0]: group for group in units.groups if not group.obstacle}
        self.costs = Costs(
            units, self._survey, sum(batches.count(x) or 1 for x in sample), workload
        )
        self._errors: dict[Move, float] = {}
        for name, moves in [
            *((name, self._width_moves(name)) for name in self._groups),
            *((name, self._form_moves(name)) for name in self.costs.shapes()),
        ]:
            try:
                self._errors.update(pair for pair in moves if math.isfinite(pair[1]))
            except Exception as error:
                on_error(f"the survey of {name}", error)

    def plan(
        self, share: float, banned: Collection[Move], doubts: Mapping[str, float]
    ) -> Step | None:
        """Chooses moves that together save `share` of the cost. None if no move saves anything.

        The choice is greedy: the next move is the one with the least error for its saving, and a
        saving counts only as far as it is still needed. `doubts` are factors on the estimated
        errors, by the kind of move.
        """
        errors = {
            move: error * doubts.get(move.kind, 1)
            for move, error in self._errors.items()
            if not any(move.goes_as_far_as(ban) for ban in banned)
        }
        layout, taken = self.start.layout, dict[str, Move]()
        whole = cost = self.costs.total(layout)

        def price(move: Move) -> tuple[float, float]:
            saved = self.costs.saving(layout, *move)
            added = errors[move] - (errors[taken[move.name]] if move.name in taken else 0)
            useful = min(saved, cost - whole * (1 - share))
            ratio = added / useful if saved > _LEAST_SAVING * whole else math.inf
            return ratio, -saved  # Of equal ratios, the larger saving wins.

        while errors and cost > whole * (1 - share):
            deadline.check()
            move = min(errors, key=price)
            if price(move)[0] == math.inf:
                break
            taken[move.name], layout = move, layout.changed(*move)
            cost = self.costs.total(layout)
        moves = sorted(taken.values(), key=errors.__getitem__)
        is_single = not any(errors[move] for move in moves[:-1])
        return Step(moves, 1 - cost / whole, is_single) if moves else None

    def take(self, step: Step) -> Version:
        """Makes the step's moves in a new model, and refits that on the sample."""
        layout, model, survey = self.start.layout, self.start.model, self._survey
        for move in step.moves:
            layout = layout.changed(*move)
        widths = {self._groups[n]: width for n, width in step.moves if isinstance(width, int)}
        if widths:
            model = self._narrower.narrowed(widths)
        if not (plan := _structures(model, layout)):
            return Version(model, layout)
        if widths:
            deadline.check()
            survey = Survey.of(Twin(model), self._sample, plan, self._kinds)
        small = compressing.compress(model, plan, check=False)
        for name, place in places(small).items():
            if name in plan and name in survey.moments:
                deadline.check()
                survey.fit(name, place)
        return Version(small, layout)

    def _width_moves(self, name: str) -> Iterator[tuple[Move, float]]:
        deadline.check()
        group = self._groups[name]
        errors, widths = (
            self._narrower.ranking(group).errors,
            matrix_forms.widths_below(group.width),
        )
        if group.is_heads:
            widths = [_HeadCount(count) for count in range(group.width - 1, 0, -1)]
        free = self.costs.free_width(name, self.start.layout)
        for width in widths[:: len(widths) // 32 + 1]:
            yield Move(name, width), float(errors[group.width - width]) if width < free else 0.0

    def _form_moves(self, name: str) -> Iterator[tuple[Move, float]]:
        layout = self.start.layout
        chosen, now = [], self.costs.of(name, layout)
        for forms in matrix_forms.by_pattern(self.costs.shapes()[name]):
            costs = {form: self.costs.of(name, layout.changed(name, form)) for form in forms}
            chosen += [next((f for f in costs if costs[f] < cut * now), None) for cut in _CUTS]
        if name in layout.forms:
            chosen.append(Form())  # A matrix may go back to being dense.
        estimator = Estimator(self._survey.objective(name))
        for form in dict.fromkeys(filter(None, chosen)):
            deadline.check()
            if not self.costs.is_folded(name, layout.changed(name, form)):
                yield Move(name, form), estimator.error(form)


def rebuilt(dense: Layer, sample: Nest, layout: Layout) -> Layer:
    """A copy of the `dense` model in that layout, whose weights are still to be set."""
    units = Units(dense, sample)
    widths = {g: layout.widths[g.owners[0]] for g in units.groups if g.owners[0] in layout.widths}
    model = Narrower(units).narrowed(widths)
    plan = _structures(model, layout)
    return compressing.compress(model, plan, check=False) if plan else model


def _structures(model: Layer, layout: Layout) -> dict[str, Structure]:
    """The plan that gives `model` the layout's forms."""
    held = {
        f"{path}/{name}": matrix
        for path, layer in tree.walk(model)
        for name, matrix in tree.matrices(layer).items()
    }
    wanted = {name: form.structure(held[name].shape) for name, form in layout.forms.items()}
    return {name: own for name, own in wanted.items() if own != held[name].structure}
