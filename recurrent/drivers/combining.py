"""Single steps, stacks and both directions, in terms of `unroll`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from compressproj.core.theta import Theta
from recurrent.cells.base import Cell, State, TensorLike, Tensors
from recurrent.drivers.arguments import StateLike
from recurrent.drivers.unroll import unroll


def step(
    cell: Cell, theta: Theta, x: TensorLike | None, state0: StateLike | None = None, **options: Any
) -> tuple[tf.Tensor | Tensors, State]:
    """One step on `x[batch, input_dim]`, as for decoding. Returns its output and the new state."""
    given = {"steps": 1} if x is None else {"x": tf.convert_to_tensor(x)[None]}
    outputs, state1 = unroll(cell, theta, state0=state0, **given, **options)
    return tf.nest.map_structure(lambda output: output[0], outputs), state1


def stack(
    cells: Sequence[Cell],
    thetas: Sequence[Theta],
    x: TensorLike,
    *,
    state0: Sequence[StateLike] | None = None,
    **options: Any,
) -> tuple[tf.Tensor, list[State]]:
    """Each cell runs over the outputs of the one before. Returns the last, and all states."""
    finals = []
    for cell, theta, state, own in _each(cells, thetas, state0, options):
        x, final = unroll(cell, theta, x, state0=state, **own)
        finals.append(final)
    return x, finals


def bidirectional(
    cells: Sequence[Cell],
    thetas: Sequence[Theta],
    x: TensorLike,
    *,
    state0: Sequence[StateLike] | None = None,
    **options: Any,
) -> tuple[tf.Tensor, list[State]]:
    """The first of two cells runs forwards and the second backwards. Their outputs are joined.

    `reset` marks the first step of each packed sequence; the second cell resets at their last.
    """
    if len(cells) != 2:
        raise ValueError(f"bidirectional needs a forward and a backward cell, got {len(cells)}.")
    results = []
    for reverse, (cell, theta, state, own) in enumerate(_each(cells, thetas, state0, options)):
        if reverse and own.get("reset") is not None:
            own["reset"] = _last_steps(own["reset"], own.get("padding"))
        results.append(unroll(cell, theta, x, state0=state, reverse=bool(reverse), **own))
    outputs, finals = zip(*results, strict=True)
    return tf.concat(outputs, -1), list(finals)


def _each(
    cells: Sequence[Cell],
    thetas: Sequence[Theta],
    states: Sequence[StateLike | None] | None,
    options: dict[str, Any],
) -> list[tuple[Cell, Theta, StateLike | None, dict[str, Any]]]:
    states = [None] * len(cells) if states is None else states
    if not len(cells) == len(thetas) == len(states) or "fields" in options:
        raise ValueError(
            f"Give one theta and one state for each of the {len(cells)} cells, and no fields; got "
            f"{len(thetas)} and {len(states)}."
        )
    seed = options.get("seed")  # Cells must not share their masks.
    own = [options | ({} if seed is None else {"seed": [seed, i]}) for i in range(len(cells))]
    return list(zip(cells, thetas, states, own, strict=True))


def _last_steps(reset: TensorLike, padding: TensorLike | None) -> tf.Tensor:
    """The real steps whose next real step is a reset."""
    reset = tf.cast(reset, tf.bool)
    real = tf.ones_like(reset) if padding is None else ~tf.cast(padding, tf.bool)

    def ahead(coming: tf.Tensor, now: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return tf.where(now[1], now[0], coming)

    none = tf.zeros(tf.shape(reset)[1:], tf.bool)
    coming = tf.scan(ahead, (reset, real), none, reverse=True)
    return tf.concat([coming[1:], none[None]], 0)
