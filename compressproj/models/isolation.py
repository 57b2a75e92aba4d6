"""What a call of a model may change, and how that is put back.

A call may assign to the model's variables, and it may draw random numbers. `preserved` undoes both
when its block ends. `isolated` adds what a trial run on made-up inputs needs.
"""

import contextlib
import random
import warnings
from collections.abc import Iterable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing, tracking
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.models import signatures, tree

# Variables, each with the value that it is to hold during one run.
Assignments = Sequence[tuple[keras.Variable, tf.Tensor | np.ndarray]]


def state_of(*models: Layer) -> list[keras.Variable]:
    """The variables that a call may change: moving averages, seeds, metrics and carried states."""
    return [
        variable
        for model in models
        for variable in model.non_trainable_variables + model.metrics_variables + carried(model)
    ]


def carried(model: Layer) -> list[keras.Variable]:
    """The states that stateful layers carry from call to call. They are no weights of the model."""
    stateful = filter(tree.is_stateful, tree.layers(model))
    states = [getattr(layer, "states", None) for layer in stateful]  # A user's layer may have none.
    return list({id(v): v for v in nests.leaves(states, keras.Variable)}.values())


class Snapshot:
    """The present values of some variables. TensorFlow copies a value only when it changes."""

    def __init__(self, variables: Iterable[keras.Variable | tf.Variable]) -> None:
        self._values = [(v, tf.identity(tf.convert_to_tensor(v))) for v in variables]

    def restore(self) -> None:
        for variable, value in self._values:
            variable.assign(value)


@contextlib.contextmanager
def preserved(variables: Iterable[keras.Variable | tf.Variable] = ()) -> Iterator[None]:
    """Afterwards `variables` and the seeds of Python, NumPy and TensorFlow are as they were."""
    snapshot, python, numpy = Snapshot(variables), random.getstate(), np.random.get_state()
    try:
        with tracing.own_operation_seeds():
            yield
    finally:
        snapshot.restore()
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def isolated(model: Layer, assignments: Assignments = ()) -> Iterator[None]:
    """Inside, `model` runs eagerly at any length, and builds, changes and warns of nothing."""
    layers = tree.layers(model)
    attributes = [value for layer in layers for value in vars(layer).values()]
    # Keras' stateless scope guards Keras' variables, but not the plain ones of TensorFlow.
    unguarded = [v for v in attributes if isinstance(v, tf.Variable) and not v.trainable]
    eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)  # A trace made here would keep `assignments` for good.
    try:
        with (
            preserved(unguarded),
            warnings.catch_warnings(action="ignore"),
            tracking.as_built_for_any_length(layers),
            keras.StatelessScope(assignments),
        ):
            yield
    finally:
        tf.config.run_functions_eagerly(eager)


def run(model: Layer, inputs: Nest, assignments: Assignments = (), training: bool = False) -> Nest:
    """The outputs of one isolated call."""
    with isolated(model, assignments):
        return signatures.call(model, inputs, training)
