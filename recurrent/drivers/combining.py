"""Single steps, stacks and both directions, in terms of `unroll`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from compressproj.core.theta import Tensors, Theta
from recurrent.cells.base import Cell, State, TensorLike
from recurrent.drivers.arguments import StateLike
from recurrent.drivers.unroll import unroll


def step(
    cell: Cell, theta: Theta, x: TensorLike | None, state0: StateLike | None = None, **options: Any
) -> tuple[tf.Tensor | Tensors, State]:
    """Runs a cell for a single step, as a decoder does.

    Args:
        cell: The cell to run.
        theta: The cell's weights.
        x: The input, `[batch, input_dim]`, or None for a cell that has no input.
        state0: The state before the step, as for `unroll`. The default is zeros, but a cell that
            has no input needs a state.
        **options: Further arguments of `unroll`, such as `constants`, `fields` and `training`.

    Returns:
        The output `[batch, size]`, or with `fields` a dict of such tensors, and the new state.

    Raises:
        ValueError: If `steps` is given, or `unroll` refuses the arguments.

    Examples:
        >>> cell = rc.GRUCell(4, 8)
        >>> theta, state = cell.init(), None
        >>> for x in tf.ones([3, 2, 4]):
        ...     output, state = rc.step(cell, theta, x, state)
        >>> print(output.shape)
        (2, 8)
    """
    if "steps" in options:
        raise ValueError("step takes one step, so it has no option steps; use rc.unroll for more.")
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
    """Runs several cells in turn, each over the outputs of the one before.

    Args:
        cells: The cells, from the first to the last.
        thetas: The weights of each cell.
        x: The inputs of the first cell, `[time, batch, input_dim]`.
        state0: The initial state of each cell. The default is zeros.
        **options: Arguments of `unroll` for all cells, other than `fields`. Under one `seed`, each
            cell still draws masks of its own.

    Returns:
        The last cell's outputs, `[time, batch, size]`, and a list of all cells' final states.

    Raises:
        ValueError: If there is not one theta and one state for each cell, `fields` is given, or
            `unroll` refuses the arguments.

    Examples:
        >>> cells = [rc.LSTMCell(4, 8), rc.GRUCell(8, 6)]
        >>> outputs, finals = rc.stack(cells, [cell.init() for cell in cells], tf.ones([5, 2, 4]))
        >>> print(outputs.shape, len(finals))
        (5, 2, 6) 2
    """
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
    """Runs one cell forwards and another backwards over the same inputs, and joins their outputs.

    Args:
        cells: The forward cell and the backward cell.
        thetas: The weights of each cell.
        x: The inputs, `[time, batch, input_dim]`.
        state0: The initial state of each cell. The default is zeros.
        **options: Arguments of `unroll` for both cells, other than `fields` and `reverse`. `reset`
            marks the first step of each packed sequence, and the backward cell then resets at the
            last step of each.

    Returns:
        The outputs of both cells side by side, `[time, batch, forward size + backward size]`, and a
            list of the two final states.

    Raises:
        ValueError: If there are not two cells with one theta and one state each, `fields` or
            `reverse` is given, or `unroll` refuses the arguments.

    Examples:
        >>> cell = rc.GRUCell(4, 8)
        >>> thetas = [cell.init(seed=0), cell.init(seed=1)]
        >>> outputs, finals = rc.bidirectional([cell, cell], thetas, tf.ones([5, 2, 4]))
        >>> print(outputs.shape)
        (5, 2, 16)
    """
    if len(cells) != 2:
        raise ValueError(f"bidirectional needs a forward and a backward cell, got {len(cells)}.")
    if "reverse" in options:
        raise ValueError(
            "bidirectional sets each cell's direction itself, so it has no option reverse; swap "
            "the cells to swap the directions."
        )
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
