"""Tensors whose first axes are not the batch and then the steps.

A model runs a layer over time at each frequency by moving the frequencies before the steps, and
perhaps into the batch. The program's value stays as it is, and only this record changes.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Literal

import keras
import numpy as np

from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.program.builder import Tensor, Unsupported
from compressproj.program.runs import for_each_run

# Keras has the steps on the axis of that number, or else its first axes are (batch × runs, steps)
# or (batch × steps × runs).
Order = int | Literal["runs in batch", "steps in batch"]


@dataclasses.dataclass(frozen=True, eq=False)
class Displaced:
    """The first axis of the features of `plain` holds the runs. It need not have steps."""

    plain: Tensor
    order: Order
    path: str  # of the layer that has displaced it

    def laid_out(self, array: np.ndarray) -> np.ndarray:
        """An array in the shape of `plain`, as Keras has it."""
        if self.order == "steps in batch":
            return array.reshape(-1, *array.shape[3:])
        if isinstance(self.order, int):
            return np.moveaxis(array, 1, self.order)
        array = array.swapaxes(1, 2) if self.plain.timed else array
        return array.reshape(-1, *array.shape[2:])

    def tensor(self) -> Tensor:
        """For a rule that knows nothing of this class. The steps become features."""
        if not isinstance(self.order, int):
            raise Unsupported("it mixes the batch with another axis", self.path)
        try:
            x = self.plain.as_row()
        except Unsupported as fault:
            raise Unsupported(fault.reason, self.path) from None
        return x.gathered(np.moveaxis(x.numbered(), 0, self.order - 1))


def plain(x: Tensor | Displaced) -> Tensor:
    return x.plain if isinstance(x, Displaced) else x


def readings(y: np.ndarray, leading: tuple[int, ...]) -> Iterator[tuple[Order, np.ndarray]]:
    """The orders that `y` may have, given the batch and any steps, each with its plain array."""
    batch, *steps = leading
    if steps == [1] or not y.size:  # One step would fit anywhere.
        return
    if y.ndim and steps and len(y) % (batch * steps[0]) == 0:
        yield "steps in batch", y.reshape(*leading, -1, *y.shape[1:])
    for axis in range(2, y.ndim):
        if (len(y), y.shape[axis]) == leading:
            yield axis, np.moveaxis(y, axis, 1)
    if y.ndim and len(y) % batch == 0 and y.shape[1 : len(leading)] == tuple(steps):
        yield "runs in batch", y.reshape(batch, -1, *y.shape[1:]).swapaxes(1, len(leading))


def for_each_example(call: Callable[[Nest], Nest], arguments: Nest) -> Nest:
    """`call(arguments)`, whose tensors all have the same further axes in their batch."""
    given = nests.leaves(arguments, Displaced)
    order, batches = given[0].order, {(x.order, x.plain.features[0]) for x in given}
    if len(batches) > 1 or nests.leaves(arguments, Tensor):
        raise Unsupported("it combines tensors of different batches")
    by_step, steps = order == "steps in batch", given[0].plain.steps

    def one(*tensors: Tensor) -> list[Tensor]:
        filled = nests.filled(arguments, lambda x: isinstance(x, Displaced), tensors)
        return keras.tree.flatten(call(filled))

    tensors = [
        dataclasses.replace(x.plain, timed=False, steps=None) if by_step else x.plain for x in given
    ]
    results = for_each_run(one, tensors)
    results = [dataclasses.replace(y, timed=True, steps=steps) if by_step else y for y in results]
    return [Displaced(y, order, given[0].path) for y in results]
