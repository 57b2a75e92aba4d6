"""Builds the narrow copy of a model, and refits what read the units that are gone."""

import functools
from collections.abc import Iterable, Iterator, Mapping

import keras
import numpy as np
from keras.layers import Layer
from keras.tree import flatten

from compressproj.compat import tracking
from compressproj.converting.calibration import stacks
from compressproj.converting.calibration.moments import Moments
from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin, shifted
from compressproj.converting.narrowing import ranking, resizing
from compressproj.converting.narrowing.groups import Group, Kept, Use, features
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.models import converted, copying, tree
from compressproj.models.nodes import GraphTensor, LayerNode
from compressproj.structures.matrices import Held
from compressproj.structures.objective import Gram, Objective

Slice = tuple[np.ndarray, np.ndarray]  # the rows and the columns of a matrix that stay


class Narrower:
    """Without a `survey` of the model on `batches`, units go by their weights, with no refit."""

    def __init__(
        self, units: Units, survey: Survey | None = None, batches: Iterable[Nest] = ()
    ) -> None:
        self.units, self._survey, self._batches = units, survey, batches
        self._readers = {reader.name: reader for reader in units.readers}
        self._uses = {use.path: use for use in units.uses.values()}
        self.ranking = functools.cache(self._ranked)

    def narrowed(self, widths: Mapping[Group, int]) -> Layer:
        """The matrices of the layers that change are dense in the copy."""
        kept = self._kept(widths)
        replacements: dict[int, Layer | keras.KerasTensor] = {}
        refits = {}
        for use in self._touched(kept):
            if use.makes:
                refits[use.path] = _Refit(use, self._slices(use, kept), kept)
                replacements[id(use.layer)] = refits[use.path].layer
            else:
                replacements[id(use.layer)] = resizing.following(use, features(use.reads, kept))
        replacements |= self._stacks(replacements)
        for use in [*self.units.uses.values(), *self.units.stacks.values()]:
            if id(use.layer) in replacements and tree.is_stateful(use.layer):
                self._carry_state(use.layer, replacements[id(use.layer)], kept)
        paths = {name: name.rpartition("/")[0] for name in self._readers}
        owners = {name: refits[path] for name, path in paths.items() if path in refits}
        for name, moments in self._survey.moments.items() if self._survey else ():
            if name in owners:
                owners[name].fit(name, moments.of_part(self._readers[name].rows_kept(kept)))
        narrow = self._assembled(replacements, kept)
        if self._survey and self._batches and (normalised := self._behind_normalisation(kept)):
            self._fit_in_turn(self._survey, narrow, {name: owners[name] for name in normalised})
        return narrow

    def slices(self, widths: Mapping[Group, int]) -> Iterator[tuple[str, Held, Slice]]:
        """Each matrix of the layers that change, by "layer/matrix", with the part that stays."""
        kept = self._kept(widths)
        for use in self._touched(kept):
            for name, own in self._slices(use, kept).items() if use.makes else ():
                yield f"{use.path}/{name}", tree.matrices(use.layer)[name], own

    def _kept(self, widths: Mapping[Group, int]) -> Kept:
        return {g: self.ranking(g).kept(width) for g, width in widths.items() if width < g.width}

    def _slices(self, use: Use, kept: Kept) -> dict[str, Slice]:
        assert use.makes
        found = {}
        for name, (_, shape, *_) in tree.matrices(use.layer).items():
            reader = self._readers.get(f"{use.path}/{name}")
            rows = reader.rows_kept(kept) if reader else np.arange(shape.inputs)
            found[name] = rows, features((use.makes,) * (shape.outputs // use.makes.width), kept)
        return found

    def _touched(self, groups: Iterable[Group]) -> list[Use]:
        """The layers that change if those groups lose units."""
        roots = set(groups)
        return [
            use
            for use in self.units.uses.values()
            if any(group and group.root in roots for group in (*use.reads, use.makes))
        ]

    def _stacks(self, replacements: Mapping[int, Layer]) -> dict[int, Layer]:
        """A new layer for each stack in which a cell is replaced."""
        found = {}
        for key, use in self.units.stacks.items():
            cells = stacks.cells(use.layer)
            if any(id(cell) in replacements for cell in cells):
                own = [replacements.get(id(c)) or copying.replaced(c, {}) for c in cells]
                found[key] = resizing.restacked(use, own)
        return found

    def _carry_state(self, old: Layer, new: Layer, kept: Kept) -> None:
        parts = stacks.cells(old) or [old]
        makers = [self.units.uses[id(p)].makes for p in parts for _ in flatten(p.state_size)]
        for group, a, b in zip(makers, flatten(old.states), flatten(new.states), strict=True):
            assert group
            b.assign(a.numpy()[:, features((group,), kept)])

    def _ranked(self, group: Group) -> ranking.Ranking:
        rows = {name: reader.rows_of(group) for name, reader in self._readers.items()}
        readers = [(self._objective(name), own) for name, own in rows.items() if own.size]
        return ranking.ranked(group.width, readers)

    def _objective(self, name: str) -> Objective:
        path, _, matrix = name.rpartition("/")
        layer, survey = self._uses[path].layer, self._survey
        if survey and name in survey.moments:
            return survey.objective(name)
        w = tree.matrices(layer)[matrix].dense()
        return Objective(w, Gram(np.ones(len(w))), np.ones(w.shape[1]))

    def _assembled(self, replacements: dict[int, Layer | keras.KerasTensor], kept: Kept) -> Layer:
        graph = self.units.graph

        def widths(values: list[GraphTensor]) -> list[tuple[int, int]]:
            layouts = map(self.units.layout, values)
            return [(len(features(own, {})), len(features(own, kept))) for own in layouts]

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
            if is_plain:
                converted.mark_resized(new)
            if id(old) not in replacements and (is_plain or id(old) in called):
                tracking.change_built_widths(new, (inner | called)[id(old)])
        return narrow

    def _behind_normalisation(self, kept: Kept) -> list[str]:
        """The kernels whose inputs may change in size, as fewer units are normalised together."""
        uses = self._touched(kept)
        roots = {g.root for use in uses if resizing.mixes_units(use.layer) for g in use.reads}
        return [
            f"{use.path}/kernel"
            for use in uses
            if f"{use.path}/kernel" in self._readers and any(g.root in roots for g in use.reads)
        ]

    def _fit_in_turn(self, survey: Survey, narrow: Layer, owners: Mapping[str, "_Refit"]) -> None:
        """Fits those matrices again, to the inputs that the narrow layers before them give."""
        working = Twin(narrow)
        for some in survey.twin.passes(name for name in survey.moments if name in owners):
            for name, moments in working.moments(self._batches, some, survey.twin).items():
                owners[name].fit(name, moments)
                resizing.set_weights(working.places[name].layer, owners[name].weights())


class _Refit:
    """One layer with matrices, as it is narrowed. `layer` always has the latest fit."""

    def __init__(self, use: Use, slices: Mapping[str, Slice], kept: Kept) -> None:
        assert use.makes
        held, units = tree.matrices(use.layer), features((use.makes,), kept)
        _, columns = next(iter(slices.values()))
        self._whole = {name: matrix.dense()[:, columns] for name, matrix in held.items()}
        self._matrices = {name: self._whole[name][rows] for name, (rows, _) in slices.items()}
        self._bias = next((np.asarray(v)[..., columns] for v in tree.vectors(use.layer)), None)
        self._shifts: dict[str, np.ndarray] = {}
        self.layer = resizing.blank(use, len(features(use.reads, kept)), len(units))
        resizing.set_weights(self.layer, self.weights())

    def fit(self, name: str, moments: Moments) -> None:
        own = name.rpartition("/")[2]
        whole, centred = self._whole[own], self._bias is not None
        self._matrices[own] = moments.regression(whole, self._matrices[own], centred)
        self._shifts[own] = moments.shift(whole, self._matrices[own])
        resizing.set_weights(self.layer, self.weights())

    def weights(self) -> dict[str, np.ndarray]:
        if self._bias is None:
            return self._matrices
        bias = self._bias
        for name, shift in self._shifts.items():
            bias = shifted(bias, name, shift)
        return self._matrices | {"bias": bias}
