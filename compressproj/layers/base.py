"""What all layers with structured matrices share: their variables, and copies of them."""

import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import keras
import numpy as np
import tensorflow as tf

from compressproj.backend import paths
from compressproj.compat import checkpoint_types, probes
from compressproj.compat.weights import add_checkpointed_weight
from compressproj.core.parsable import former_defaults
from compressproj.core.shapes import Shape
from compressproj.core.theta import (
    Arrays,
    TensorLike,
    Theta,
    Variable,
    cast,
    part,
    prefixed,
    with_role,
)
from compressproj.layers import initial, stored_weights
from compressproj.layers.options import AsKerasHolds, Config, OnMatrix, WeightOptions
from compressproj.structures.base import Structure, checked_variables
from compressproj.structures.masked import Masked
from compressproj.structures.matrices import Held, Matrix, Structures, arrange
from compressproj.structures.parsing import as_structure, spell

if TYPE_CHECKING:  # SciPy is slow to import.
    from scipy.sparse import sparray


class StructuredLayer(keras.layers.Layer):
    """A layer whose `theta` holds structured matrices and plain vectors.

    A subclass defines `matrices`, and calls `add_matrix` and `add_vector` in `build`. If it also
    defines `stands_for` and `like`, then `compress` uses it in place of a layer of Keras.
    """

    def __init__(self, structure: Structures, *, path: str = "auto", **kwargs: Any) -> None:
        backend = keras.backend.backend()
        if backend != "tensorflow":
            raise RuntimeError(
                f"compressproj needs Keras' TensorFlow backend, got {backend!r}; "
                "set KERAS_BACKEND=tensorflow before importing Keras."
            )
        super().__init__(**kwargs)
        self.compute_path = paths.check(path)  # Keras has its own `path`: the place in a model.
        self.structure = _checked(structure)
        self._theta: dict[str, keras.Variable] = {}

    @classmethod
    def stands_for(cls, layer: keras.layers.Layer) -> bool:
        """Whether this class can take the place of that layer of Keras."""
        return False

    @classmethod
    def like(cls, layer: keras.layers.Layer, structure: Structures) -> Self:
        """A layer with the options of `layer`, whose matrices and vectors have the same names."""
        raise NotImplementedError

    @classmethod
    def matrix_of(cls, layer: keras.layers.Layer, weight: np.ndarray) -> np.ndarray:
        """A weight of `layer` as `[inputs, outputs]`."""
        return weight

    def resized_options(self, inputs: int, units: int) -> Config | None:
        """The config's entries for other sizes, or None if `narrow` cannot change this layer."""
        return None

    def as_keras_holds(self, matrix: tf.Tensor) -> tf.Tensor:
        """The inverse of `matrix_of`."""
        return matrix

    def as_matrix(self, weight: tf.Tensor) -> tf.Tensor:
        """The inverse of `as_keras_holds`."""
        return weight

    def keras_weight(self, name: str) -> tf.Tensor:
        """What the matching Keras layer would have in its attribute `name`."""
        return self.as_keras_holds(self.dense_matrix(name))

    def __getattr__(self, name: str) -> tf.Tensor:
        """Gives `kernel`, `embeddings` and `bias` to code that was written for Keras' layer.

        As properties they would be computed whenever Keras looks through a layer to save it.
        """
        theta = vars(self).get("_theta", {})
        if name in theta:
            return theta[name]
        if not name.startswith("_") and any(key.startswith(f"{name}/") for key in theta):
            return self.keras_weight(name)
        return object.__getattribute__(self, name)

    @property
    def matrices(self) -> dict[str, Matrix]:
        """The structure and sizes of each matrix of the built layer, by name."""
        raise NotImplementedError

    def gate_titles(self) -> tuple[str, ...]:
        """What a report calls the gates of a recurrent layer, in the order of the outputs."""
        return ()

    @property
    def has_matrices(self) -> bool:
        """Whether the layer has made its matrices, which it does when it is built."""
        return any("/" in key for key in self._theta)

    @property
    def theta(self) -> dict[str, keras.Variable]:
        """This flat dict holds the layer's variables, under keys such as `"kernel/w"` and `"bias"`.

        A matrix's keys are its name, a slash, and the names that its structure gives its variables.
        Each reading gives a new dict of the same variables, so assigning to a variable changes the
        layer, and replacing an entry does not.

        Raises:
            ValueError: If the layer has no weights yet.
        """
        if not self._theta:
            raise ValueError(
                f"The layer {self.name!r} has no weights yet; give it input_dim, or call it first."
            )
        return dict(self._theta)

    def arrange(self, shapes: Mapping[str, Shape]) -> dict[str, Matrix]:
        return arrange(self.structure, shapes)

    def add_matrix(self, name: str, options: WeightOptions) -> None:
        structure, shape = matrix = self.matrices[name]
        variables = checked_variables(structure, shape)
        weights = [key for key, variable in variables.items() if variable.trainable]
        if options.constraint and not _is_one_variable(matrix):
            raise ValueError(
                f"A constraint needs the whole matrix as one variable, which {structure} does not "
                f"store; remove the constraint on {name}, or use Dense or Pruned."
            )
        values = initial.initial_theta(matrix, options.initializer, self.variable_dtype)
        for key, variable in variables.items():
            floating = np.dtype(variable.dtype).kind == "f"
            created = self._add_to_theta(
                f"{name}/{key}",
                name=f"{name}_{key}",
                shape=variable.shape,
                dtype=self.variable_dtype if floating else _whole_dtype(variable),
                initializer=functools.partial(_constant, values[key]),
                trainable=variable.trainable or variable.probe,
                autocast=variable.trainable,
                aggregation=_aggregation(variable),
            )
            if variable.probe:
                probes.mark(created)
            if variable.dtype == "int64":
                checkpoint_types.accept_int32()
            if variable.dtype == "int32" and paths.accelerators():
                self.supports_jit = False  # XLA cannot reach a variable that is left on the host.

        def visible(w: tf.Tensor) -> tf.Tensor:
            """The weight as Keras holds it. Pruned weights must not count towards a norm."""
            if isinstance(structure, Masked):
                w = structure.visible(part(self.theta, name) | {weights[0]: w}, shape)
            return self.as_keras_holds(tf.convert_to_tensor(w))

        if options.constraint:
            self._theta[f"{name}/{weights[0]}"].constraint = AsKerasHolds(
                options.constraint, visible, self.as_matrix
            )
        if options.regularizer:
            self._theta[f"{name}/{weights[0]}"].regularizer = OnMatrix(
                lambda: options.regularizer(self.as_keras_holds(self.dense_matrix(name)))
            )

    def add_vector(self, name: str, shape: tuple[int, ...], options: WeightOptions) -> None:
        self._add_to_theta(name, name=name, shape=shape, **vars(options))

    def dense_matrix(self, name: str) -> tf.Tensor:
        structure, shape, theta, _ = self.held(name)
        return structure.to_dense(self.autocast_theta(theta, name), shape)

    def autocast_theta(self, theta: Theta, name: str) -> Theta:
        """A matrix's `theta`, all in the dtype in which Keras reads a weight just now.

        That is the variables' own, except inside a call under mixed precision.
        """
        structure, shape = self.matrices[name]
        weight = next(key for key, v in structure.variables(shape).items() if v.trainable)
        return cast(theta, self._theta[f"{name}/{weight}"].dtype)

    def tapped(self, theta: Theta, name: str) -> Theta:
        """The part of `theta` that a call multiplies by, for the matrix `name`."""
        structure, shape = self.matrices[name]
        return structure.tap(part(theta, name), shape)

    def held(self, name: str) -> Held:
        """One matrix, with the layer's variables as its values."""
        theta = part(self.theta, name)  # First, since it says so if the layer is not built.
        return Held(*self.matrices[name], theta, self)

    def step_counters(self, name: str) -> list[keras.Variable]:
        """The variables in which a matrix keeps the place of its schedule."""
        structure, shape = self.matrices[name]
        keys = with_role("step", structure.variables(shape))
        return [self._theta[f"{name}/{key}"] for key in keys]

    def is_trainable(self, name: str) -> bool:
        """Whether one matrix or vector is trained."""
        return any(v.trainable for key, v in self._theta.items() if key.split("/")[0] == name)

    def set_trainable(self, name: str, trainable: bool) -> None:
        """Freezes or thaws one matrix or vector."""
        if name not in self.matrices:
            self._theta[name].trainable = trainable
            return
        structure, shape = self.matrices[name]
        for key, variable in structure.variables(shape).items():
            if variable.trainable or variable.probe:
                self._theta[f"{name}/{key}"].trainable = trainable

    def restructured(self, changes: Mapping[str, tuple[Structure, Arrays]]) -> Self:
        """A copy, in which the matrices in `changes` have another structure and `theta`."""
        structures = {name: matrix.structure for name, matrix in self.matrices.items()}
        structures |= {name: structure for name, (structure, _) in changes.items()}
        config = self.get_config() | ({"structure": one_or_each(structures)} if structures else {})
        # A config has only the name of a function, which the user need not have registered.
        config |= {name: getattr(self, name) for name in config if name.endswith("activation")}
        for name, (structure, _) in changes.items():
            if not _is_one_variable(Matrix(structure, self.matrices[name].shape)):
                config = self._without_constraint(config, name)
        with initial.skipped():
            new = type(self).from_config(config)
            if self.built and not new.built:
                new.build_from_config(self.get_build_config())
        new.assign({k: v for k, v in self._theta.items() if k.split("/")[0] not in changes})
        for name, (_, theta) in changes.items():
            new.assign(prefixed(name, theta))
        for name in dict.fromkeys(key.split("/")[0] for key in self._theta):
            new.set_trainable(name, self.is_trainable(name))
        new.take_state(self)
        new.autocast = self.autocast
        return new

    def loop_choice(self) -> tuple[bool, str | None] | None:
        """Whether a call here and now takes the native loop, and if not, the reason as a sentence.

        A layer that has no loop over time answers None.
        """
        return None

    def take_state(self, layer: keras.layers.Layer) -> None:
        """Copies what `layer` carries from call to call."""

    def load_arrays(self, dense: Mapping[str, TensorLike | None]) -> None:
        """Fits matrices and sets vectors, by name; None keeps one as it is. All or nothing."""
        theta, matrices, values = self.theta, self.matrices, Arrays()
        for name, given in dense.items():
            if given is None:
                continue
            if name not in matrices and name not in theta:
                raise ValueError(f"The layer {self.name!r} was built without a {name}; pass None.")
            given = given.toarray() if _is_scipy_sparse(given) else given
            array = np.asarray(given, "float64" if self.variable_dtype == "float64" else "float32")
            if name in matrices:
                structure, shape = matrices[name]
                self._check_shape(name, array, (shape.inputs, shape.outputs))
                step = max(map(int, self.step_counters(name)), default=0)
                values |= prefixed(name, structure.from_dense(array, shape, step))
            else:
                values[name] = array
        self.assign(values)

    def assign(self, values: Theta) -> None:
        """Sets entries of `theta`, after checking all their shapes."""
        for key, value in values.items():
            self._check_shape(key, value, tuple(self._theta[key].shape))
        for key, value in values.items():
            self._theta[key].assign(value)

    def save_own_variables(self, store: stored_weights.Store) -> None:
        if self._theta:
            stored_weights.write(store, self.name, self.matrices, self._theta)

    def load_own_variables(self, store: stored_weights.Store) -> None:
        if self._theta or list(store.keys()):
            self.assign(stored_weights.read(store, self.name, self.matrices, self.theta))

    def get_config(self) -> Config:
        given = self.structure
        spelt = {k: spell(v) for k, v in given.items()} if isinstance(given, dict) else spell(given)
        return super().get_config() | {"structure": spelt, "path": self.compute_path}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Reads the structure with the defaults of earlier releases, which stored no frequency."""
        with former_defaults():
            read = {"structure": _checked(config["structure"])} if "structure" in config else {}
        return super().from_config({**config, **read})

    def _add_to_theta(self, key: str, **options: Any) -> keras.Variable:
        self._theta[key] = add_checkpointed_weight(self, key, **options)
        return self._theta[key]

    def _without_constraint(self, config: Config, matrix: str) -> Config:
        key = {"recurrent_kernel": "recurrent", "embeddings": "embeddings"}.get(matrix, "kernel")
        if config.get(f"{key}_constraint"):
            warnings.warn(
                f"{self.name}/{matrix} loses its constraint, which needs a whole matrix.",
                stacklevel=2,
            )
            return config | {f"{key}_constraint": None}
        return config

    def _check_shape(self, name: str, value: TensorLike, expected: tuple[int, ...]) -> None:
        if tuple(value.shape) != expected:
            raise ValueError(
                f"The {name} of {self.name!r} has the shape {expected}, got {tuple(value.shape)}."
            )


def one_or_each(structures: Mapping[str, Structure]) -> Structure | dict[str, Structure]:
    """The structure that all of a layer's matrices share, or else that of each by name."""
    distinct = set(structures.values())
    return distinct.pop() if len(distinct) == 1 else dict(structures)


def _checked(structure: Structures) -> Structure | dict[str, Structure]:
    if isinstance(structure, Mapping):
        return {name: as_structure(value) for name, value in structure.items()}
    return as_structure(structure)


def _is_scipy_sparse(value: object) -> TypeGuard["sparray"]:
    sparse = sys.modules.get("scipy.sparse")  # Whoever holds one of its arrays has imported it.
    return sparse is not None and sparse.issparse(value)


def _is_one_variable(matrix: Matrix) -> bool:
    """Whether the only weight is the whole matrix, which a constraint can then act on."""
    structure, shape = matrix
    weights = [v.shape for v in structure.variables(shape).values() if v.trainable]
    return weights == [(shape.inputs, shape.outputs)]


def _whole_dtype(variable: Variable) -> str:
    """The dtype of a variable of whole numbers.

    The native ops read an index in place if it is uint32, but a strategy cannot send that type to
    other workers.
    """
    narrow = variable.role == "index" and not tf.distribute.has_strategy()
    return "uint32" if narrow else variable.dtype


def _aggregation(variable: Variable) -> str:
    """How the values that several replicas assign become one."""
    return "none" if variable.trainable else "sum" if variable.probe else "only_first_replica"


def _constant(value: np.ndarray, shape: Sequence[int], dtype: str | None = None) -> tf.Tensor:
    return tf.cast(value, dtype or value.dtype)
