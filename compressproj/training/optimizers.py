"""Finds the optimizers that train a layer, and their state for each of its weights."""

import concurrent.futures
import warnings
import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer
from keras.optimizers import Optimizer

from compressproj.compat import tracking
from compressproj.compat.optimizers import (
    MOVING_AVERAGE,
    config_without_rate,
    slots_by_name,
    trained_variables,
)
from compressproj.models import tree

Given = TypeVar("Given", bound=Optimizer)
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None


class OptimizerSlot(NamedTuple):
    """An optimizer's variable with one entry a weight. For a new weight w it is `start + slope·w`.

    Momentum starts at zero, Adagrad's accumulator at a constant, and a moving average at w.
    """

    variable: keras.Variable
    start: float = 0.0
    slope: float = 0.0

    def fresh(self, w: tf.Tensor) -> tf.Tensor:
        return self.start + self.slope * w


def check(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must be a Keras optimizer such as Adam(), got {optimizer!r}.")


def unwrapped(given: object) -> list[Optimizer]:
    """The optimizers that update weights, out of any wrappers, lists and dicts."""
    return list({id(optimizer): optimizer for optimizer in _innermost(given)}.values())


def held_by(model: Layer) -> list[Optimizer]:
    """The optimizer that `model` was compiled with, and any that its own `train_step` keeps."""
    return unwrapped([list(vars(layer).values()) for layer in tree.layers(model)])


def trains(optimizer: Optimizer, layer: Layer) -> bool:
    own = {id(variable.value) for variable in tracking.own_variables(layer)}
    return any(id(variable) in own for variable in trained_variables(optimizer))


def slots(optimizer: Optimizer, variable: keras.Variable) -> list[OptimizerSlot]:
    found = slots_by_name(optimizer, variable)
    starts = _starts(optimizer) if found else {}
    return [OptimizerSlot(slot, *starts.get(name, ())) for name, slot in found.items()]


def _innermost(given: object) -> Iterator[Optimizer]:
    if isinstance(given, keras.optimizers.LossScaleOptimizer):
        yield from _innermost(given.inner_optimizer)
    elif isinstance(given, keras.optimizers.MultiOptimizer):
        yield from _innermost(given.optimizers)
    elif isinstance(given, Optimizer):  # A user's wrapper may have state of its own.
        yield given
        yield from _innermost([v for v in vars(given).values() if isinstance(v, Optimizer)])
    elif isinstance(given, list | tuple | dict):
        for item in given.values() if isinstance(given, dict) else given:
            yield from _innermost(item)


_known_starts: MutableMapping[Optimizer, dict[str, tuple[float, float]]] = (
    weakref.WeakKeyDictionary()
)


def _starts(optimizer: Optimizer) -> dict[str, tuple[float, float]]:
    """The start and the slope of each kind of slot, read from a new optimizer of that config."""
    if optimizer not in _known_starts:
        # The average is built as zeros, but the first step sets it to the weights.
        _known_starts[optimizer] = _tried(optimizer) | {MOVING_AVERAGE: (0.0, 1.0)}
    return _known_starts[optimizer]


def _tried(optimizer: Optimizer) -> dict[str, tuple[float, float]]:
    # A new thread is outside any trace and strategy, so these do not see the variables made there.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        values = thread.submit(_slots_of_a_twin, optimizer)
    try:
        return {name: (float(at[0]), float(at[1] - at[0])) for name, at in values.result().items()}
    except (TypeError, ValueError, NotImplementedError) as error:
        warnings.warn(
            f"{type(optimizer).__name__} cannot be made from its config ({error}), so its state "
            "is taken to start at zero for the weights that restart; give it a get_config.",
            stacklevel=2,
        )
        return {}


def _slots_of_a_twin(optimizer: Optimizer) -> dict[str, np.ndarray]:
    """The slots with which a new optimizer of that config starts, for the weights 0 and 1."""
    twin = type(optimizer).from_config(config_without_rate(optimizer))
    weight = keras.Variable([[0.0, 1.0], [0.0, 1.0]], name="weight")
    twin.build([weight])
    slots = slots_by_name(twin, weight)
    return {name: np.asarray(slot, float)[0] for name, slot in slots.items()}
