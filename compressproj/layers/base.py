"""What all layers with structured matrices share: variables, loading and saving."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj import paths
from compressproj.layers.initial import initial_theta
from compressproj.layers.options import WeightOptions
from compressproj.matrices import Matrix, part, prefixed
from compressproj.structures.base import Arrays, Theta

WEIGHTS_FORMAT = 1


class StructuredLayer(keras.layers.Layer):
    """A layer whose `theta` holds structured matrices and plain vectors.

    A subclass defines `matrices`, and calls `add_matrix` and `add_vector` in `build`.
    """

    def __init__(self, *, path: str = "auto", **kwargs: Any) -> None:
        if (backend := keras.backend.backend()) != "tensorflow":
            raise RuntimeError(
                f"compressproj needs Keras' TensorFlow backend, got {backend!r}; "
                "set KERAS_BACKEND=tensorflow before importing Keras."
            )
        super().__init__(**kwargs)
        self.compute_path = paths.check(path)  # Keras has its own `path`: the place in a model.
        self._theta: dict[str, keras.Variable] = {}

    @property
    def matrices(self) -> dict[str, Matrix]:
        """The structure and sizes of each matrix of the built layer, by name."""
        raise NotImplementedError

    @property
    def theta(self) -> dict[str, keras.Variable]:
        """The layer's variables, under keys such as "kernel/w" and "bias"."""
        if not self._theta:
            raise ValueError(
                f"The layer {self.name!r} has no weights yet; give it input_dim, or call it first."
            )
        return dict(self._theta)

    def add_matrix(self, name: str, options: WeightOptions) -> None:
        structure, shape = matrix = self.matrices[name]
        variables = structure.variables(shape)
        weights = [key for key, variable in variables.items() if variable.trainable]
        full = [(shape.inputs, shape.outputs)]
        if options.constraint and [variables[key].shape for key in weights] != full:
            raise ValueError(
                f"A constraint needs the whole matrix as one variable, which {structure} does not "
                f"store; remove the constraint on {name}, or use Dense or Pruned."
            )
        values = initial_theta(matrix, options.initializer, self.variable_dtype)
        for key, variable in variables.items():
            floating = np.dtype(variable.dtype).kind == "f"
            self._theta[f"{name}/{key}"] = self.add_weight(
                name=f"{name}_{key}",
                shape=variable.shape,
                dtype=self.variable_dtype if floating else variable.dtype,
                initializer=functools.partial(_constant, values[key]),
                trainable=variable.trainable,
                constraint=options.constraint if variable.trainable else None,
                aggregation="none" if variable.trainable else "only_first_replica",
            )
        if options.regularizer:
            self._theta[f"{name}/{weights[0]}"].regularizer = _OnMatrix(
                lambda: options.regularizer(self.dense_matrix(name))
            )

    def add_vector(self, name: str, size: int, options: WeightOptions) -> None:
        self._theta[name] = self.add_weight(name=name, shape=(size,), **vars(options))

    def dense_matrix(self, name: str) -> tf.Tensor:
        theta = part(self.theta, name)
        structure, shape = self.matrices[name]
        return structure.to_dense(theta, shape)

    def load_arrays(self, dense: Mapping[str, Any]) -> None:
        """Fits matrices and sets vectors, by name; None keeps one as it is. All or nothing."""
        theta, matrices, values = self.theta, self.matrices, {}
        for name, given in dense.items():
            if given is None:
                continue
            if name not in matrices and name not in theta:
                raise ValueError(f"The layer {self.name!r} was built without a {name}; pass None.")
            array = np.asarray(given, "float64" if self.variable_dtype == "float64" else "float32")
            if name in matrices:
                structure, shape = matrices[name]
                self._check_shape(name, array, (shape.inputs, shape.outputs))
                step = int(theta.get(f"{name}/step", 0))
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

    def save_own_variables(self, store: Any) -> None:
        """Writes each matrix in its compact form, by name."""
        if not self._theta:
            return
        stored = {key: np.asarray(value) for key, value in self._theta.items() if "/" not in key}
        for name, (structure, shape) in self.matrices.items():
            stored |= prefixed(name, structure.encode(part(self._theta, name), shape))
        store["format"] = np.int32(WEIGHTS_FORMAT)
        for key, value in stored.items():
            store[key.replace("/", ".")] = value  # HDF5 would read a slash as a folder.

    def load_own_variables(self, store: Any) -> None:
        keys = store.keys()  # A store cannot be iterated.
        stored: Arrays = {key.replace(".", "/"): np.asarray(store[key]) for key in keys}
        if not stored and not self._theta:
            return
        if (found := stored.pop("format", None)) != WEIGHTS_FORMAT:
            cause = "of another kind of layer" if found is None else f"in the newer format {found}"
            remedy = "use load_dense" if found is None else "upgrade compressproj"
            raise ValueError(f"The weights for {self.name!r} are {cause}; {remedy}.")
        theta, values = self.theta, {key: value for key, value in stored.items() if "/" not in key}
        try:
            for name, (structure, shape) in self.matrices.items():
                values |= prefixed(name, structure.decode(part(stored, name), shape))
        except KeyError:
            values = {}
        if values.keys() != theta.keys():
            raise ValueError(
                f"The file holds {sorted(stored)} for {self.name!r}, which has {sorted(theta)}; "
                "load it into a layer with the same structure and options."
            )
        self.assign(values)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"path": self.compute_path}

    def _check_shape(self, name: str, value: Any, expected: tuple[int, ...]) -> None:
        if tuple(value.shape) != expected:
            raise ValueError(
                f"The {name} of {self.name!r} has the shape {expected}, got {tuple(value.shape)}."
            )


class _OnMatrix(keras.regularizers.Regularizer):
    """Hangs on one variable, but penalises the matrix that the structure stands for."""

    def __init__(self, penalty: Callable[[], tf.Tensor]) -> None:
        self.penalty = penalty

    def __call__(self, _: tf.Tensor) -> tf.Tensor:
        return self.penalty()


def _constant(value: np.ndarray, shape: Any, dtype: str | None = None) -> tf.Tensor:
    return tf.cast(value, dtype or value.dtype)
