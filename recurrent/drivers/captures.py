"""A hand-rolled gradient knows nothing of what its step captures from outside. This says so."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from compressproj.backend import tracing


def guard(
    outputs: Sequence[tf.Tensor], function: Callable[..., Any], like: Any, who: str, place: str
) -> list[tf.Tensor]:
    """The same `outputs`. Their gradient raises if `function` captures a tensor that is watched.

    `like` holds tensors or specs like the function's arguments.
    """
    leaves = tf.nest.flatten(like)

    def trace(*tensors: tf.Tensor) -> None:
        supply = iter(tensors)
        function(
            *tf.nest.pack_sequence_as(like, [None if x is None else next(supply) for x in leaves])
        )

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in leaves if x is not None]
    graph = tf.function(trace, autograph=False).get_concrete_function(*specs).graph
    captured = [tensor for tensor in graph.external_captures if tensor.dtype.is_floating]
    if not captured:
        return list(outputs)

    @tracing.custom_gradient
    def refusing(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def gradient(_: tf.Tensor) -> None:
            raise ValueError(_message(who, f"a tensor of the shape {tensor.shape}", place))

        return tf.identity(tensor), gradient

    @tracing.custom_gradient
    def tied(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        passed, others = tensors[: len(outputs)], tensors[len(outputs) :]
        return [*map(tf.identity, passed)], lambda *d: [*d, *map(tf.zeros_like, others)]

    return tied(*outputs, *map(refusing, captured))


def refuse_variables(variables: Any, who: str, place: str) -> None:
    if variables:
        raise ValueError(_message(who, f"the variable {variables[0].name!r}", place))


def _message(who: str, what: str, place: str) -> str:
    return (
        f"{who} reads {what} from outside, whose gradient a hand-rolled backward step cannot "
        f"return; pass it in {place}."
    )
