"""An optimizer's step on the weights that a mask keeps. `runtime/src/updates` has the equations."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from compressproj.kernels import loader
from compressproj.kernels.operands import Operand


class Numbers(NamedTuple):
    """`UpdateNumbers` of `runtime/src/updates/update.h`, which describes them."""

    scale: float | tf.Tensor = 1.0
    clip: float | tf.Tensor = 0.0
    decay: float | tf.Tensor = 0.0
    rate: float | tf.Tensor = 0.0
    momentum: float | tf.Tensor = 0.0
    forgetting: float | tf.Tensor = 0.0
    epsilon: float | tf.Tensor = 0.0


def update(
    rule: str,
    numbers: Numbers,
    gradient: Operand,
    variables: Sequence[tf.Variable],
    squares: tf.Tensor | None = None,
) -> None:
    """Changes `variables` in place: the weights, and then the slots of the rule.

    `squares`, if given, stand for those of the gradient.
    """
    loader.ops().compressproj_update(
        *gradient.tensors,
        tf.zeros([0]) if squares is None else squares,
        tf.convert_to_tensor(list(numbers), tf.float32),
        [variable.handle for variable in variables],
        layout=gradient.fields,
        rule=rule,
    )


def squared_norm(gradient: Operand) -> tf.Tensor:
    total = loader.ops().compressproj_squared_norm(*gradient.tensors, layout=gradient.fields)
    total.set_shape([])
    return total
