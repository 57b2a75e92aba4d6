"""Raises where a step captures a tensor from outside, which a hand-rolled gradient would miss."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core.nests import Nest
from compressproj.core.theta import Tensors
from recurrent.cells import attention, elman, gru, lstm, multiplicative
from recurrent.cells.base import Cell, Projected, State, Step
from recurrent.drivers.loop import Backward, filled

# These cells read no tensor but those that the driver gives them. A subclass of one might.
SELF_CONTAINED = (
    attention.AttentionLSTMCell,
    elman.ElmanCell,
    gru.GRUCell,
    lstm.InputlessLSTMCell,
    lstm.LSTMCell,
    multiplicative.MultiplicativeLSTMCell,
    multiplicative.MultiplicativeRNNCell,
)


def guard(
    outputs: Sequence[tf.Tensor], function: Callable[..., Nest], like: Nest, who: str, place: str
) -> list[tf.Tensor]:
    """The same `outputs`. Their gradient raises if `function` captures a tensor that is watched.

    `like` holds tensors or specs like the function's arguments.
    """

    def trace(*tensors: tf.Tensor) -> None:
        function(*filled(like, tensors, wanted=lambda leaf: leaf is not None))

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(like) if x is not None]
    graph = tf.function(trace, autograph=False).get_concrete_function(*specs).graph
    captured = [tensor for tensor in graph.external_captures if tensor.dtype.is_floating]
    if not captured:
        return list(outputs)

    @tracing.custom_gradient
    def refusing(tensor: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        def gradient(_: tf.Tensor) -> None:
            raise ValueError(_message(who, f"a tensor of the shape {tensor.shape}", place))

        return tf.identity(tensor), gradient

    @tracing.custom_gradient
    def tied(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
        passed, others = tensors[: len(outputs)], tensors[len(outputs) :]
        return [*map(tf.identity, passed)], lambda *d: [*d, *map(tf.zeros_like, others)]

    return tied(*outputs, *map(refusing, captured))


def guard_cell(
    cell: Cell, results: Nest, theta: Tensors, x: tf.Tensor, state0: State, hoisted_too: bool
) -> Nest:
    """`guard` for a cell's step, and with `hoisted_too` for its projection of the inputs."""

    def multiply(name: str, x: tf.Tensor) -> tf.Tensor:
        return tf.zeros(tf.concat([tf.shape(x)[:-1], [cell.shapes[name].outputs]], 0), x.dtype)

    def project(theta: Tensors, x: tf.Tensor) -> Projected:
        return tf.nest.map_structure(lambda p: p[0], cell.project(Step(multiply, theta, {}), x))

    def step(theta: Tensors, given: Projected, state: State) -> None:
        cell.step(Step(multiply, theta, {}), state, project(theta, given) if hoisted_too else given)

    given = tf.TensorSpec([None, None, cell.input_dim], x.dtype)
    if not hoisted_too:
        traced = tf.function(project, autograph=False).get_concrete_function(theta, given)
        given = traced.structured_outputs
    flat = guard(tf.nest.flatten(results), step, (theta, given, state0), "The cell", "constants")
    return tf.nest.pack_sequence_as(results, flat)


def refuse_variables(variables: Sequence[tf.Variable] | None, who: str, place: str) -> None:
    if variables:
        raise ValueError(_message(who, f"the variable {variables[0].name!r}", place))


def _message(who: str, what: str, place: str) -> str:
    return (
        f"{who} reads {what} from outside, whose gradient a hand-rolled backward step cannot "
        f"return; pass it in {place}."
    )
