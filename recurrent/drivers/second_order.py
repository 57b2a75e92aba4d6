"""Second derivatives for a loop whose first derivative is hand-rolled.

Autodiff cannot see how a hand-rolled gradient depends on the loop's inputs. So that gradient is
handed on as a function of those inputs, whose own gradient comes from a plain twin of the loop.
The twin runs only when a second derivative is asked for.
"""

from collections.abc import Callable

import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core.nests import Nest
from recurrent.drivers.loop import Backward, Gradient, filled, floats, is_float

Leaves = list[tf.Tensor]


def differentiable_twice(
    fast: Callable[..., Nest], plain: Callable[..., Nest], *arguments: Nest
) -> Nest:
    """`fast(*arguments)`. `plain` computes the same, in ops that autodiff can follow."""
    leaves = tf.nest.flatten(arguments)
    places = [i for i, leaf in enumerate(leaves) if is_float(leaf)]
    places = [i for i in places if tracing.may_need_gradient(leaves[i])]
    sources = [leaves[i] for i in places]
    if not sources or tracing.exporting() or not tracing.may_need_second_gradient(sources):
        return fast(*arguments)

    def on(function: Callable[..., Nest], values: Leaves) -> Nest:
        given = dict(zip(places, values, strict=True))
        flat = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
        return function(*tf.nest.pack_sequence_as(arguments, flat))

    # `arriving` holds the gradients of the results, in the backward pass that is under way.
    arriving = Leaves()

    @tracing.custom_gradient
    def enter(*values: tf.Tensor) -> tuple[Leaves, Backward]:
        def backward(*gradients: Gradient) -> list[Gradient]:
            if not any(map(tracing.may_need_gradient, [*sources, *arriving])):
                return list(gradients)
            return [
                _as_function(gradient, index, lambda v: floats(on(plain, v)), sources, arriving)
                for index, gradient in enumerate(gradients)
            ]

        return list(values), backward

    @tracing.custom_gradient
    def leave(*values: tf.Tensor) -> tuple[Leaves, Backward]:
        def backward(*gradients: Gradient) -> list[Gradient]:
            pairs = zip(gradients, values, strict=True)
            arriving[:] = [
                tf.zeros_like(v) if g is None else tf.convert_to_tensor(g) for g, v in pairs
            ]
            return list(arriving)

        return list(values), backward

    results = on(fast, enter(*sources))
    return filled(results, leave(*floats(results)))


def _as_function(
    gradient: Gradient,
    index: int,
    plain: Callable[[Leaves], Leaves],
    sources: Leaves,
    arriving: Leaves,
) -> tf.Tensor | None:
    """`gradient`, which is that of `sources[index]`, as a function of `sources` and `arriving`."""
    if gradient is None:
        return None

    @tracing.custom_gradient
    def attached(value: tf.Tensor, *given: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        def backward(dvalue: tf.Tensor) -> list[Gradient]:
            own = [tf.identity(tensor) for tensor in given]
            inputs, doutputs = own[: len(sources)], own[len(sources) :]
            with tf.GradientTape() as outer:
                outer.watch(own)
                with tf.GradientTape() as inner:
                    inner.watch(inputs[index])
                    outputs = plain(inputs)
                first = inner.gradient(outputs, inputs[index], doutputs, "zero")
                first = tf.convert_to_tensor(first)
            return [None, *outer.gradient(first, own, tf.convert_to_tensor(dvalue), "zero")]

        return value, backward

    # The gradient of a tf.function is a graph of its own, and the next one can read only from that.
    here = [tf.identity(tensor) for tensor in [*sources, *arriving]]
    return attached(tf.stop_gradient(tf.convert_to_tensor(gradient)), *here)
