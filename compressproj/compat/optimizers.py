"""The private state of optimizers, and the private methods in which Keras' take a step."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras.optimizers import SGD, Adam, Optimizer

from compressproj.compat import patching

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices

MOVING_AVERAGE = "_model_variables_moving_average"  # It holds an optimizer's slots under use_ema.
# Keras calls these methods, in this order, and then `_backend_update_step`.
_BEFORE_THE_STEP = ("_clip_gradients", "_apply_weight_decay")
_STEP_METHODS = (*_BEFORE_THE_STEP, "_backend_update_step", "update_step")


def tensorflow_variable(variable: keras.Variable | tf.Variable) -> tf.Variable:
    """An optimizer takes TensorFlow's variables as well as Keras' own, which wrap those."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def trained_variables(optimizer: Optimizer) -> list[tf.Variable]:
    patching.require(optimizer, "_trainable_variables")
    return list(map(tensorflow_variable, optimizer._trainable_variables))


def slots_by_name(optimizer: Optimizer, variable: keras.Variable) -> dict[str, keras.Variable]:
    """The slots of the shape of `variable`, by the attribute that lists them for all weights."""
    trained = trained_variables(optimizer)
    index = next((i for i, each in enumerate(trained) if each is variable.value), None)
    if index is None:
        return {}
    own = {id(slot) for slot in optimizer.variables}
    return {
        name: listed[index]
        for name, listed in vars(optimizer).items()
        if name != "_variables" and isinstance(listed, list) and len(listed) == len(trained)
        if id(listed[index]) in own and listed[index].shape == variable.shape
    }


def config_without_rate(optimizer: Optimizer) -> dict[str, Any]:
    """The config with a rate of 1, since a function that gives the rate need not have a config."""
    patching.require(optimizer, "_learning_rate")
    plain = object.__new__(type(optimizer))
    vars(plain).update(vars(optimizer), _learning_rate=1.0)
    return plain.get_config() | {"learning_rate": 1.0}


def initial_accumulator(optimizer: tf.compat.v1.train.Optimizer) -> float:
    """The start of the slot "accumulator" in Adagrad and its kin. In others it starts at 0."""
    if isinstance(optimizer, tf.compat.v1.train.AdagradOptimizer):
        patching.require(optimizer, "_initial_accumulator_value")
    return vars(optimizer).get("_initial_accumulator_value", 0.0)


def steps_like(optimizer: Optimizer, stock: type[Optimizer]) -> bool:
    """Whether `optimizer` clips, decays and steps by the methods of the class `stock`."""
    patching.require(stock, *_STEP_METHODS)
    own = {name for name, value in vars(optimizer).items() if not isinstance(value, OwnRates)}
    return all(
        name not in own and getattr(type(optimizer), name) is getattr(stock, name)
        for name in _STEP_METHODS
    )


class OwnRates:
    """Stands in for one optimizer's `update_step`, and gives some variables a share of the rate."""

    def __init__(self, optimizer: Optimizer) -> None:
        patching.require(optimizer, "_var_key")  # It is the same for each device's copy.
        self._shares: dict[object, Callable[[], Any]] = {}
        self._optimizer, self._step = optimizer, optimizer.update_step
        optimizer.update_step = self

    @classmethod
    def on(cls, optimizer: Optimizer) -> "OwnRates":
        step = optimizer.update_step
        return step if isinstance(step, cls) else cls(optimizer)

    @classmethod
    def rate(cls, optimizer: Optimizer, variable: keras.Variable, rate: Any) -> Any:
        """The rate of one variable, under any optimizer."""
        step = optimizer.update_step
        share = step._shares.get(optimizer._var_key(variable)) if isinstance(step, cls) else None
        return keras.ops.cast(rate, "float32") * share() if share else rate

    def give(self, variable: keras.Variable, share: Callable[[], Any]) -> None:
        self._shares[self._optimizer._var_key(variable)] = share

    def __call__(self, gradient: Gradient, variable: keras.Variable, learning_rate: Any) -> None:
        self._step(gradient, variable, self.rate(self._optimizer, variable, learning_rate))


class OwnStep(abc.ABC):
    """Takes over the clipping, the weight decay and the update of one Keras optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        patching.require(optimizer, *_STEP_METHODS, "_use_weight_decay", "_get_variable_index")
        self.optimizer = optimizer
        self._intercepted: set[str] = set()
        for name in _BEFORE_THE_STEP:
            setattr(optimizer, name, functools.partial(self._skip, name))
        optimizer._backend_update_step = self

    @classmethod
    def of(cls, optimizer: Optimizer) -> Any:
        """The instance of this class that has taken over `optimizer`, or None."""
        step = vars(optimizer).get("_backend_update_step")
        return step if isinstance(step, cls) else None

    @abc.abstractmethod
    def step(
        self, gradients: Sequence[Gradient], variables: Sequence[keras.Variable], rate: tf.Tensor
    ) -> None:
        """Clips `gradients`, and decays and updates `variables`."""

    def __call__(self, *arguments: Any) -> None:
        for name in _BEFORE_THE_STEP:
            if name not in self._intercepted:  # Keras has done that work elsewhere: not twice!
                raise patching.missing(f"a step that calls Optimizer.{name}", "keras")
        self.step(*arguments)

    def stock_clip(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        return type(self.optimizer)._clip_gradients(self.optimizer, gradients)

    def stock_step(
        self, clipped: Sequence[Gradient], variables: Sequence[keras.Variable], rate: tf.Tensor
    ) -> None:
        """Keras' own weight decay and update."""
        stock = type(self.optimizer)
        stock._apply_weight_decay(self.optimizer, variables)
        stock._backend_update_step(self.optimizer, clipped, variables, rate)

    def decays(self, variable: keras.Variable) -> bool:
        optimizer = self.optimizer
        return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)

    def slots(self, variable: keras.Variable) -> list[keras.Variable]:
        """The state of an SGD, Adam or RMSprop for `variable`, in the native update's order."""
        optimizer = self.optimizer
        if isinstance(optimizer, SGD):
            names = ["momentums"]
        elif isinstance(optimizer, Adam):
            names = ["_momentums", "_velocities"]
            names += ["_velocity_hats"] if optimizer.amsgrad else []
        else:
            names = ["_velocities", "_average_gradients", "_momentums"]
        patching.require(optimizer, *names)
        lists = [getattr(optimizer, name) for name in names]  # One that is not needed is empty.
        return [slots[optimizer._get_variable_index(variable)] for slots in lists if slots]

    def _skip(self, name: str, given: Sequence[Any]) -> list[Any]:
        self._intercepted.add(name)
        return list(given)
