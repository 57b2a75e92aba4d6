"""The step of each Keras optimizer that the native update knows, as a rule and its numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras.optimizers import SGD, Adam, Optimizer, RMSprop

from compressproj.kernels.updates import Numbers

# A subclass that has one of these of its own takes other steps.
_STEP_METHODS = ("update_step", "_clip_gradients", "_apply_weight_decay", "_backend_update_step")


class Rule(NamedTuple):
    name: str
    numbers: Numbers
    slots: list[Sequence[keras.Variable]]  # Each lists one slot for each of the trained variables.


def covers(optimizer: Optimizer) -> bool:
    def steps_like(known: type[Optimizer]) -> bool:
        methods = [(getattr(optimizer, name), getattr(known, name)) for name in _STEP_METHODS]
        return all(getattr(own, "__func__", None) is stock for own, stock in methods)

    return any(map(steps_like, (SGD, Adam, RMSprop)))


def rule_of(optimizer: Optimizer, learning_rate: tf.Tensor) -> Rule:
    """The step that a built optimizer is about to take."""
    rate = _float(learning_rate)
    numbers = Numbers(rate=rate, decay=rate * _float(optimizer.weight_decay or 0))
    if isinstance(optimizer, Adam):
        steps, beta_1, beta_2 = _float(optimizer.iterations + 1), optimizer.beta_1, optimizer.beta_2
        correction = tf.sqrt(1 - _float(beta_2) ** steps) / (1 - _float(beta_1) ** steps)
        numbers = numbers._replace(
            rate=rate * correction,
            momentum=1 - beta_1,
            forgetting=1 - beta_2,
            epsilon=optimizer.epsilon,
        )
        largest = [optimizer._velocity_hats] if optimizer.amsgrad else []
        return Rule("adam", numbers, [optimizer._momentums, optimizer._velocities, *largest])
    numbers = numbers._replace(momentum=optimizer.momentum)
    if isinstance(optimizer, SGD):
        slots = [optimizer.momentums] if optimizer.momentums else []
        return Rule("nesterov" if slots and optimizer.nesterov else "sgd", numbers, slots)
    numbers = numbers._replace(forgetting=1 - optimizer.rho, epsilon=optimizer.epsilon)
    slots = [optimizer._velocities, optimizer._average_gradients, optimizer._momentums]
    name = "centered rmsprop" if optimizer.centered else "rmsprop"
    return Rule(name, numbers, [slot for slot in slots if slot])


def _float(value: float | tf.Tensor | keras.Variable) -> tf.Tensor:
    return keras.ops.cast(value, "float32")
