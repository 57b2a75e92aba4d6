"""The fast driver: the input projection before the loop, the weight gradients after it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from compressproj.backend import paths, tracing
from compressproj.core.theta import Theta
from compressproj.core.values import whole_number
from recurrent.cells.base import Cell, State, Step, Tensors
from recurrent.drivers import arguments, captures, noise, second_order
from recurrent.drivers.plan import Plan
from recurrent.drivers.recomputing import run_recomputing
from recurrent.drivers.segment import run_segment


def unroll(
    cell: Cell,
    theta: Theta,
    x: Any = None,
    *,
    padding: Any = None,
    lengths: Any = None,
    state0: Any = None,
    reverse: bool = False,
    recompute: int | None = None,
    path: str = "auto",
    reset: Any = None,
    steps: Any = None,
    fields: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    stop_fn: Callable[[Any, State], Any] | None = None,
    training: bool = False,
    seed: Any = None,
) -> tuple[Any, State]:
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
    plan = Plan(
        cell,
        paths.resolve(path, x.dtype),
        arguments.fields(cell, fields),
        reverse,
        key=noise.key(seed) if training and (cell.dropouts or cell.zoneout) else None,
        stop_fn=stop_fn,
    )
    flags = {"padding": arguments.padding(x, padding, lengths), "reset": reset}
    outputs, final = run(plan, theta, x, flags, state0, recompute, constants)
    return outputs[plan.fields[0]] if fields is None else outputs, final


def run(
    plan: Plan,
    theta: Theta,
    x: tf.Tensor,
    given_flags: Mapping[str, Any],
    state0: Any,
    recompute: int | None = None,
    constants: Mapping[str, Any] | None = None,
) -> tuple[Tensors, State]:
    """`unroll` for the layers too, whose sequences are batch-major."""
    arguments.check_inputs(plan, x)
    flags = arguments.flags(plan, x, given_flags)
    theta = arguments.theta(plan.cell, theta, constants, x.dtype)
    state0 = arguments.initial_state(plan, state0, x)
    if recompute is not None:
        whole_number("recompute", recompute)
    if recompute and (plan.stops or not set(plan.fields) <= set(state0._fields)):
        raise ValueError("recompute cannot go with stop_fn or with alignments; drop one.")

    def fast(theta: Tensors, x: tf.Tensor, state0: State) -> tuple[Tensors, State]:
        driver = functools.partial(run_segment, plan, theta)
        if recompute and not tracing.exporting():
            driver = functools.partial(run_recomputing, plan, recompute, theta)
        fixed_sizes = plan.path == "reference" or tracing.compiling() or tracing.exporting()
        if "padding" in flags and not fixed_sizes:
            driver = functools.partial(_up_to_the_longest, plan, driver)
        return driver(x, flags, state0)

    def plain(theta: Tensors, x: tf.Tensor, state0: State) -> tuple[Tensors, State]:
        return run_segment(dataclasses.replace(plan, path="reference"), theta, x, flags, state0)

    if plan.path == "reference" and not recompute:
        return plain(theta, x, state0)
    results = second_order.differentiable_twice(fast, plain, theta, x, state0)
    if type(plan.cell).__module__.startswith("recurrent."):
        return results
    return _guarded(plan, results, theta, x, state0, hoisted_too=bool(recompute))


def _up_to_the_longest(
    plan: Plan, driver: Callable[..., Any], x: tf.Tensor, flags: Tensors, state0: State
) -> tuple[Tensors, State]:
    axis = plan.time_axis
    steps = tf.shape(x)[axis]
    real = ~tf.reduce_all(flags["padding"], 1 - axis)
    longest = tf.reduce_max(tf.pad(tf.where(real, tf.range(1, steps + 1), 0), [(1, 0)]))

    def cut(sequence: tf.Tensor) -> tf.Tensor:
        sizes = [longest if a == axis else -1 for a in range(sequence.shape.rank)]
        piece = tf.slice(sequence, [0] * len(sizes), sizes)
        piece.set_shape([None if a == axis else size for a, size in enumerate(sequence.shape)])
        return piece

    outputs, final = driver(cut(x), tf.nest.map_structure(cut, flags), state0)
    carried = (state0 if plan.reverse else final)._asdict()
    for name, output in outputs.items():
        rest = [steps - longest if a == axis else 1 for a in range(3)]
        if name in carried:
            output = tf.concat([output, tf.tile(tf.expand_dims(carried[name], axis), rest)], axis)
        else:
            output = tf.pad(output, [(0, rest[a] if a == axis else 0) for a in range(3)])
        output.set_shape([*x.shape[:2], None])
        outputs[name] = output
    return outputs, final


def _guarded(
    plan: Plan, results: Any, theta: Tensors, x: tf.Tensor, state0: State, hoisted_too: bool
) -> Any:
    """A user's cell may close over tensors, which the hand-rolled gradient would pass by."""
    cell = plan.cell

    def multiply(name: str, x: tf.Tensor) -> tf.Tensor:
        return tf.zeros(tf.concat([tf.shape(x)[:-1], [cell.shapes[name].outputs]], 0), x.dtype)

    def project(theta: Tensors, x: tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda p: p[0], cell.project(Step(multiply, theta, {}), x))

    def step(theta: Tensors, given: Any, state: State) -> None:
        cell.step(Step(multiply, theta, {}), state, project(theta, given) if hoisted_too else given)

    given = tf.TensorSpec([None, None, cell.input_dim], x.dtype)
    if not hoisted_too:
        traced = tf.function(project, autograph=False).get_concrete_function(theta, given)
        given = traced.structured_outputs
    flat = captures.guard(
        tf.nest.flatten(results), step, (theta, given, state0), "The cell", "constants"
    )
    return tf.nest.pack_sequence_as(results, flat)
