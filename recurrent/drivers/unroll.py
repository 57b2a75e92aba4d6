"""The fast driver: the input projection before the loop, the weight gradients after it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from compressproj.backend import paths
from compressproj.compat import tracing
from compressproj.core.checks import whole_number
from compressproj.core.theta import Tensors, Theta, cast
from recurrent.cells.base import Cell, State, TensorLike
from recurrent.drivers import arguments, captures, native_loop, noise, second_order, stock_loop
from recurrent.drivers.arguments import Settings, StateLike, Stop
from recurrent.drivers.recomputing import run_recomputing

Driver = Callable[[tf.Tensor, Tensors, State], tuple[Tensors, State]]  # of x, flags and state0


def unroll(
    cell: Cell,
    theta: Theta,
    x: TensorLike | None = None,
    *,
    padding: TensorLike | None = None,
    lengths: TensorLike | None = None,
    state0: StateLike | None = None,
    reverse: bool = False,
    recompute: int | None = None,
    path: str = "auto",
    reset: TensorLike | None = None,
    steps: TensorLike | None = None,
    fields: Sequence[str] | None = None,
    constants: Theta | None = None,
    stop_fn: Stop | None = None,
    training: bool = False,
    seed: TensorLike | None = None,
) -> tuple[tf.Tensor | Tensors, State]:
    """Runs a cell over a batch of sequences, and returns all outputs and the final state.

    The sequences are time-major. The inputs of all steps are projected before the loop, and the
    gradients of the matrices are formed after it, so that the loop does only the recurrent work.

    Args:
        cell: The cell to run.
        theta: The cell's weights, with the keys and shapes that `cell.init()` gives.
        x: The inputs, `[time, batch, input_dim]`. Leave them out for a cell that has no input.
        padding: `[time, batch]`, 1 on padded steps. There the state is carried over and emitted,
            and the input is never read. The loop ends with the batch's longest sequence, except
            under XLA, in an export and on the reference path.
        lengths: The number of real steps in each sequence, `[batch]`, in place of `padding`.
        state0: The initial state: its `[batch, size]` fields in their order or by name, or a tensor
            if there is only one field. The default is zeros.
        reverse: Whether to run from the last step to the first. The outputs still line up with the
            inputs.
        recompute: If n is given, only every n-th state is kept for the gradient, and the others are
            computed again. That trades time for memory.
        path: How the products are computed: `"auto"`, `"native"`, `"einsum"` or `"reference"`.
        reset: `[time, batch]`, 1 on the steps that begin from a state of zeros, as the first step
            of each packed sequence does.
        steps: The number of steps, in place of `x`, for a cell that has no input. Such a cell needs
            `state0` too.
        fields: The names of the state's fields to stack over time. An attention cell also offers
            `"alignments"`, through which no gradient flows.
        constants: Further tensors, by name, that every step may read.
        stop_fn: A function `stop_fn(t, state)`. The first step t for which it holds, and all after
            it, count as padding.
        training: Whether dropout and zoneout draw random masks.
        seed: The seed of those masks. Without a seed, each call draws new masks.

    Returns:
        The outputs `[time, batch, size]`, or with `fields` a dict of such tensors, and the final
            state, a named tuple of `[batch, size]` tensors.

    Raises:
        ValueError: If an argument has the wrong shape, `theta` does not match the cell, or `path`
            cannot run here. Also if `padding` is given with `lengths`, or `recompute` with
            `stop_fn` or alignments.

    Examples:
        >>> cell = rc.LSTMCell(4, 8, cp.LowRank(2))
        >>> outputs, final = rc.unroll(cell, cell.init(), tf.ones([5, 2, 4]), lengths=[5, 3])
        >>> print(outputs.shape, final.c.shape)
        (5, 2, 8) (2, 8)
        >>> np.array_equal(outputs[2, 1], outputs[4, 1])  # Padded steps repeat the last output.
        True
    """
    x = arguments.inputs(cell, x, steps, state0)
    settings = Settings(
        cell,
        x.dtype,
        path,
        paths.resolve(path, x.dtype),
        arguments.fields(cell, fields),
        reverse,
        key=noise.key(seed) if training and (cell.dropouts or cell.zoneout) else None,
        stop_fn=stop_fn,
    )
    flags = {"padding": arguments.padding(x, padding, lengths), "reset": reset}
    outputs, final = run(settings, theta, x, flags, state0, recompute, constants)
    return outputs[settings.fields[0]] if fields is None else outputs, final


def run(
    settings: Settings,
    theta: Theta,
    x: tf.Tensor,
    given_flags: Mapping[str, TensorLike | None],
    state0: StateLike | None,
    recompute: int | None = None,
    constants: Theta | None = None,
) -> tuple[Tensors, State]:
    """The work of `unroll`, which the layers share, though their sequences are batch-major."""
    arguments.check_inputs(settings, x)
    if settings.path == "native" and x.dtype != tf.float32:
        # The native loop widens inputs of 16 bits, and rounds only its results.
        scales, weights = cast(settings.scales, tf.float32), tracing.in_float32(theta)
        wide = dataclasses.replace(settings, dtype=tf.float32, scales=scales)
        checked = arguments.theta(settings.cell, weights, constants, tf.float32)
        if isinstance(native_loop.choose(wide, checked), native_loop.NativeLoop):
            rest = (given_flags, state0, recompute, constants)
            results = run(wide, weights, tf.cast(x, tf.float32), *rest)
            return tf.nest.map_structure(lambda result: tf.cast(result, x.dtype), results)
        settings = dataclasses.replace(settings, path="einsum")
    flags = arguments.flags(settings, x, given_flags)
    theta = arguments.theta(settings.cell, theta, constants, x.dtype)
    state0 = arguments.initial_state(settings, state0, x)
    if recompute is not None:
        whole_number("recompute", recompute)
    if recompute and (settings.stops or not set(settings.fields) <= set(state0._fields)):
        raise ValueError("recompute cannot go with stop_fn or with alignments; drop one.")

    def fast(theta: Tensors, x: tf.Tensor, state0: State) -> tuple[Tensors, State]:
        driver = functools.partial(_run_segment, settings, theta)
        if recompute and not tracing.exporting():
            driver = functools.partial(run_recomputing, settings, _run_segment, recompute, theta)
        fixed_sizes = settings.path == "reference" or tracing.compiling() or tracing.exporting()
        if "padding" in flags and not fixed_sizes:
            driver = functools.partial(_up_to_the_longest, settings, driver)
        return driver(x, flags, state0)

    def plain(theta: Tensors, x: tf.Tensor, state0: State) -> tuple[Tensors, State]:
        reference = dataclasses.replace(settings, asked_path="reference", path="reference")
        return _run_segment(reference, theta, x, flags, state0)

    if settings.path == "reference" and not recompute:
        return plain(theta, x, state0)
    results = second_order.differentiable_twice(fast, plain, theta, x, state0)
    if type(settings.cell) in captures.SELF_CONTAINED:
        return results
    return captures.guard_cell(settings.cell, results, theta, x, state0, bool(recompute))


def _run_segment(
    settings: Settings,
    theta: Tensors,
    x: tf.Tensor,
    flags: Tensors,
    state0: State,
    first: tf.Tensor | int = 0,
) -> tuple[Tensors, State]:
    """Runs the steps of `x`, which begin at the time `first`, in the loop that is chosen for them.

    `flags` may hold "padding" and "reset".
    """
    drawn = noise.draw(settings, first, x)
    if "padding" in flags:  # A padded input may be NaN, which no product with 0 would remove.
        x = tf.where(tf.expand_dims(flags["padding"], 2), tf.zeros([], x.dtype), x)
    chosen = native_loop.choose(settings, theta)
    if isinstance(chosen, native_loop.NativeLoop):
        return chosen.run(theta, x, flags, drawn, state0)
    return stock_loop.run(settings, theta, x, flags, drawn, state0)


def _up_to_the_longest(
    settings: Settings, driver: Driver, x: tf.Tensor, flags: Tensors, state0: State
) -> tuple[Tensors, State]:
    """Spares `driver` the steps that are padding in every row, and fills in their outputs."""
    axis = settings.time_axis
    steps = tf.shape(x)[axis]
    real = ~tf.reduce_all(flags["padding"], 1 - axis)
    longest = tf.reduce_max(tf.pad(tf.where(real, tf.range(1, steps + 1), 0), [(1, 0)]))

    def cut(sequence: tf.Tensor) -> tf.Tensor:
        sizes = [longest if a == axis else -1 for a in range(sequence.shape.rank)]
        piece = tf.slice(sequence, [0] * len(sizes), sizes)
        piece.set_shape([None if a == axis else size for a, size in enumerate(sequence.shape)])
        return piece

    outputs, final = driver(cut(x), tf.nest.map_structure(cut, flags), state0)
    carried = (state0 if settings.reverse else final)._asdict()
    for name, output in outputs.items():
        rest = [steps - longest if a == axis else 1 for a in range(3)]
        if name in carried:
            output = tf.concat([output, tf.tile(tf.expand_dims(carried[name], axis), rest)], axis)
        else:
            output = tf.pad(output, [(0, rest[a] if a == axis else 0) for a in range(3)])
        output.set_shape([*x.shape[:2], None])
        outputs[name] = output
    return outputs, final
