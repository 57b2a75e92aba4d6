"""Makes the layers and weights that take the place of a model's own, in other structures."""

import collections
from collections.abc import Mapping

import keras
import numpy as np
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.core import deadline
from compressproj.core.theta import Arrays, prefixed
from compressproj.layers import StructuredLayer, counterparts, initial
from compressproj.layers.base import one_or_each
from compressproj.layers.weight import Weight
from compressproj.models import isolation, tree
from compressproj.structures import Dense, Structure
from compressproj.structures.base import checked_variables
from compressproj.structures.fitting import relative_error
from compressproj.structures.matrices import Held

_BAD_FIT = 0.5  # a relative error
_DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)
_STOCK = tuple(
    kind
    for kind in vars(keras.layers).values()
    if isinstance(kind, type) and issubclass(kind, Layer) and kind is not Layer
)
_QUANTIZED = "it is quantized; compress the float model, and export that with quantize='int8'."


class FitWarning(UserWarning):
    """Every chosen matrix was converted, but some need training before they serve well."""


class Conversion:
    """Gathers the `replacements` for a copy of a model, and `notes` on what stays as it is."""

    def __init__(self, model: Layer) -> None:
        self.replacements: dict[int, Layer | keras.Variable] = {}
        self.notes: list[str] = []
        self.is_complete = True  # whether every chosen matrix was converted
        self.lossy: dict[str, Structure] = {}  # by "layer/matrix"
        self.errors: dict[str, float] = {}  # those matrices' relative errors, if they were trained
        self._layers = list(tree.walk(model))
        self._holders = collections.Counter(
            id(variable) for _, layer in self._layers for variable in tree.variables(layer)
        )
        normalised = keras.layers.SpectralNormalization
        self._overwritten = {
            id(lr.kernel) for _, lr in self._layers if isinstance(lr, normalised) and lr.built
        }
        self._trained = _looks_trained(model)
        self._fitted: list[tuple[keras.Variable, StructuredLayer, str]] = []
        self._refitted = False  # whether a matrix that had a structure was given a lossy one

    def fitted_values(self) -> isolation.Assignments | None:
        """What the original's variables must hold to equal the copy, if any values can."""
        if self._refitted:
            return None
        return [(old, new.as_keras_holds(new.dense_matrix(n))) for old, new, n in self._fitted]

    def bad_fits(self) -> list[str]:
        return [
            f"- {name} is fitted badly by {self.lossy[name]}, with an error of {error:.0%}; "
            "train it further, or compress it less."
            for name, error in self.errors.items()
            if error > _BAD_FIT
        ]

    def everywhere(self, structure: Structure) -> dict[str, Structure]:
        """The plan that gives `structure` to each kernel and table of Keras' layers and ours."""
        chosen = {}
        for path, layer in self._layers:
            if layer.quantization_mode and not tree.matrices(layer):
                self._stays(path, _QUANTIZED)
            elif not layer.built and counterparts.find(layer):
                self._stays(path, "it has no weights yet; call the model once, first.")
            for name, held in tree.matrices(layer).items():
                if isinstance(held.source, StructuredLayer) or _is_known(layer, name):
                    chosen[f"{path}/{name}"] = structure
                elif structure != Dense():
                    self._stays(f"{path}/{name}", "only a glob that names it compresses it.")
        return chosen

    def apply(self, plan: Mapping[str, Structure]) -> None:
        for path, layer in self._layers:
            held = tree.matrices(layer)
            wanted = {
                name: plan[f"{path}/{name}"]
                for name, matrix in held.items()
                if self._fits(f"{path}/{name}", plan.get(f"{path}/{name}"), layer, matrix)
            }
            try:
                if wanted:
                    self._convert(path, layer, held, wanted)
            except ValueError as error:
                self._stays(path, str(error))

    def _fits(self, name: str, structure: Structure | None, layer: Layer, held: Held) -> bool:
        if structure is None or id(held.source) in self.replacements:
            return False
        try:
            if layer.quantization_mode:
                raise ValueError(_QUANTIZED)
            if id(held.source) in self._overwritten:
                raise ValueError("SpectralNormalization writes to the whole matrix at each step.")
            checked_variables(structure, held.shape)
        except ValueError as error:
            self._stays(name, str(error))
            return False
        return True

    def _convert(
        self, path: str, layer: Layer, held: dict[str, Held], wanted: dict[str, Structure]
    ) -> None:
        if isinstance(layer, StructuredLayer):
            fitted = {
                name: (structure, self._fit(f"{path}/{name}", structure, held[name]))
                for name, structure in wanted.items()
            }
            self.replacements[id(layer)] = layer.restructured(fitted)
            return
        tied = any(self._holders[id(matrix.source)] > 1 for matrix in held.values())
        if not tied and (kind := counterparts.find(layer)):
            self._stand_in(path, layer, kind, held, dict.fromkeys(held, Dense()) | wanted)
            return
        for name, structure in wanted.items():
            source = held[name].source
            if isinstance(source, Weight):
                theta = self._fit(f"{path}/{name}", structure, held[name])
                new = source.restructured({source.name: (structure, theta)})
                self.replacements[id(source)] = new
            elif structure != Dense():
                matrix = tree.as_stored(layer, source)
                with initial.skipped():
                    new = Weight.of(source, structure, matrix.shape)
                new.assign(prefixed(new.name, self._fit(f"{path}/{name}", structure, matrix)))
                self.replacements[id(source)] = new
                self._fitted.append((source, new, new.name))

    def _stand_in(
        self,
        path: str,
        layer: Layer,
        kind: type[StructuredLayer],
        held: dict[str, Held],
        structures: dict[str, Structure],
    ) -> None:
        with initial.skipped():
            new = kind.like(layer, one_or_each(structures))
            tracking.build_like(new, layer)
        for name, structure in structures.items():
            new.assign(prefixed(name, self._fit(f"{path}/{name}", structure, held[name])))
            new.set_trainable(name, held[name].source.trainable)
            if structure != Dense():
                self._fitted.append((held[name].source, new, name))
        for old in tree.vectors(layer):
            new.assign({old.name: old.numpy().reshape(new.theta[old.name].shape)})
            new.set_trainable(old.name, old.trainable)
            self.replacements[id(old)] = new.theta[old.name]
        new.take_state(layer)
        new.autocast = layer.autocast
        self.replacements[id(layer)] = new

    def _fit(self, name: str, structure: Structure, held: Held) -> Arrays:
        deadline.check()
        matrix, kept = held.dense(), held.unpruned()
        fitted = Held.fitted(structure, matrix, held.shape, kept)
        self._refitted |= isinstance(held.source, StructuredLayer) and structure != Dense()
        kept_now = None if kept is None else fitted.unpruned()
        if kept is not None and kept_now is not None and (kept_now & ~kept).any():
            self.notes.append(f"- {name} was pruned; under {structure} some weights can return.")
        if structure != Dense():
            self.lossy[name] = structure
            if self._trained:
                self.errors[name] = relative_error(fitted.dense(), matrix)
        return dict(fitted.theta)

    def _stays(self, name: str, reason: str) -> None:
        self.is_complete = False
        self.notes.append(f"- {name} stays as it is: {reason}")


def _is_known(layer: Layer, matrix: str) -> bool:
    """Whether a matrix is a kernel or a table of embeddings in one of Keras' own layers."""
    owner = layer.cell if isinstance(layer, keras.layers.RNN) else layer
    depthwise = isinstance(layer, _DEPTHWISE) or matrix == "depthwise_kernel"
    return isinstance(owner, _STOCK) and not depthwise and matrix.endswith(("kernel", "embeddings"))


def _looks_trained(model: Layer) -> bool:
    """Whether a bias has left the zeros and ones that it starts as, or the model has no bias."""
    biases = [np.asarray(v) for v in model.weights if v.name in ("bias", "beta")]
    return not biases or any(((bias != 0) & (bias != 1)).any() for bias in biases)
