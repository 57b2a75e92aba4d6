"""The fast driver: the input projection before the loop, the weight gradients after it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from compressproj.backend import paths, tracing
from compressproj.core.theta import Theta, cast
from compressproj.core.values import whole_number
from recurrent.cells.base import Cell, State, TensorLike, Tensors, is_self_contained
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
    """Runs `cell` over `x[time, batch, input_dim]`, and returns all outputs and the final state.

    Args:
      padding: `[time, batch]`, 1 on padded steps. There the state is carried over and emitted, and
        the input is never read. The loop ends with the batch's longest sequence.
      lengths: `[batch]`, in place of `padding`.
      state0: zeros by default.
      reverse: runs from the last step to the first. The outputs still line up with the inputs.
      recompute: keeps only every n-th state for the gradient, and computes the others again.
      reset: `[time, batch]`, 1 on the steps that begin from zeros, as a packed sequence's do.
      steps: in place of `x`, for a cell that has no input.
      fields: the fields of the state to stack, or "alignments". The outputs are then a dict.
      constants: further tensors that every step may read.
      stop_fn: the first step t for which `stop_fn(t, state)` holds, and all after it, are padding.
      training: turns on dropout and zoneout, with new masks at each call unless `seed` is given.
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
    if is_self_contained(settings.cell):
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
