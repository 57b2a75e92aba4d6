"""What a sample says of each matrix: how its inputs vary, and how much each output matters."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat.tracing import arrays
from compressproj.converting.calibration.moments import Moments
from compressproj.converting.calibration.twin import Place, Twin, places, shifted
from compressproj.core import deadline
from compressproj.core.nests import Nest
from compressproj.core.theta import prefixed
from compressproj.structures import Pruned
from compressproj.structures.objective import Gram, Objective
from compressproj.training import distances, heads

_PROBES = 8
_LEAST_IMPORTANCE = 0.02  # of the mean over a matrix's outputs


@dataclasses.dataclass(frozen=True)
class Survey:
    """Has an entry for each matrix that the sample reaches, in the order in which it does.

    An error e in output j of a matrix moves the model's outputs by about `importance[j] · e² / 2`,
    as `distances.distance` measures that. So errors of different matrices can be compared.
    """

    twin: Twin
    moments: dict[str, Moments]
    importance: dict[str, np.ndarray]
    _objectives: dict[str, Objective] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        twin: Twin,
        batches: Iterable[Nest],
        names: Collection[str] | None = None,
        kinds: Sequence[distances.Kind] | None = None,
    ) -> "Survey":
        """Surveys the matrices in `names`, or all. `kinds` says what the model's outputs are."""
        moments = twin.moments(batches, twin.places if names is None else names)
        grams = {n: each.gram(twin.places[n].dense(), False) for n, each in moments.items()}
        return cls(twin, moments, _importance(twin, batches, grams, kinds))

    def objective(self, name: str, moments: Moments | None = None) -> Objective:
        """One matrix's least-squares problem. Its inputs are centred if it has a bias.

        `moments` are of the inputs that a changed model gives the matrix. The target is then the
        matrix that best turns those inputs into the original's outputs.
        """
        if moments is None:
            if name not in self._objectives:
                self._objectives[name] = self.objective(name, self.moments[name])
            return self._objectives[name]
        place = self.twin.places[name]
        original, centred = place.dense().astype(np.float32), place.has_bias
        target = moments.regression(original, original, centred)
        gram, norms = moments.gram(original, centred), moments.norms.astype(np.float32)
        return Objective(target, gram, self.importance[name], input_norms=norms)

    def fit(
        self,
        name: str,
        place: Place,
        moments: Moments | None = None,
        allowed: np.ndarray | None = None,
    ) -> float:
        """Fits that matrix of a compressed copy, and its bias. Returns the relative error.

        If the fit ends in a local minimum that is worse than its start, the matrix stays as it was.
        """
        objective = dataclasses.replace(self.objective(name, moments), allowed=allowed)
        (layer, matrix), original = place, self.twin.places[name]
        old = layer.held(matrix)
        new = old._replace(theta=old.structure.calibrated(arrays(old.theta), old.shape, objective))
        ranks_by_sample = isinstance(old.structure, Pruned) and old.structure.needs_sample
        if ranks_by_sample or objective.error(new.dense()) <= objective.error(old.dense()):
            layer.assign(prefixed(matrix, new.theta))
        if original.has_bias:
            shift = (moments or self.moments[name]).shift(original.dense(), place.dense())
            layer.assign({"bias": shifted(layer.theta["bias"], matrix, shift)})
        return objective.relative_error(place.dense())


def calibrate(
    small: Layer,
    survey: Survey,
    batches: Iterable[Nest],
    names: Collection[str],
    unpruned: Mapping[str, np.ndarray | None] | None = None,
) -> dict[str, float]:
    """Refits those matrices of `small`, a compressed copy of the surveyed model, layer by layer.

    Each is given the inputs that the layers before it make once they are compressed, and is asked
    for the outputs that it had in the original. So it makes up for some of their error too. It
    keeps only weights that the original has, or else those flagged in `unpruned`.

    Returns the relative error of the outputs of each matrix that the sample reached.
    """
    original, working = survey.twin, Twin(survey.twin.model)
    after, errors = places(small), dict[str, float]()
    if unpruned is None:
        before = places(original.original).items()
        unpruned = {n: layer.held(matrix).unpruned() for n, (layer, matrix) in before if n in names}
    for some in original.passes(n for n in survey.moments if n in names and n in after):
        moments = working.moments(batches, some, original) if errors else {}
        for name in some:
            errors[name] = survey.fit(name, after[name], moments.get(name), unpruned.get(name))
            working.assign(name, after[name])
    return errors


def _importance(
    twin: Twin,
    batches: Iterable[Nest],
    grams: Mapping[str, Gram],
    kinds: Sequence[distances.Kind] | None,
) -> dict[str, np.ndarray]:
    """How much an error in each output of each matrix moves the model's outputs.

    As in K-FAC, the curvature is taken to be XᵀX times a factor for each output. A random probe's
    gradient, once whitened, then has that factor as its variance in each column.
    """
    layers = {name: twin.places[name] for name in grams}
    weights = {name: layer.theta[f"{own}/w"].value for name, (layer, own) in layers.items()}
    sums = {name: np.zeros(w.shape[1]) for name, w in weights.items()}
    rng, taken = np.random.default_rng(0), 0
    while weights and taken < _PROBES:
        for batch in itertools.islice(batches, _PROBES - taken):
            taken += 1
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                outputs = twin.run(batch)
                kinds = kinds or heads.kinds(twin.original, outputs)
                pairs = zip(kinds, distances.floats(outputs), strict=True)
                total = sum((distances.probe(kind, y, rng) for kind, y in pairs), tf.zeros([]))
            deadline.check()
            try:
                gradients = tape.gradient(total, weights, unconnected_gradients="zero")
            except LookupError:  # An op of the model has no gradient.
                continue
            for name, gradient in gradients.items():
                deadline.check()
                scaled = np.asarray(tf.convert_to_tensor(gradient), np.float64) / grams[name].norms
                sums[name] += np.mean(grams[name].through(lambda v: v**-0.5, scaled) ** 2, 0)
    return {name: _smoothed(total / _PROBES) for name, total in sums.items()}


def _smoothed(importance: np.ndarray) -> np.ndarray:
    """Gives each output a floor. With no gradient, as before an argmax, all outputs count alike."""
    if not np.isfinite(importance).all() or not importance.any():
        return np.ones(len(importance))
    return importance + _LEAST_IMPORTANCE * importance.mean()
