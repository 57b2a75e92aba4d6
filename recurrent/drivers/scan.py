"""The general driver, with the contract of Lingvo's `Recurrent`."""

from collections.abc import Callable, Collection, Mapping

import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core.checks import one_of
from compressproj.core.nests import Nest
from recurrent.cells.base import TensorLike
from recurrent.drivers import captures, second_order
from recurrent.drivers.loop import Backward, filled, floats, is_float, loop, shaped, shaped_like

_map = tf.nest.map_structure


@tf.autograph.experimental.do_not_convert  # The control flow of `scan` is plain Python.
def scan(
    theta: Nest,
    state0: Nest,
    inputs: Nest,
    cell_fn: Callable[..., tuple[Nest, Nest]],
    cell_grad: Callable[..., tuple] | None = None,
    *,
    reverse: bool = False,
    stop_fn: Callable[[tf.Tensor, Nest, Nest], TensorLike] | None = None,
    omit: Collection[str] = (),
) -> tuple[Nest, Nest]:
    """Runs any step function along a sequence, and returns all states and the final one.

    The two functions follow the contract of Lingvo's `Recurrent`:

        cell_fn(theta, state0, inputs_t) -> (state1, extras)
        cell_grad(theta, state0, inputs_t, extras, dstate1) -> (dtheta, dstate0, dinputs)

    `theta`, the states and `inputs` may each be any `tf.nest` structure of tensors. To run a
    `Cell`, use `unroll`.

    Args:
        theta: The weights, which every step receives.
        state0: The initial state.
        inputs: The sequences, each with time as its first axis.
        cell_fn: The forward step. Its `extras` carry forward values to the backward step, and may
            be None.
        cell_grad: The backward step, in whose results None stands for no gradient. Without it,
            `cell_fn` is differentiated automatically.
        reverse: Whether to run from the last step to the first. The states still line up with the
            inputs.
        stop_fn: A function `stop_fn(t, theta, state)`. The loop ends before the first step t for
            which it holds, and the stacked states from there on are zeros.
        omit: The names of the state's fields that are not to be stacked. The stacked states hold
            None in their place.

    Returns:
        The states after each step, nested like `state0` and with time as a new first axis, and the
            final state.

    Raises:
        ValueError: If the inputs differ in length, `omit` names no field of the state, or a
            function's results do not nest like its arguments. With `cell_grad`, taking the gradient
            also raises if `cell_fn` reads a watched tensor or variable that was not passed to it.

    Examples:
        >>> def cell_fn(theta, state0, x):
        ...     return {"sum": theta["decay"] * state0["sum"] + x}, None
        >>> states, final = rc.scan({"decay": 0.5}, {"sum": 0.0}, tf.ones([3]), cell_fn)
        >>> states["sum"].numpy().tolist()
        [1.0, 1.5, 1.75]
    """
    theta, state0, inputs = (_map(_tensor, nest) for nest in (theta, state0, inputs))
    sequence = _check_lengths(inputs)
    stopping = stop_fn is not None
    stacked = _stacked_fields(state0, omit)

    def chosen(state: Nest) -> list[tf.Tensor]:
        return [leaf for leaf, kept in zip(tf.nest.flatten(state), stacked, strict=True) if kept]

    def forward(
        theta: Nest, state0: Nest, inputs: Nest, save: bool
    ) -> tuple[Nest, Nest, list[Nest]]:
        layouts = []  # Only a call of cell_fn tells how the extras nest.

        def step(state: Nest, now: Nest) -> tuple[Nest, Nest]:
            state1, extras = _checked_step(cell_fn(theta, state, now), state)
            if not save:
                return state1, (chosen(state1), [])
            layouts.append(_map(lambda e: None if e is None else True, extras))
            kept = [_tensor(e) for e in tf.nest.flatten(extras) if e is not None]
            return state1, (chosen(state1), [state, kept])

        stop = (lambda t, state: stop_fn(t, theta, state)) if stop_fn else None
        final, (states, saved), taken = loop(step, state0, inputs, reverse, stop)
        pairs = zip(states, chosen(state0), strict=True)
        supply = (shaped_like(s, sequence, like, stopping) for s, like in pairs)
        states = tf.nest.pack_sequence_as(state0, [next(supply) if s else None for s in stacked])
        return states, final, [*saved, *layouts[-1:], taken if stopping else None]

    def by_autodiff(theta: Nest, state0: Nest, inputs: Nest) -> tuple[Nest, Nest]:
        return forward(theta, state0, inputs, save=False)[:2]

    if cell_grad is None:
        return by_autodiff(theta, state0, inputs)

    arguments = (theta, state0, inputs)

    @tracing.custom_gradient
    def run(*values: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
        theta, state0, inputs = filled(arguments, values)
        states, final, (previous, kept, layout, taken) = forward(theta, state0, inputs, True)
        results.append((states, final))

        def step(carry: Nest, now: Nest) -> tuple[Nest, Nest]:
            (dtheta, dcarried), (state, inputs_t, kept, demitted) = carry, now
            supply = iter(demitted)
            emits = [
                s for s, leaf in zip(stacked, tf.nest.flatten(state), strict=True) if is_float(leaf)
            ]
            dstate1 = [d + next(supply) if s else d for d, s in zip(dcarried, emits, strict=True)]
            dstate1 = filled(_map(tf.zeros_like, state), dstate1)
            extras = filled(layout, kept, wanted=lambda leaf: leaf is not None)
            given = cell_grad(theta, state, inputs_t, extras, dstate1)
            dtheta_t, dstate0, dinputs = (
                _gradients(name, gradient, value)
                for name, gradient, value in zip(
                    ("dtheta", "dstate0", "dinputs"), given, (theta, state, inputs_t), strict=False
                )
            )
            return ([a + b for a, b in zip(dtheta, dtheta_t, strict=True)], dstate0), dinputs

        def backward(
            *arriving: tf.Tensor, variables: list[tf.Variable] | None = None
        ) -> list[tf.Tensor]:
            captures.refuse_variables(variables, "cell_fn", "theta")
            given = _gradients("gradient", filled((states, final), arriving), (states, final))
            dstates, dfinal = given[: len(floats(states))], given[len(floats(states)) :]
            start = ([tf.zeros_like(t) for t in floats(theta)], dfinal)
            sequences = (previous, inputs, kept, dstates)
            (dtheta, dstate0), dinputs, _ = loop(step, start, sequences, not reverse, last=taken)
            pairs = zip(dinputs, floats(inputs), strict=True)
            return [*dtheta, *dstate0, *(shaped(d, tf.shape(x), stopping) for d, x in pairs)]

        return floats((states, final)), backward

    def by_hand(*given: Nest) -> tuple[Nest, Nest]:
        values = run(*floats(given))
        return filled(results[0], values)

    results: list[tuple[Nest, Nest]] = []
    outputs = floats(second_order.differentiable_twice(by_hand, by_autodiff, *arguments))
    first = _map(lambda s: tf.TensorSpec(s.shape[1:], s.dtype), inputs)
    outputs = captures.guard(outputs, cell_fn, (theta, state0, first), "cell_fn", "theta")
    return filled(results[0], outputs)


def _stacked_fields(state: Nest, omit: Collection[str]) -> list[bool]:
    """One flag for each leaf of `state`."""
    if not omit:
        return [True] * len(tf.nest.flatten(state))
    if isinstance(state, Mapping):
        fields = {name: state[name] for name in sorted(state)}  # in the order of `tf.nest`
    else:
        is_named_tuple = isinstance(state, tuple) and hasattr(state, "_fields")
        fields = state._asdict() if is_named_tuple else {}
    omit = [omit] if isinstance(omit, str) else omit
    for name in omit:
        one_of("field to omit", name, fields)
    return [name not in omit for name in fields for _ in tf.nest.flatten(fields[name])]


def _tensor(value: TensorLike | None) -> tf.Tensor | None:
    return None if value is None else tf.convert_to_tensor(value)


def _gradients(name: str, gradient: Nest, value: Nest) -> list[tf.Tensor]:
    """One dense gradient for each floating leaf of `value`; None, at any depth, is zeros."""
    if gradient is None:
        return [tf.zeros_like(leaf) for leaf in floats(value)]
    if not tf.nest.is_nested(value):
        if not is_float(value):
            return []
        gradient = tf.convert_to_tensor(gradient, value.dtype)
        if not gradient.shape.is_compatible_with(value.shape):
            raise ValueError(f"{name} must have the shape {value.shape}, got {gradient.shape}.")
        return [gradient]
    keys = _keys(value)
    if not tf.nest.is_nested(gradient) or _keys(gradient) != keys:
        raise ValueError(f"{name} must have the entries {keys}, with None for no gradient.")
    return [g for key in keys for g in _gradients(f"{name}[{key!r}]", gradient[key], value[key])]


def _keys(nest: Nest) -> list[str] | list[int]:
    return sorted(nest) if isinstance(nest, Mapping) else list(range(len(nest)))


def _check_lengths(inputs: Nest) -> tf.Tensor:
    """Checks that all sequences have as many steps, and returns one of them."""
    sequences = tf.nest.flatten(inputs)
    shapes = [None if sequence is None else sequence.shape for sequence in sequences]
    if not shapes or any(shape is None or shape.rank == 0 for shape in shapes):
        raise ValueError(f"inputs must be tensors with time as their first axis, got {shapes}.")
    if len({sequence.shape[0] for sequence in sequences} - {None}) > 1:
        raise ValueError(f"All inputs must have as many steps on their first axis, got {shapes}.")
    return sequences[0]


def _checked_step(result: object, state0: Nest) -> tuple[Nest, Nest]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError("cell_fn must return (state1, extras); give None for no extras.")
    try:
        tf.nest.assert_same_structure(state0, result[0], check_types=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cell_fn must return a state that nests like state0. {error}") from None
    return tf.nest.pack_sequence_as(state0, [*map(_tensor, tf.nest.flatten(result[0]))]), result[1]
