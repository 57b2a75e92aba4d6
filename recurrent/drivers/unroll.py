"""The fast driver: the input projection before the loop, the weight gradients after it."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from compressproj import kernels, paths
from compressproj.matrices import part
from compressproj.structures.base import Theta, cast
from recurrent.cells.base import Cell, State, Tensors
from recurrent.drivers.stepwise import Stepwise


def unroll(
    cell: Cell,
    theta: Theta,
    x: tf.Tensor,
    *,
    padding: tf.Tensor | None = None,
    state0: Any = None,
    reverse: bool = False,
    path: str = "auto",
) -> tuple[tf.Tensor, State]:
    """Runs `cell` over `x[time, batch, input_dim]`, and returns all outputs and the final state.

    `padding[time, batch]` is 1 on padded steps. There the state is carried over and emitted, and
    the input is never read. `state0` is zeros by default. Under `reverse` the outputs still line
    up with the inputs.
    """
    return run(cell, theta, x, padding=padding, state0=state0, reverse=reverse, path=path)


def run(
    cell: Cell,
    theta: Theta,
    x: tf.Tensor,
    *,
    padding: tf.Tensor | None,
    state0: Any,
    reverse: bool,
    path: str,
    time_major: bool = True,
    recurrent_scale: tf.Tensor | None = None,
) -> tuple[tf.Tensor, State]:
    """`unroll`, with what the layers need besides: batch-major sequences and recurrent dropout."""
    x = tf.convert_to_tensor(x)
    axes = "time, batch" if time_major else "batch, time"
    if x.shape.rank != 3 or x.shape[-1] not in (None, cell.input_dim) or not x.dtype.is_floating:
        raise ValueError(
            f"x must be floating-point and [{axes}, {cell.input_dim}], "
            f"got {x.dtype.name} {x.shape}."
        )
    path = paths.resolve(path, x.dtype)
    theta = _checked_theta(cell, cast(theta, x.dtype))
    state0 = _initial_state(cell, state0, x, batch_axis=int(time_major))
    if padding is not None:
        padding = tf.cast(padding, tf.bool)
        if not padding.shape.is_compatible_with(x.shape[:2]):
            raise ValueError(f"Padding must be [{axes}] = {x.shape[:2]}, got {padding.shape}.")
        x = tf.where(padding[:, :, None], tf.zeros([], x.dtype), x)  # NaN · 0 would be NaN.

    def project(x: tf.Tensor) -> tf.Tensor:
        structure, shape = cell.matrices["kernel"]
        return structure.apply(part(theta, "kernel"), x, shape, path)

    bias = cell.bias(theta, x.dtype)
    if path == "native" and cell.gates and (operands := _operands(cell, theta)):
        outputs, final = kernels.loop(
            cell.gates,
            project(x),
            bias,
            state0,
            *operands,
            padding=padding,
            recurrent_scale=recurrent_scale,
            reverse=reverse,
            time_major=time_major,
        )
        return outputs, state0._make(final)

    def swap(sequence: Any) -> Any:
        if time_major or sequence is None:
            return sequence
        return tf.transpose(sequence, [1, 0, 2][: sequence.shape.rank])

    stepwise = Stepwise(cell, path, swap(padding), recurrent_scale, reverse)
    outputs, final = stepwise.run(theta, project(swap(x)) + bias, state0)
    return swap(outputs), final


def _operands(cell: Cell, theta: Tensors) -> list[kernels.Operand]:
    """The matrices inside the loop as the native loop reads them; none if it cannot read one."""
    operands = []
    for name, (structure, shape) in cell.matrices.items():
        if name != "kernel":
            operand = structure.operand(part(theta, name), shape)
            if operand is None:
                return []
            operands.append(operand)
    return operands


def _checked_theta(cell: Cell, theta: Tensors) -> Tensors:
    expected = {
        f"{name}/{key}": variable.shape
        for name, (structure, shape) in cell.matrices.items()
        for key, variable in structure.variables(shape).items()
    }
    if cell.use_bias:
        expected["bias"] = (cell.shapes["kernel"].outputs,)
    given = {key: value.shape for key, value in theta.items()}
    if given.keys() != expected.keys() or not all(
        given[key].is_compatible_with(sizes) for key, sizes in expected.items()
    ):
        raise ValueError(f"theta must hold {expected}, as from cell.init(), got {given}.")
    for key, sizes in expected.items():
        theta[key].set_shape(sizes)
    return theta


def _initial_state(cell: Cell, given: Any, x: tf.Tensor, batch_axis: int) -> State:
    sizes, batch = cell.state_sizes, x.shape[batch_axis]
    if given is None:
        rows = tf.shape(x)[batch_axis] if batch is None else batch
        return sizes._make(tf.zeros([rows, size], x.dtype) for size in sizes)
    if isinstance(given, Mapping) and set(given) == set(sizes._fields):
        given = [given[field] for field in sizes._fields]
    fields = list(given) if isinstance(given, list | tuple | Mapping) else [given]
    if len(fields) != len(sizes) or isinstance(given, Mapping):
        raise ValueError(f"The initial state must hold {sizes._fields}, got {len(fields)} entries.")
    state = sizes._make(tf.cast(tf.convert_to_tensor(field), x.dtype) for field in fields)
    for name, field, size in zip(sizes._fields, state, sizes, strict=True):
        if not field.shape.is_compatible_with([batch, size]):
            raise ValueError(f"The initial {name} must be {[batch, size]}, got {field.shape}.")
        field.set_shape([batch, size])
    return state
