"""The native loop: a cell's whole forward loop as one op, and its backward loop as another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from compressproj.kernels import loader, operands, products
from compressproj.kernels.operands import Operand

CELLS = ("elman", "lstm", "coupled lstm", "gru", "reset-first gru")
ACTIVATIONS = ("linear", "tanh", "sigmoid", "relu")


class Gates(NamedTuple):
    """What a step does with its pre-activations."""

    cell: str
    activation: str  # For the LSTM, this is the one between c and the output.
    cap: float = 0.0  # The LSTM clips c to ±cap, unless that is 0.
    clip: float = 0.0  # It clips the gradient of its pre-activations likewise.


class Norm(NamedTuple):
    """An LSTM's layer normalisation, gate by gate."""

    gain: tf.Tensor
    epsilon: float
    with_inputs: bool  # It covers the input's product too, and not only the recurrent one.


class _Inputs(NamedTuple):
    """The inputs of the loop op, in its order. An empty tensor stands for one that is not given."""

    sequence: tf.Tensor
    bias: tf.Tensor
    h0: tf.Tensor
    c0: tf.Tensor
    padding: tf.Tensor
    scale: tf.Tensor
    values: tf.Tensor
    index: tf.Tensor
    starts: tf.Tensor
    projection_values: tf.Tensor
    projection_index: tf.Tensor
    projection_starts: tf.Tensor
    reset: tf.Tensor
    noise: tf.Tensor
    # The second version of the op has these too.
    gain: tf.Tensor | None = None
    held_h: tf.Tensor | None = None
    held_c: tf.Tensor | None = None


class _Outputs(NamedTuple):
    """The outputs of the loop op. `runtime/src/cells/loop.h` describes them."""

    outputs: tf.Tensor
    h: tf.Tensor
    c: tf.Tensor
    activations: tf.Tensor
    cells: tf.Tensor
    hidden: tf.Tensor
    standard: tf.Tensor | None = None
    scales: tf.Tensor | None = None


class _Attributes(NamedTuple):
    """The attributes of both loop ops."""

    layout: list[int]
    projection_layout: list[int]
    cell: str
    activation: str
    reverse: bool
    time_major: bool
    cap: float
    clip: float
    # The second version of the ops has these too.
    zoneout: float | None = None
    epsilon: float | None = None
    normalizes_inputs: bool | None = None
    update_first: bool | None = None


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
    norm: Norm | None = None,
    zoneout: float = 0.0,
    held: Sequence[tf.Tensor] = (),
    update_first: bool = False,
    reverse: bool = False,
    time_major: bool = True,
) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
    """Runs a cell over `inputs`, the input projection of all steps.

    `state0` is `(h,)` or `(h, c)`. `padding` and `reset` are boolean, with the two leading axes of
    `inputs`. `recurrent_scale` multiplies h before the recurrent product: it is `[batch, h]`, or
    one such for each gate. `noise`, which is always time-major, multiplies an LSTM's update.
    Under `zoneout`, the state holds on to that share of its old value, or else to the shares
    `held`: one time-major sequence for each field. With `update_first`, an LSTM's gates are in
    Lingvo's order. Returns every step's h, and the final state.
    """
    nothing, never = tf.constant([], tf.float32), tf.constant([], tf.bool)
    projection = projection or operands.dense(tf.zeros([0, 0]))
    op, more = loader.ops().compressproj_loop, {}
    if norm or zoneout or update_first:
        op, (held_h, held_c, *_) = loader.ops().compressproj_loop_v2, (*held, nothing, nothing)
        gain, epsilon, with_inputs = norm or (nothing, 0.0, False)
        more = {"gain": gain, "epsilon": float(epsilon), "normalizes_inputs": with_inputs}
        more |= {"held_h": held_h, "held_c": held_c, "zoneout": float(zoneout)}
        more["update_first"] = update_first
    results = op(
        sequence=inputs,
        bias=bias,
        h0=state0[0],
        c0=state0[1] if len(state0) > 1 else nothing,
        padding=never if padding is None else padding,
        scale=nothing if recurrent_scale is None else recurrent_scale,
        values=recurrent.values,
        index=recurrent.index,
        starts=recurrent.starts,
        projection_values=projection.values,
        projection_index=projection.index,
        projection_starts=projection.starts,
        reset=never if reset is None else reset,
        noise=nothing if noise is None else noise,
        layout=recurrent.fields,
        projection_layout=projection.fields,
        reverse=bool(reverse),
        time_major=bool(time_major),
        **gates._asdict(),
        **more,
    )
    results.outputs.set_shape([*inputs.shape[:2], recurrent.layout.inputs])
    final = (results.h, results.c)[: len(state0)]
    for last, first in zip(final, state0, strict=True):
        last.set_shape(first.shape)
    return results.outputs, final


@tf.RegisterGradient("CompressprojLoop")
@tf.RegisterGradient("CompressprojLoopV2")
def _loop_gradient(
    op: tf.Operation, doutputs: tf.Tensor, dh: tf.Tensor, dc: tf.Tensor, *_: tf.Tensor
) -> list[tf.Tensor | None]:
    given, kept, attributes = _Inputs(*op.inputs), _Outputs(*op.outputs), _attributes_of(op)
    ops, first = loader.ops(), given.gain is None
    back = (ops.compressproj_loop_gradient if first else ops.compressproj_loop_gradient_v2)(
        **_present(given._replace(sequence=kept.activations)._asdict()),
        **_present({"standard": kept.standard, "scales": kept.scales}),
        outputs=kept.outputs,
        cells=kept.cells,
        doutputs=_or_zeros(doutputs, kept.outputs),
        dh=_or_zeros(dh, kept.h),
        dc=_or_zeros(dc, kept.c),
        **_present(attributes._asdict()),
    )
    gradients = {"sequence": back.dinputs, "bias": back.dbias, "h0": back.dh0, "c0": back.dc0}
    normalized = given.gain is not None and given.gain.shape != [0]
    if normalized:
        gradients["gain"] = back.dgain
        gradients["sequence"] = back.drecurrent if attributes.normalizes_inputs else back.dinputs
    for name, gradient in gradients.items():
        gradient.set_shape(getattr(given, name).shape)
    needed = products.wanted(op, _Inputs._fields)
    if "values" in needed:
        dz = back.dproduct if attributes.cell.endswith("gru") else back.dinputs
        dz = back.drecurrent if normalized else dz
        gradients["values"] = _recurrent_gradient(given, attributes, back.previous, dz)
        if attributes.cell == "reset-first gru":  # Its second product multiplies `cells`.
            rest = back.dinputs - dz
            gradients["values"] += _recurrent_gradient(given, attributes, kept.cells, rest)
    tensors = given.projection_values, given.projection_index, given.projection_starts
    projection = Operand.parsed(attributes.projection_layout, *tensors)
    if projection.layout.inputs and "projection_values" in needed:
        gradients["projection_values"] = products.weight_gradient(
            kept.hidden, back.dproduct, projection
        )
    return [gradients.get(name) for name in _Inputs._fields[: len(op.inputs)]]


def _present(arguments: dict[str, Any]) -> dict[str, Any]:
    """Leaves out those that the first version of the ops does not have."""
    return {name: value for name, value in arguments.items() if value is not None}


def _attributes_of(op: tf.Operation) -> _Attributes:
    names = [
        n
        for n in _Attributes._fields
        if op.type.endswith("V2") or n not in _Attributes._field_defaults
    ]
    given = _Attributes(*map(op.get_attr, names))
    if given.cell:
        return given._replace(cell=tf.compat.as_str(given.cell))
    # A graph that version 0.1 stored has these four in one list of numbers.
    cell, activation, reverse, time_major = op.get_attr("options")
    return given._replace(
        cell=CELLS[cell],
        activation=ACTIVATIONS[activation],
        reverse=bool(reverse),
        time_major=bool(time_major),
    )


def _or_zeros(gradient: tf.Tensor | None, value: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(value) if gradient is None else tf.convert_to_tensor(gradient)


def _recurrent_gradient(
    given: _Inputs, attributes: _Attributes, x: tf.Tensor, dz: tf.Tensor
) -> tf.Tensor:
    """The op has applied a scale that all gates share to `x`, but not those of single gates."""
    recurrent = Operand.parsed(attributes.layout, given.values, given.index, given.starts)
    if given.scale.shape.rank != 3:
        return products.weight_gradient(x, dz, recurrent)
    gates = operands.by_gate(recurrent)
    scales = tf.unstack(tf.expand_dims(given.scale, 1 if attributes.time_major else 2), len(gates))
    parts = zip(scales, tf.split(dz, len(gates), 2), gates, strict=True)
    return operands.joined([products.weight_gradient(x * s, d, g) for s, d, g in parts], recurrent)
