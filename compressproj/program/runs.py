"""Repeats a computation for each run of a row, such as each frequency of a frame."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from compressproj.program import operations as op
from compressproj.program.builder import Builder, Tensor, Unsupported, concatenated
from compressproj.program.matrices import Selection
from compressproj.program.operations import Operation, Value


def for_each_run(
    function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """The first axis of features numbers the runs. `function` gets and gives tensors without it."""
    builder, runs = tensors[0].builder, tensors[0].features[0]
    if runs == 1:
        return [y.shaped(1, *y.features) for y in function(*(_one(x, x.value) for x in tensors))]
    scratch = Builder()
    whole = {Value(x.value.width // runs, x.value.sequence): x for x in tensors}
    results = function(*(_one(x, value, scratch) for value, x in whole.items()))
    for operation in scratch.operations:
        inputs = [whole[x].shaped(runs, x.width) for x in operation.inputs]
        made = _repeated(operation, inputs, builder, runs)
        whole.update(zip(operation.results, made, strict=True))
    return [
        Tensor(builder, whole[y.value].value, (runs, *y.features), y.timed, y.steps)
        for y in results
    ]


def _one(x: Tensor, value: Value, builder: Builder | None = None) -> Tensor:
    return Tensor(builder or x.builder, value, x.features[1:], x.timed, x.steps)


def _repeated(one: Operation, inputs: list[Tensor], builder: Builder, runs: int) -> list[Tensor]:
    """The inputs have the features `[runs, width]`. Most operations work on runs as they are."""
    each, width = dataclasses.replace(one), one.results[0].width
    match one:
        case op.Constant():
            return [builder.constant(np.tile(one.row, runs))]
        case op.Gather() | op.Assemble() | op.Concatenate():
            firsts = np.cumsum([0, *(x.value.width for x in inputs)])
            numbers = np.hstack(
                [x.numbered() + first for x, first in zip(inputs, firsts, strict=False)]
            )
            if isinstance(one, op.Assemble):
                numbers = np.hstack([np.full((runs, 1), -1), numbers])
            taken = np.s_[:] if isinstance(one, op.Concatenate) else one.selection.features
            return [concatenated(inputs).gathered(numbers[:, taken])]
        case op.Binary():
            inputs = [x.gathered(np.broadcast_to(x.numbered(), (runs, width))) for x in inputs]
        case op.Stencil(starts=(starts,)):
            moved = np.where(starts, starts + inputs[0].numbered()[:, :1], 0)
            each = dataclasses.replace(one, starts=Selection(moved.ravel()))
        case op.Depthwise():
            each = dataclasses.replace(one, kernel=np.tile(one.kernel, runs))
        case op.Recurrent():
            each = op.NestedRecurrent(**vars(one))
            each.runs *= runs
        case op.Spread() | op.Unflatten():
            inputs = [_swapped(inputs[0], runs, width)]
        case op.Attention() | op.Positions() | op.Pool(inputs=[_, _]):
            raise Unsupported(f"this format has no {one.KIND} for each part of a frame")
    values = [Value(runs * y.width, y.sequence) for y in one.results]
    builder.add(each, inputs, values)
    made = [Tensor(builder, y, (y.width,), y.sequence) for y in values]
    if type(one) in (op.Window, op.Flatten):  # These put whole rows side by side.
        return [_swapped(made[0], width // one.inputs[0].width, one.inputs[0].width)]
    return made


def _swapped(x: Tensor, first: int, last: int) -> Tensor:
    """Features of `[first, middle, last]` as `[middle, first, last]`."""
    return x.gathered(x.numbered().reshape(first, -1, last).swapaxes(0, 1))
