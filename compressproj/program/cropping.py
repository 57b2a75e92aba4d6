"""A window whose last steps are cropped need not be padded for them, and so can stream.

That is how people write a causal transposed convolution, a TCN's convolution, and a delay.
"""

import dataclasses
from typing import TypeGuard

import numpy as np

from compressproj.program import operations as op
from compressproj.program.matrices import Selection
from compressproj.program.operations import Operation, Value
from compressproj.program.program import Program


def uncropped(program: Program) -> Program:
    """Each crop that a window takes over leaves a copy in its place."""
    readers, changed = program.readers(), dict[Operation, list[Operation]]()
    makers = {o.results[0]: o for o in program.operations if readers[o.results[0]] == 1}
    for crop in filter(_drops_last_steps, program.operations[::-1]):
        steps, crops = 0, list[Operation]()
        maker: Operation | None = crop
        while maker and maker not in changed:
            sequences = [x for x in maker.inputs if x.sequence]
            if _drops_last_steps(maker):
                steps, crops = steps - maker.stop, [*crops, maker]
            elif isinstance(maker, op.Spread) and steps % maker.count == 0:
                steps //= maker.count
            elif isinstance(maker, op.Window) and (shorter := _shortened(maker, steps)):
                changed |= {maker: shorter} | {each: [_copy(each)] for each in crops}
            elif not isinstance(maker, op.BY_STEP) or len(sequences) + len(maker.results) > 2:
                break
            maker = None if maker in changed else makers.get(sequences[0])
    return program.replacing(changed)


def _drops_last_steps(operation: Operation) -> TypeGuard[op.Slice]:
    match operation:
        case op.Slice(start=0, stride=1):
            return operation.stop < 0
    return False


def _copy(old: Operation) -> Operation:
    return op.Concatenate(name=old.name, inputs=old.inputs, results=old.results)


def _shortened(window: op.Window, steps: int) -> list[Operation] | None:
    """Operations that give all but the last `steps` of the window."""
    (y,), dropped = window.results, steps * window.stride
    if window.same:
        return None
    if dropped <= window.after:
        return [dataclasses.replace(window, after=window.after - dropped)]
    if type(window) is not op.Window or (window.taps, window.stride) != (1, 1):
        return None
    # A delay is the first tap of a window whose second lies so many steps later.
    both, dilation = Value(2 * y.width, True), dropped - window.after
    wide = op.Window(2, dilation, before=window.before, fill=window.fill, name=window.name)
    first = op.Gather(Selection(np.arange(y.width)), name=window.name, inputs=[both], results=[y])
    return [dataclasses.replace(wide, inputs=window.inputs, results=[both]), first]
