"""Builds the narrow copy of a model, and refits what read the units that are gone."""

import functools
from collections.abc import Iterable, Iterator, Mapping

import keras
import numpy as np
from keras.layers import Layer
from keras.tree import flatten

from compressproj.compat import tracking
from compressproj.converting.calibration import stacked_cells
from compressproj.converting.calibration.moments import Moments
from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin, shifted
from compressproj.converting.narrowing import multi_head, ranking, resized_layers
from compressproj.converting.narrowing.groups import Dependent, Group, Kept, kept_indices
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.models import copying, tree
from compressproj.models.nodes import GraphTensor, LayerNode
from compressproj.structures.matrices import Held
from compressproj.structures.objective import Gram, Objective

Slice = tuple[np.ndarray, np.ndarray]  # the rows and the columns of a matrix that stay


class Narrower:
    """Ranks the units of each group, and builds copies of the model without the least useful.

    `survey` is of the model on `batches`. Without one, units are ranked by the size of their
    outgoing weights, and nothing is refitted.
    """

    def __init__(
        self, units: Units, survey: Survey | None = None, batches: Iterable[Nest] = ()
    ) -> None:
        self.units, self._survey, self._batches = units, survey, batches
        self._readers = units.readers
        self._dependents = {each.path: each for each in units.dependents.values()}
        self.ranking = functools.cache(self._ranked)

    def narrowed(self, widths: Mapping[Group, int]) -> Layer:
        """A copy with those widths, in which the layers that change have dense matrices."""
        kept = self._kept(widths)
        replacements: dict[int, Layer | keras.KerasTensor] = {}
        refits = {}  # by "layer/matrix"
        for dependent in self._touched(kept):
            if not dependent.makes:
                inputs = kept_indices(dependent.reads, kept)
                replacements[id(dependent.layer)] = resized_layers.sliced(dependent, inputs)
                continue
            slices = self._slices(dependent, kept)
            refit = _Refit(dependent, slices, kept)
            replacements[id(dependent.layer)] = refit.layer
            for matrix, (rows, _) in slices.items():
                name = f"{dependent.path}/{matrix}"
                if self._survey and name in self._survey.moments and name in self._readers:
                    refit.fit(name, self._survey.moments[name].of_part(rows))
                    refits[name] = refit
        replacements |= self._stacks(replacements)
        for key, (layer, heads) in self.units.attentions.items():
            if heads.root in kept:
                count = len(kept_indices((heads,), kept))
                replacements[key] = multi_head.with_heads(layer, count, replacements)
        for key, sized in self.units.sized.items():
            if sized.group.root in kept:
                replacements[key] = sized.resized(kept_indices((sized.group,), kept))
        for dependent in [*self.units.dependents.values(), *self.units.stacks.values()]:
            if id(dependent.layer) in replacements and tree.is_stateful(dependent.layer):
                self._carry_state(dependent.layer, replacements[id(dependent.layer)], kept)
        narrow = self._assembled(replacements, kept)
        again = {name: refits[name] for name in self._behind_normalisation(kept) if name in refits}
        if self._survey and self._batches and again:
            self._fit_in_turn(self._survey, narrow, again)
        return narrow

    def slices(self, widths: Mapping[Group, int]) -> Iterator[tuple[str, Held, Slice]]:
        """Each matrix of the layers that change, by "layer/matrix", with the part that stays."""
        kept = self._kept(widths)
        for dependent in self._touched(kept):
            if dependent.makes:
                for name, own in self._slices(dependent, kept).items():
                    yield f"{dependent.path}/{name}", tree.matrices(dependent.layer)[name], own

    def _kept(self, widths: Mapping[Group, int]) -> Kept:
        return {g: self.ranking(g).kept(width) for g, width in widths.items() if width < g.width}

    def _slices(self, dependent: Dependent, kept: Kept) -> dict[str, Slice]:
        assert dependent.makes
        found = {}
        for name, (_, shape, *_) in tree.matrices(dependent.layer).items():
            reader = self._readers.get(f"{dependent.path}/{name}")
            rows = reader.rows_kept(kept) if reader else np.arange(shape.inputs)
            gates = shape.outputs // dependent.makes.width
            found[name] = rows, kept_indices((dependent.makes,) * gates, kept)
        return found

    def _touched(self, groups: Iterable[Group]) -> list[Dependent]:
        """The layers that change if those groups lose units."""
        roots = set(groups)
        dependents = self.units.dependents.values()
        return [each for each in dependents if any(group.root in roots for group in each.groups)]

    def _stacks(self, replacements: Mapping[int, Layer]) -> dict[int, Layer]:
        """A new layer for each stack in which a cell is replaced."""
        found = {}
        for key, dependent in self.units.stacks.items():
            cells = stacked_cells.cells(dependent.layer)
            if any(id(cell) in replacements for cell in cells):
                own = [replacements.get(id(c)) or copying.replaced(c, {}) for c in cells]
                found[key] = resized_layers.restacked(dependent, own)
        return found

    def _carry_state(self, old: Layer, new: Layer, kept: Kept) -> None:
        """Gives a stateful layer's replacement the state of the units that stay."""
        groups = []
        for part in stacked_cells.cells(old) or [old]:
            groups += [self.units.dependents[id(part)].makes] * resized_layers.state_count(part)
        states = zip(groups, flatten(old.states), flatten(new.states), strict=True)
        for group, whole, narrow in states:
            assert group
            narrow.assign(whole.numpy()[:, kept_indices((group,), kept)])

    def _ranked(self, group: Group) -> ranking.Ranking:
        rows = {name: reader.rows_of(group) for name, reader in self._readers.items()}
        readers = [(self._objective(name), own) for name, own in rows.items() if own.size]
        return ranking.ranked(group.width, readers)

    def _objective(self, name: str) -> Objective:
        path, _, matrix = name.rpartition("/")
        layer, survey = self._dependents[path].layer, self._survey
        if survey and name in survey.moments:
            return survey.objective(name)
        w = tree.matrices(layer)[matrix].dense()
        return Objective(w, Gram(np.ones(len(w))), np.ones(w.shape[1]))

    def _assembled(self, replacements: dict[int, Layer | keras.KerasTensor], kept: Kept) -> Layer:
        """Copies the model, and tells each layer in the copy the new widths of its inputs."""
        graph = self.units.graph

        def widths(tensors: list[GraphTensor]) -> list[tuple[int, int]]:
            """The old and the new width of each tensor."""
            features = map(self.units.features, tensors)
            return [(len(kept_indices(own, {})), len(kept_indices(own, kept))) for own in features]

        inner = {
            id(layer): widths(nests.leaves(given, GraphTensor)) for layer, given in graph.inlined
        }
        narrower = {key for key, pairs in inner.items() if any(old != new for old, new in pairs)}
        for layer, _ in graph.inlined:
            if id(layer) in narrower:
                replacements |= tracking.narrower_inputs(layer, inner[id(layer)])
        narrow = copying.replaced(graph.model, replacements)
        called = {
            id(n.operation): widths(n.inputs) for n in graph.nodes if isinstance(n, LayerNode)
        }
        for (_, old), (_, new) in zip(tree.walk(graph.model), tree.walk(narrow), strict=True):
            is_plain = id(old) in narrower and tracking.is_plain_model(type(old))
            calls = old.operations if isinstance(old, keras.Function) else []
            is_rewritten = any(id(op) in replacements and not isinstance(op, Layer) for op in calls)
            if is_plain or is_rewritten:
                copying.mark_resized(new)
            if id(old) not in replacements and (is_plain or id(old) in called):
                tracking.change_built_widths(new, (inner | called)[id(old)])
        return narrow

    def _behind_normalisation(self, kept: Kept) -> list[str]:
        """The kernels whose inputs may change in size, as fewer units are normalised together."""
        touched = self._touched(kept)
        mixing = [each for each in touched if resized_layers.mixes_units(each.layer)]
        roots = {group.root for each in mixing for group in each.reads}
        behind = [each for each in touched if any(group.root in roots for group in each.reads)]
        return [f"{each.path}/kernel" for each in behind if each.makes]

    def _fit_in_turn(self, survey: Survey, narrow: Layer, refits: Mapping[str, "_Refit"]) -> None:
        """Fits those matrices again, to the inputs that the narrow layers before them give."""
        working = Twin(narrow)
        for some in survey.twin.passes(name for name in survey.moments if name in refits):
            for name, moments in working.moments(self._batches, some, survey.twin).items():
                refits[name].fit(name, moments)
                resized_layers.set_weights(working.places[name].layer, refits[name].weights())


class _Refit:
    """Holds the narrow replacement of a layer with matrices. `layer` always has the latest fit."""

    def __init__(self, dependent: Dependent, slices: Mapping[str, Slice], kept: Kept) -> None:
        assert dependent.makes
        inputs, units = kept_indices(dependent.reads, kept), kept_indices((dependent.makes,), kept)
        held = tree.matrices(dependent.layer)
        _, columns = next(iter(slices.values()))
        self._whole = {name: matrix.dense()[:, columns] for name, matrix in held.items()}
        self._matrices = {name: self._whole[name][rows] for name, (rows, _) in slices.items()}
        biases = tree.vectors(dependent.layer)
        self._bias = np.asarray(biases[0]) if biases else None
        if self._bias is not None:
            is_einsum = isinstance(dependent.layer, keras.layers.EinsumDense)
            self._bias = (self._bias.ravel() if is_einsum else self._bias)[..., columns]
        self._shifts: dict[str, np.ndarray] = {}
        self.layer = resized_layers.blank(dependent, len(inputs), len(units))
        resized_layers.set_weights(self.layer, self.weights())

    def fit(self, name: str, moments: Moments) -> None:
        own = name.rpartition("/")[2]
        whole, centred = self._whole[own], self._bias is not None
        self._matrices[own] = moments.regression(whole, self._matrices[own], centred)
        self._shifts[own] = moments.shift(whole, self._matrices[own])
        resized_layers.set_weights(self.layer, self.weights())

    def weights(self) -> dict[str, np.ndarray]:
        if self._bias is None:
            return self._matrices
        bias = self._bias
        for name, shift in self._shifts.items():
            bias = shifted(bias, name, shift)
        return self._matrices | {"bias": bias}
