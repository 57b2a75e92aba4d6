"""Tensors that depend only on the number of the step."""

import numpy as np

from compressproj.program import operations as op
from compressproj.program.builder import Tensor


def positions(x: Tensor, rates: np.ndarray | None = None) -> Tensor:
    """The number of each step of `x`, or with `rates` a row of angles."""
    x = x.as_sequence()
    clock = x.builder.clock(x.value)
    earliest = Tensor(x.builder, clock, (clock.width,), True, x.steps)
    if rates is None:
        return earliest.changed(op.Positions(op.NO_FLOATS), ())
    return earliest.changed(op.Positions(np.ravel(rates).astype(np.float32)), rates.shape)
