"""Some steps of a cell: the input projection, then the native loop or its stepwise twin."""

from typing import Any

import tensorflow as tf

from compressproj import kernels
from compressproj.core.theta import part
from compressproj.structures.matrices import Held
from recurrent.cells.base import State, Step, Tensors
from recurrent.drivers import noise
from recurrent.drivers.plan import Plan
from recurrent.drivers.stepwise import Stepwise


def run_segment(
    plan: Plan, theta: Tensors, x: tf.Tensor, flags: Tensors, state0: State, first: Any = 0
) -> tuple[Tensors, State]:
    """`flags` may hold "padding" and "reset". `first` is the time of the first step of `x`."""
    cell, sizes = plan.cell, tf.shape(x)
    steps, batch = sizes[plan.time_axis], sizes[1 - plan.time_axis]
    drawn = noise.draw(cell, plan.key, first, steps, batch, x.dtype)
    if "padding" in flags:
        x = tf.where(
            tf.expand_dims(flags["padding"], 2), tf.zeros([], x.dtype), x
        )  # NaN · 0 is NaN.

    if native := _native(plan, theta):
        gates, bias, operands = native
        outputs, final = kernels.loop(
            gates,
            plan.hoisted_product("kernel", theta, x, plan.time_axis)
            if cell.HOISTED
            else tf.zeros([sizes[0], sizes[1], operands[0].layout.outputs]),
            bias,
            state0,
            *operands,
            **flags,
            recurrent_scale=plan.scales.get("recurrent_kernel"),
            noise=drawn["noise"].get("update"),
            reverse=plan.reverse,
            time_major=plan.time_major,
        )
        outputs.set_shape([*x.shape[:2], None])
        return {plan.fields[0]: outputs}, state0._make(final)

    def swap(sequence: tf.Tensor) -> tf.Tensor:
        order = [1, 0, *range(2, sequence.shape.rank)]
        return sequence if plan.time_major else tf.transpose(sequence, order)

    def multiply(name: str, x: tf.Tensor) -> tf.Tensor:
        return plan.hoisted_product(name, theta, x, time_axis=0)

    stepwise = Stepwise(plan, tf.nest.map_structure(swap, flags) | drawn)
    outputs, final = stepwise.run(theta, cell.project(Step(multiply, theta, {}), swap(x)), state0)
    return tf.nest.map_structure(swap, outputs), final


def _native(plan: Plan, theta: Tensors) -> tuple[Any, tf.Tensor, list[kernels.Operand]] | None:
    """The gates, the bias and the matrices inside the loop, if the native loop can take all."""
    cell = plan.cell
    plain = not (plan.stops or cell.zoneout) and plan.fields == cell.state_sizes._fields[:1]
    described = cell.native(theta) if plan.path == "native" and plain else None
    if not described:
        return None
    operands = [
        Held(structure, shape, part(theta, name)).operand()
        for name, (structure, shape) in cell.matrices.items()
        if name not in cell.HOISTED
    ]
    return (*described, operands) if all(operands) else None  # type: ignore[return-value]
