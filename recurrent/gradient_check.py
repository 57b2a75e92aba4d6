"""Tests a cell's hand-rolled gradient against autodiff."""

from typing import Any

import numpy as np
import tensorflow as tf

from compressproj.core.theta import Theta, cast
from compressproj.testing import assert_near
from recurrent.cells.base import Cell
from recurrent.drivers.unroll import unroll


def check_gradient(
    cell: Cell,
    theta: Theta | None = None,
    *,
    constants: Theta | None = None,
    batch: int = 2,
    tolerance: float = 1e-8,
) -> None:
    """Tests a cell's `step_gradient` against automatic differentiation of its `step`.

    The check runs in float64 on random data: over one step first, so that a fault shows where it is
    made, and then over three. The function returns nothing if the gradients agree.

    Args:
        cell: The cell to test.
        theta: The weights to test with. By default they are random too.
        constants: Further tensors that the step reads, as for `unroll`. Their gradients are tested
            too.
        batch: The number of rows in the random data. Any `constants` that have rows must agree with
            it.
        tolerance: The largest error allowed, as a share of each gradient's largest entry.

    Raises:
        AssertionError: If the gradients disagree. The message names each wrong gradient and its
            first wrong entry.

    Examples:
        >>> rc.check_gradient(rc.ElmanCell(2, 3))
    """
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> tf.Tensor:
        return tf.constant(rng.normal(size=shape))

    weights = cast(cell.init() if theta is None else theta, tf.float64)
    if theta is None:  # A bias of 0 or a gain of 1 could hide a fault.
        weights |= {name: weights[name] + normal(*v.shape) / 4 for name, v in cell.vectors.items()}
    given = cast(constants or {}, tf.float64)
    state0 = cell.state_sizes._make(normal(batch, size) for size in cell.state_sizes)
    for steps in (1, 3):
        inputs = {"x": normal(steps, batch, cell.input_dim)} if cell.input_dim else {}
        named = inputs | {f"state0.{name}": value for name, value in state0._asdict().items()}
        sources = {k: v for k, v in (named | weights | given).items() if v.dtype.is_floating}
        arriving = [normal(steps, *state0[0].shape), *(normal(*s.shape) for s in state0)]
        options: dict[str, Any] = (inputs or {"steps": steps}) | {
            "state0": state0,
            "constants": given,
        }
        found = {}
        for path in ("einsum", "reference"):
            with tf.GradientTape() as tape:
                tape.watch(sources)
                outputs, final = unroll(cell, weights, path=path, training=True, seed=0, **options)
            found[path] = tape.gradient([outputs, *final], sources, arriving, "zero")
        faults = []
        for name in sources:
            ours, exact = (tf.convert_to_tensor(found[path][name]).numpy() for path in found)
            try:
                assert_near(f"the gradient of {name}", ours, exact, tolerance)
            except AssertionError as fault:
                faults.append(str(fault))
        if faults:
            heading = (
                f"{type(cell).__name__}.step_gradient disagrees with autodiff over {steps} step(s):"
            )
            raise AssertionError("\n".join([heading, *faults]))
