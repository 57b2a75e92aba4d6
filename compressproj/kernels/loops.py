"""A cell's whole forward loop as one op, and its whole backward loop as another."""

from typing import NamedTuple

import tensorflow as tf

from compressproj.kernels import operands, products
from compressproj.kernels.loader import load
from compressproj.kernels.operands import Operand

CELLS = ("elman", "lstm", "coupled lstm", "gru", "reset-first gru")
ACTIVATIONS = ("linear", "tanh", "sigmoid", "relu")


class Gates(NamedTuple):
    """What a step does with its pre-activations."""

    cell: str
    activation: str  # for the LSTM, the one between c and the output
    cap: float = 0.0  # The LSTM clips c to ±cap, unless that is 0.
    clip: float = 0.0  # And so the gradient of its pre-activations.


def loop(
    gates: Gates,
    inputs: tf.Tensor,
    bias: tf.Tensor,
    state0: tuple[tf.Tensor, ...],
    recurrent: Operand,
    projection: Operand | None = None,
    *,
    padding: tf.Tensor | None = None,
    reset: tf.Tensor | None = None,
    recurrent_scale: tf.Tensor | None = None,
    noise: tf.Tensor | None = None,
    reverse: bool = False,
    time_major: bool = True,
) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
    """Runs a cell over `inputs`, the input projection of all steps.

    `state0` is `(h,)` or `(h, c)`. `padding` and `reset` are boolean, with the two leading axes of
    `inputs`. `recurrent_scale` multiplies h before the recurrent product: it is `[batch, h]`, or
    one such for each gate. `noise`, which is always time-major, multiplies an LSTM's update.
    Returns every step's h, and the final state.
    """
    nothing, never = tf.constant([], tf.float32), tf.constant([], tf.bool)
    absent = operands.dense(tf.zeros([0, 0]))
    outputs, h, c, *_ = load().ops.compressproj_loop(
        inputs,
        bias,
        state0[0],
        state0[1] if len(state0) > 1 else nothing,
        never if padding is None else padding,
        nothing if recurrent_scale is None else recurrent_scale,
        *recurrent[1:],
        *(projection or absent)[1:],
        never if reset is None else reset,
        nothing if noise is None else noise,
        layout=list(recurrent.layout),
        projection_layout=list((projection or absent).layout),
        options=[
            CELLS.index(gates.cell),
            ACTIVATIONS.index(gates.activation),
            int(reverse),
            int(time_major),
        ],
        cap=gates.cap,
        clip=gates.clip,
        **load().settings(),
    )
    outputs.set_shape([*inputs.shape[:2], recurrent.layout.inputs])
    final = (h, c)[: len(state0)]
    for last, first in zip(final, state0, strict=True):
        last.set_shape(first.shape)
    return outputs, final


@tf.RegisterGradient("CompressprojLoop")
def _loop_gradient(
    op: tf.Operation, doutputs: tf.Tensor, dh: tf.Tensor, dc: tf.Tensor, *_: tf.Tensor
) -> list[tf.Tensor | None]:
    outputs, _, _, activations, cells, hidden = op.outputs
    recurrent = products.operand_of(op, 6)
    projection = products.operand_of(op, 9, "projection_layout")
    names = ("layout", "projection_layout", "options", "cap", "clip", "isa", "threads")
    arriving = [
        tf.zeros_like(value) if gradient is None else tf.convert_to_tensor(gradient)
        for gradient, value in zip((doutputs, dh, dc), op.outputs, strict=False)
    ]
    *gradients, previous, dproduct = load().ops.compressproj_loop_gradient(
        activations,
        *op.inputs[1:],
        outputs,
        cells,
        *arriving,
        **{name: op.get_attr(name) for name in names},
    )
    for gradient, value in zip(gradients, op.inputs, strict=False):  # inputs, bias, h and c
        gradient.set_shape(value.shape)
    unwanted = getattr(op, "skip_input_indices", None) or ()  # Set by an eager tape.
    drecurrent = dprojection = None
    cell = CELLS[op.get_attr("options")[0]]
    if 6 not in unwanted:
        dz = dproduct if cell.endswith("gru") else gradients[0]
        drecurrent = _recurrent_gradient(op, previous, dz, recurrent)
        if cell == "reset-first gru":  # Its second product.
            drecurrent += _recurrent_gradient(op, cells, gradients[0] - dz, recurrent)
    if projection.layout.inputs and 9 not in unwanted:
        dprojection = products.weight_gradient(hidden, dproduct, projection)
    return [*gradients, None, None, drecurrent, None, None, dprojection, *[None] * 4]


def _recurrent_gradient(
    op: tf.Operation, x: tf.Tensor, dz: tf.Tensor, recurrent: Operand
) -> tf.Tensor:
    """The op has applied a scale that all gates share to `x`, but not those of single gates."""
    scales, time_major = op.inputs[5], op.get_attr("options")[3]
    if scales.shape.rank != 3:
        return products.weight_gradient(x, dz, recurrent)
    gates = operands.by_gate(recurrent)
    scales = tf.unstack(tf.expand_dims(scales, 1 if time_major else 2), len(gates))
    parts = zip(scales, tf.split(dz, len(gates), 2), gates, strict=True)
    return operands.joined([products.weight_gradient(x * s, d, g) for s, d, g in parts], recurrent)
