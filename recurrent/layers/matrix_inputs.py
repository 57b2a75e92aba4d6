"""What each matrix of a recurrent layer multiplies in one call, for calibration."""

import dataclasses
from collections.abc import Callable, Iterator

import tensorflow as tf

from compressproj.core.theta import Tensors
from recurrent.cells.base import State, Step
from recurrent.drivers import products
from recurrent.drivers.arguments import Settings

# A matrix's name, its input, and Keras' mask for that input.
Product = tuple[str, tf.Tensor, tf.Tensor | None]


def of_call(
    settings: Settings,
    theta: Tensors,
    x: tf.Tensor,
    mask: tf.Tensor | None,
    state0: State,
    outputs: tf.Tensor,
    run: Callable[[Settings], tuple[Tensors, State]],
) -> Iterator[Product]:
    """The products of a call that gave `outputs`. `run` repeats it, to stack other fields."""
    cell = settings.cell

    def before_each_step(first: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
        if settings.reverse:
            return tf.concat([after[:, 1:], first[:, None]], 1)
        return tf.concat([first[:, None], after[:, :-1]], 1)

    if not x.shape[1]:
        return
    if cell.inner_matrices == ["recurrent_kernel"] and not isinstance(cell.native(theta), str):
        yield from [(name, x, mask) for name in cell.HOISTED]
        yield "recurrent_kernel", before_each_step(state0[0], outputs), mask
        return
    stacked, _ = run(dataclasses.replace(settings, fields=state0._fields))
    states = state0._make(map(before_each_step, state0, map(stacked.get, state0._fields)))
    yield from _replayed(settings, theta, x, mask, states)


def _replayed(
    settings: Settings, theta: Tensors, x: tf.Tensor, mask: tf.Tensor | None, states: State
) -> Iterator[Product]:
    """Takes each step again from its state, since only the cell knows what it multiplies."""
    cell, inner = settings.cell, products.inner(settings, theta, transposed=False)
    noted: list[tuple[str, tf.Tensor]] = []

    def multiply(name: str, x: tf.Tensor) -> tf.Tensor:
        noted.append((name, x))
        hoisted = name in cell.HOISTED
        return products.hoisted(settings, name, theta, x, 0) if hoisted else inner(name, x)

    for t in range(x.shape[1]):
        projected = cell.project(Step(multiply, theta, {}), x[None, :, t])
        state = states._make(field[:, t] for field in states)
        cell.step(
            Step(multiply, theta, {}), state, tf.nest.map_structure(lambda p: p[0], projected)
        )
        for name, rows in noted:
            yield (
                name,
                rows[0] if name in cell.HOISTED else rows,
                None if mask is None else mask[:, t],
            )
        noted.clear()
