"""Makes a Keras optimizer write the true gradient into a probe.

A probe is a variable with `overwrite_with_gradient`. Keras made that flag for the scales of float8
training, so it treats such a variable in three ways that are wrong for a gradient:

- gradient accumulation keeps the largest entry of the batches, and not their mean;
- loss scaling is not undone;
- `use_ema` keeps no average of it, and then fails where it reads one.

When the first probe is made, three methods of the optimizers are wrapped to put that right. They
treat every other variable as before, and an optimizer has the same variables as without them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer, Optimizer

from compressproj.compat import patching


def mark(variable: keras.Variable) -> None:
    patching.require(variable, "overwrite_with_gradient")
    _wrap_optimizers()
    variable.overwrite_with_gradient = variable.is_gradient_probe = True


def _is_probe(variable: keras.Variable) -> bool:
    return getattr(variable, "is_gradient_probe", False)


@functools.cache
def _wrap_optimizers() -> None:
    patching.wrap(Optimizer, "_overwrite_variables_directly_with_gradients", _write_probes)
    patching.wrap(LossScaleOptimizer, "_overwrite_variable_with_gradient", _stays_scaled)
    patching.wrap(Optimizer, "add_optimizer_variables", _add_slots)


def _write_probes(
    stock: Callable[..., Any],
    optimizer: Optimizer,
    gradients: Sequence[tf.Tensor],
    variables: Sequence[keras.Variable],
) -> Any:
    """Returns the gradients and variables that are left for an ordinary update."""
    others = [i for i, variable in enumerate(variables) if not _is_probe(variable)]
    for gradient, variable in zip(gradients, variables, strict=True):
        if _is_probe(variable):
            variable.assign(_gradient_of_the_step(optimizer, variable, gradient))
    return stock(optimizer, [gradients[i] for i in others], [variables[i] for i in others])


def _gradient_of_the_step(
    optimizer: Optimizer, probe: keras.Variable, gradient: tf.Tensor
) -> tf.Tensor:
    """The mean over a step's batches. It is complete after the last, which is when it is read."""
    gradient = tf.convert_to_tensor(gradient)
    if optimizer.loss_scale_factor is not None:
        gradient /= optimizer.loss_scale_factor
    batches = optimizer.gradient_accumulation_steps
    if not batches:
        return gradient
    patching.require(optimizer, "_accumulated_gradients", "_get_variable_index", "_iterations")
    accumulator = optimizer._accumulated_gradients[optimizer._get_variable_index(probe)]
    first = tf.equal(optimizer._iterations % batches, 0)
    total = gradient + tf.where(first, tf.zeros_like(gradient), accumulator)
    accumulator.assign(total)
    return total / batches


def _stays_scaled(
    stock: Callable[..., bool], optimizer: Optimizer, variable: keras.Variable
) -> bool:
    return not _is_probe(variable) and stock(optimizer, variable)


def _add_slots(
    stock: Callable[..., Any],
    optimizer: Optimizer,
    trainable_variables: Sequence[keras.Variable],
    name: Any,
    *arguments: Any,
    **named: Any,
) -> Any:
    """A probe is its own moving average, so that averaging it and copying that back do nothing."""
    slots = stock(optimizer, trainable_variables, name, *arguments, **named)
    if name != "average":
        return slots
    pairs = zip(trainable_variables, slots, strict=True)
    return [variable if _is_probe(variable) else slot for variable, slot in pairs]
