"""Predicts what a whole model would cost, at other widths and with its matrices in other forms."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from compressproj.converting.calibration.survey import Survey
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.core.shapes import Shape
from compressproj.program.attention import Band
from compressproj.program.quantization import LEAST_SAVING
from compressproj.searching import attention_costs
from compressproj.searching.machine_profile import Profile
from compressproj.searching.matrix_forms import BLOCK, Form

_SPARE = 1.4  # units for each id of an embedding. With just one, the refit is badly conditioned.
_TRAINING = 0.02  # A matrix that the export folds away still slows training, so it counts a little.
_MERGED = {"dense": "dense", "blocks": "blocks", "runs": "single", "single": "single"}  # as stored


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's `widths` by the first layer of each group, and its `forms` by "layer/matrix"."""

    widths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    forms: Mapping[str, Form] = dataclasses.field(default_factory=dict)

    def form(self, matrix: str) -> Form:
        return self.forms.get(matrix, Form())

    def width(self, group: Group) -> int:
        """The units that are left of any group."""
        root = group.root
        if root.obstacle:
            return group.width
        return group.width * self.widths.get(root.owners[0], root.width) // root.width

    def changed(self, name: str, value: int | Form) -> "Layout":
        if isinstance(value, Form):
            return Layout(self.widths, {**self.forms, name: value})
        return Layout({**self.widths, name: value}, self.forms)


class Workload(NamedTuple):
    """How the application calls the model. Without a `profile`, the cost is the file's size."""

    profile: Profile | None
    batch: int
    streams: bool


@dataclasses.dataclass(eq=False)
class _Matrix:
    name: str
    shape: Shape
    rows: float  # the count of input rows that one example gives the matrix
    reads: list[tuple[Group, int]]  # each group, with the matrix's count of rows for one unit
    makes: Group | None
    table: "_Matrix | None" = None  # the embedding that gives all its inputs
    siblings: "list[_Matrix]" = dataclasses.field(default_factory=list)  # its heads' other makers
    attends: tuple[Band, float] | None = None  # if it reads heads: their reach, and the keys' steps

    @property
    def is_table(self) -> bool:
        return self.name.endswith("/embeddings")

    def sizes(self, layout: Layout) -> tuple[int, int]:
        """The matrix's counts of inputs and outputs in that layout."""

        def gone(group: Group | None) -> int:
            return group.width - layout.width(group) if group else 0

        inputs = self.shape.inputs - sum(gone(group) * rows for group, rows in self.reads)
        return inputs, self.shape.outputs - gone(self.makes) * self.shape.groups


class Costs:
    """Predicts the cost of the matrices, gates and heads. The rest is alike in every layout."""

    def __init__(self, units: Units, survey: Survey, examples: int, workload: Workload) -> None:
        self._workload, self._matrices = workload, dict[str, _Matrix]()
        readers = units.readers
        makers = {own.path: own.makes for own in units.dependents.values() if own.makes}
        for name, moments in survey.moments.items():
            layer, key = survey.twin.places[name]
            reader = readers.get(name)
            reads = [(group, reader.taps) for group in reader.reads] if reader else []
            shape, makes = layer.matrices[key].shape, makers.get(name.rpartition("/")[0])
            self._matrices[name] = _Matrix(name, shape, moments.count / examples, reads, makes)
        for matrix in self._matrices.values():
            if len(matrix.reads) == 1:
                ((group, taps),) = matrix.reads
                if taps == 1 and len(owners := group.root.owners) == 1:
                    matrix.table = self._matrices.get(f"{owners[0]}/embeddings")
        for heads, band in attention_costs.bands(units).items():
            self._note_attention(heads, band)
        self._affected: dict[str, list[str]] = {}  # the matrices whose cost a move may change
        for name, matrix in self._matrices.items():
            groups = filter(None, [matrix.makes, *(group for group, _ in matrix.reads)])
            causes = [own.name for own in (matrix, matrix.table, *matrix.siblings) if own]
            for cause in {*causes, *(path for group in groups for path in group.root.owners[:1])}:
                self._affected.setdefault(cause, []).append(name)

    def shapes(self) -> dict[str, Shape]:
        return {name: matrix.shape for name, matrix in self._matrices.items()}

    def total(self, layout: Layout) -> float:
        """The seconds for a batch of whole examples, or the bytes."""
        return sum(self.of(name, layout) for name in self._matrices)

    def saving(self, layout: Layout, name: str, value: int | Form) -> float:
        """How far the `total` falls with one change."""
        after = layout.changed(name, value)
        return sum(
            self.of(own, layout) - self.of(own, after) for own in self._affected.get(name, ())
        )

    def of(self, name: str, layout: Layout) -> float:
        """The cost of one matrix. If an embedding is folded into it, their product is stored."""
        matrix = self._matrices[name]
        form, (inputs, outputs) = layout.form(name), matrix.sizes(layout)
        table = matrix.table if _is_folded(matrix, layout) else None
        if self._workload.profile:
            seconds = self._seconds(self._workload.profile, matrix, layout)
            return _TRAINING * seconds if table else seconds
        own = _file_bytes(form, *((outputs, inputs) if matrix.is_table else (inputs, outputs)))
        if table:
            gone = self.of(table.name, layout)
            return table.shape.inputs * (outputs + 4) + _TRAINING * own - gone
        return own + (0 if matrix.is_table else 4 * outputs)

    def free_width(self, path: str, layout: Layout) -> float:
        """The width down to which a layer can be narrowed at no loss, or else infinity.

        Only a folded embedding has one, since it has no more independent units than ids.
        """
        table = self._matrices.get(f"{path}/embeddings")
        is_folded = any(m.table is table and _is_folded(m, layout) for m in self._matrices.values())
        return _SPARE * table.shape.inputs if table and is_folded else math.inf

    def is_folded(self, name: str, layout: Layout) -> bool:
        return _is_folded(self._matrices[name], layout)

    def _note_attention(self, heads: Group, band: Band) -> None:
        """The time of attention is put down to the matrix that reads its heads."""
        matrices = self._matrices.values()
        makers = [own for own in matrices if own.makes and own.makes.root is heads]
        for maker in makers:  # The export merges no gate, which has an activation.
            others = [own for own in makers if own.reads == maker.reads and own is not maker]
            if not maker.name.endswith("gate/kernel"):
                maker.siblings = [own for own in others if not own.name.endswith("gate/kernel")]
        readers = [own for own in matrices if [group.root for group, _ in own.reads] == [heads]]
        if makers and readers:
            readers[0].attends = band, makers[-1].rows

    def _seconds(self, profile: Profile, matrix: _Matrix, layout: Layout) -> float:
        if matrix.is_table:
            return 0.0
        (inputs, outputs), gates = matrix.sizes(layout), matrix.shape.groups
        if matrix.name.endswith("/recurrent_kernel"):
            calls, after = matrix.rows, profile.cell(gates, outputs // gates)
        else:
            calls = matrix.rows if self._workload.streams else 1
            after = profile.activation(outputs) if gates == 1 else 0
        rows = self._workload.batch * matrix.rows
        merged = outputs + sum(own.sizes(layout)[1] for own in _merged_with(matrix, layout))
        product = profile.product(layout.form(matrix.name), inputs, merged, rows / calls)
        product *= outputs / merged
        if matrix.attends:
            keys = attention_costs.keys_seen(*matrix.attends, self._workload.streams)
            heads = layout.width(matrix.reads[0][0].root)
            product += attention_costs.seconds(profile, inputs, heads, keys, rows / calls)
        return calls * product + after * rows


def _merged_with(matrix: _Matrix, layout: Layout) -> list[_Matrix]:
    """The matrices that the export multiplies in one product with this one."""
    stored = _MERGED.get(layout.form(matrix.name).pattern, "")
    return [own for own in matrix.siblings if _MERGED.get(layout.form(own.name).pattern) == stored]


def _is_folded(matrix: _Matrix, layout: Layout) -> bool:
    """Whether the export multiplies an embedding into this matrix. It does if that is no larger."""
    if matrix.table is None:
        return False

    def floats(own: _Matrix) -> float:
        (pattern, level), (inputs, outputs) = layout.form(own.name), own.sizes(layout)
        shares = dict.fromkeys(["codes", "scaled"], 0.25)
        shares["rank"] = level * (inputs + outputs) / (inputs * outputs)
        return inputs * outputs * shares.get(pattern, level)

    is_plain = layout.form(matrix.table.name).pattern != "rank"
    folded = matrix.table.shape.inputs * matrix.sizes(layout)[1]
    return is_plain and folded <= floats(matrix.table) + floats(matrix)


def _file_bytes(form: Form, inputs: int, outputs: int) -> float:
    """The bytes of a matrix in an int8 file, with its scales.

    A sparse matrix stores the gaps between its blocks, each in as many bits as the longest needs.
    """
    weights = inputs * outputs
    if form.pattern == "dense":
        return _weight_bytes(weights, outputs)
    if form.pattern == "rank":
        rank = int(form.level)
        return _weight_bytes(inputs * rank, rank) + _weight_bytes(rank * outputs, outputs)
    if form.pattern in ("codes", "scaled"):
        return weights * form.level / 8 + 2**form.level + 4 * outputs * (form.pattern == "scaled")
    height, width = BLOCK if form.pattern == "blocks" else (1, 1)
    gap = math.log2(min(inputs / height, 32 / form.level) + 1) / 8
    kept = weights * form.level
    return _weight_bytes(kept, outputs) + kept * gap / (height * width) + outputs / width


def _weight_bytes(count: float, outputs: int) -> float:
    in_int8, in_floats = count + 4 * outputs, 4 * count
    return in_int8 if in_floats - in_int8 >= LEAST_SAVING else in_floats
