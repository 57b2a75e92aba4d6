"""The native loop, which takes all the steps in one op, and the one function that chooses it."""

from typing import NamedTuple

import tensorflow as tf

from compressproj import kernels
from compressproj.backend import paths
from compressproj.compat import tracing
from compressproj.core.theta import Tensors
from recurrent.cells.base import NativeStep, State
from recurrent.drivers import products
from recurrent.drivers.arguments import Settings
from recurrent.drivers.noise import Drawn


class NativeLoop(NamedTuple):
    """A cell and its weights, as the op takes them."""

    settings: Settings
    step: NativeStep
    operands: list[kernels.Operand]  # one for each matrix inside the loop

    def run(
        self, theta: Tensors, x: tf.Tensor, flags: Tensors, drawn: Drawn, state0: State
    ) -> tuple[Tensors, State]:
        """Projects the inputs of all steps, and runs the op over them."""
        settings = self.settings
        if settings.cell.HOISTED:
            projected = products.hoisted(settings, "kernel", theta, x, settings.time_axis)
        else:
            sizes = tf.shape(x)
            projected = tf.zeros([sizes[0], sizes[1], self.operands[0].layout.outputs])
        outputs, final = kernels.loop(
            self.step.gates,
            projected,
            self.step.bias,
            state0,
            *self.operands,
            **flags,
            recurrent_scale=settings.scales.get("recurrent_kernel"),
            noise=drawn["noise"].get("update"),
            norm=self.step.norm,
            zoneout=settings.cell.zoneout,
            held=drawn.get("zoneout", ()),
            reverse=settings.reverse,
            time_major=settings.time_major,
        )
        outputs.set_shape([*x.shape[:2], None])
        return {settings.fields[0]: outputs}, state0._make(final)


def choose(settings: Settings, theta: Tensors) -> NativeLoop | str:
    """The native loop for a call, or else a sentence that gives the first reason against it.

    The driver runs what this function returns, and reports show the sentence.
    """
    cell = settings.cell
    if settings.path != "native":
        return _why_another_path(settings.asked_path, settings.dtype)
    described = cell.native(theta)
    if isinstance(described, str):
        return described
    if settings.stops:
        return "The native loop cannot call a stop_fn; give lengths or padding in its place."
    if settings.fields != cell.state_sizes._fields[:1]:
        return "The native loop stacks the output alone; leave out fields."
    operands = []
    for name in cell.inner_matrices:
        by_gate = name in settings.scales and settings.scales[name].shape.rank == 3
        operand = products.held(cell, name, theta).loop_operand(by_gate)
        if operand is None:
            return (
                f"The native loop cannot multiply by {cell.matrices[name].structure}, which has a "
                f"product of its own; give {name} a structure that has linear stages, or none."
            )
        operands.append(operand)
    return NativeLoop(settings, described, operands)


def _why_another_path(asked: str, dtype: tf.DType) -> str:
    """Puts into words why `paths.resolve` did not answer "native"."""
    if asked != "auto":
        return f"The path {asked!r} was asked for; use path='auto'."
    if dtype not in paths.NATIVE_DTYPES:
        return f"The native loop computes in float32, not in {dtype.name}; use float32."
    if tracing.compiling():
        return "XLA cannot compile the native loop; use jit_compile=False."
    if tracing.exporting():
        return "An exported model holds built-in ops only."
    if paths.accelerators():
        return "An accelerator is visible, and the native loop runs on the CPU; use path='native'."
    return f"The native ops are missing: {kernels.load().problem}"
