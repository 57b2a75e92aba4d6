"""Keeps every n-th state, and runs each segment again on the way back."""

from collections.abc import Callable

import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core.nests import Nest
from compressproj.core.theta import Tensors
from recurrent.cells.base import State
from recurrent.drivers import buffers, captures
from recurrent.drivers.arguments import Settings
from recurrent.drivers.loop import Backward, loop

# A `Segment` runs some steps. It takes the settings, theta, x, flags, state0 and the first time.
Segment = Callable[[Settings, Tensors, tf.Tensor, Tensors, State, tf.Tensor], tuple[Tensors, State]]

_map = tf.nest.map_structure


def run_recomputing(
    settings: Settings,
    run_segment: Segment,
    length: int,
    theta: Tensors,
    x: tf.Tensor,
    flags: Tensors,
    state0: State,
) -> tuple[Tensors, State]:
    """Calls `run_segment` for each `length` steps of `x`."""
    axis, sizes = settings.time_axis, tf.unstack(tf.shape(x)[:2])
    firsts = tf.range(0, sizes[axis], length)
    keys = [k for k, v in theta.items() if v.dtype.is_floating and tracing.may_need_gradient(v)]
    arguments = (x, {key: theta[key] for key in keys}, state0)

    even = x.shape[axis] is not None and x.shape[axis] % length == 0

    def only_real(piece: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return piece if even else tf.where(real[:, :, None], piece, tf.zeros([], piece.dtype))

    def places(first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A segment's indices, and which are real: all have one length, as XLA needs."""
        ranges = [tf.range(length) + first, tf.range(sizes[1 - axis])]
        grid = tf.meshgrid(*(ranges if settings.time_major else ranges[::-1]), indexing="ij")
        real = grid[axis] < sizes[axis]
        return tf.minimum(tf.stack(grid, -1), tf.stack(sizes) - 1), real

    def segment(
        first: tf.Tensor, piece: tf.Tensor, weights: Tensors, state: State
    ) -> tuple[Tensors, State]:
        at, real = places(first)
        own = {name: tf.gather_nd(flag, at) & real for name, flag in flags.items()}
        if not even:
            own["padding"] = own["padding"] | ~real if "padding" in own else ~real
        return run_segment(settings, theta | weights, piece, own, state, first)

    def take(x: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        if x.shape[2] == 0:  # TensorFlow refuses to gather from no features.
            return tf.zeros(tf.concat([tf.shape(at)[:2], [0]], 0), x.dtype)
        return tf.gather_nd(x, at)

    def add(whole: tf.Tensor, piece: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        at, real = places(first)
        piece = only_real(piece, real)
        if piece.shape[2] == 0:
            return whole
        rows = tf.reshape(at[:, :, 0] * sizes[1] + at[:, :, 1], [-1])
        return buffers.add_rows(whole, rows, tf.reshape(piece, [-1, piece.shape[2]]))

    def empty(like: tf.Tensor) -> tf.Tensor:
        """A whole sequence, as rows that are filled in place: a list would need a second copy."""
        return buffers.zeros(sizes[0] * sizes[1], like.shape[-1], x.dtype)

    def unflattened(rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(rows, [*sizes, rows.shape[1]])

    @tracing.custom_gradient
    def run(*flat: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
        x, weights, state0 = tf.nest.pack_sequence_as(arguments, flat)

        def forward(carry: Nest, first: tf.Tensor) -> tuple[Nest, State]:
            state, outputs = carry
            pieces, state1 = segment(first, take(x, places(first)[0]), weights, state)
            return (state1, _map(lambda o, p: add(o, p, first), outputs, pieces)), state

        wholes = {name: empty(getattr(state0, name)) for name in settings.fields}
        (final, wholes), states, _ = loop(forward, (state0, wholes), firsts, settings.reverse)
        results = (final, _map(unflattened, wholes))

        def backward(
            *arriving: tf.Tensor, variables: list[tf.Variable] | None = None
        ) -> list[tf.Tensor]:
            captures.refuse_variables(variables, "The cell", "constants")
            dfinal, doutputs = tf.nest.pack_sequence_as(
                layout, [*map(tf.convert_to_tensor, arriving)]
            )

            def step(carry: Nest, now: tuple[tf.Tensor, State]) -> tuple[Nest, tuple[()]]:
                (dx, dweights, dstate), (first, state) = carry, now
                at, real = places(first)
                sources = (take(x, at), _map(tf.identity, weights), state)
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    again = segment(first, *sources)
                dpieces = _map(lambda d: only_real(tf.gather_nd(d, at), real), doutputs)
                found = tape.gradient(
                    again, sources, (dpieces, dstate), unconnected_gradients="zero"
                )
                dpiece, more, dstate = _map(tf.convert_to_tensor, found)
                return (add(dx, dpiece, first), _map(tf.add, dweights, more), dstate), ()

            start = (empty(x), _map(tf.zeros_like, weights), dfinal)
            dx, *others = loop(step, start, (firsts, states), not settings.reverse)[0]
            return tf.nest.flatten([unflattened(dx), others])

        return tf.nest.flatten(results), backward

    layout = (state0, dict.fromkeys(settings.fields, 0))
    final, outputs = tf.nest.pack_sequence_as(layout, run(*tf.nest.flatten(arguments)))
    _map(lambda output: output.set_shape([*x.shape[:2], None]), outputs)
    return outputs, final
