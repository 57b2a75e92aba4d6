"""Checks what `unroll` is given, and brings it into one form."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from compressproj.core.checks import one_of, whole_number
from compressproj.core.theta import Tensors, Theta, cast
from recurrent.cells.base import Cell, State, TensorLike

# An initial state is given as its fields, in their order or by name, or as its only field.
StateLike = Sequence[TensorLike] | Mapping[str, TensorLike] | TensorLike
Stop = Callable[[tf.Tensor, State], TensorLike]  # whether to end before the step t, in this state


@dataclasses.dataclass(frozen=True)
class Settings:
    """What stays the same over all the steps of one call."""

    cell: Cell
    dtype: tf.DType
    asked_path: str  # as the caller gave it
    path: str  # as `paths.resolve` answered
    fields: tuple[str, ...]  # those to stack
    reverse: bool = False
    time_major: bool = True
    key: tf.Tensor | None = None  # of the noise; None unless training
    # Keras' dropout scales the input of a matrix, by [batch, size] or by one such for each gate.
    scales: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    stop_fn: Stop | None = None
    written_out: bool = False  # whether an export holds each step, and no loop

    @property
    def stops(self) -> bool:
        return self.stop_fn is not None

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else 1


def inputs(
    cell: Cell, x: TensorLike | None, steps: TensorLike | None, state0: StateLike | None
) -> tf.Tensor:
    """`x` as a tensor. A cell with no input runs over a sequence of no features."""
    if cell.input_dim and x is not None and steps is None:
        return tf.convert_to_tensor(x)
    if cell.input_dim or x is not None or steps is None or state0 is None:
        needs = "x, and no steps" if cell.input_dim else "steps and state0, and no x"
        raise ValueError(f"{type(cell).__name__} needs {needs}.")
    like = tf.convert_to_tensor(tf.nest.flatten(state0)[0])
    steps = steps if tf.is_tensor(steps) else whole_number("steps", steps, minimum=0)
    return tf.zeros(
        [steps, tf.shape(like)[0] if like.shape[0] is None else like.shape[0], 0], like.dtype
    )


def check_inputs(settings: Settings, x: tf.Tensor) -> None:
    size = settings.cell.input_dim
    if x.shape.rank != 3 or x.shape[-1] not in (None, size) or not x.dtype.is_floating:
        expected = f"floating-point and [{_axes(settings)}, {size}]"
        raise ValueError(f"x must be {expected}, got {x.dtype.name} {x.shape}.")
    x.set_shape([None, None, size])


def fields(cell: Cell, given: Sequence[str] | None) -> tuple[str, ...]:
    known = (*cell.state_sizes._fields, *cell.OBSERVED)
    if given is None:
        return known[:1]
    return tuple(
        one_of("field", name, known) for name in ([given] if isinstance(given, str) else given)
    )


def padding(
    x: tf.Tensor, given: TensorLike | None, lengths: TensorLike | None
) -> TensorLike | None:
    if lengths is None or x.shape.rank != 3:
        return given
    if given is not None:
        raise ValueError("Give padding or lengths, not both.")
    lengths = tf.convert_to_tensor(lengths)
    if not lengths.dtype.is_integer or not lengths.shape.is_compatible_with(x.shape[1:2]):
        raise ValueError(
            f"lengths must be whole numbers, one for each of the {x.shape[1]} rows, got "
            f"{lengths.dtype.name} {lengths.shape}."
        )
    lengths, steps = tf.cast(lengths, tf.int64), tf.shape(x, tf.int64)[0]
    inside = (lengths >= 0) & (lengths <= steps)
    message = "lengths must be from 0 to the steps of x"
    if tf.executing_eagerly() and not tf.reduce_all(inside):
        raise ValueError(f"{message}, which are {int(steps)}; got {lengths.numpy().tolist()}.")
    tf.debugging.Assert(tf.reduce_all(inside), [f"{message}, got", lengths])
    return tf.range(steps)[:, None] >= lengths


def flags(settings: Settings, x: tf.Tensor, given: Mapping[str, TensorLike | None]) -> Tensors:
    found = {name: tf.cast(flag, tf.bool) for name, flag in given.items() if flag is not None}
    for name, flag in found.items():
        if not flag.shape.is_compatible_with(x.shape[:2]):
            expected = f"[{_axes(settings)}] = {x.shape[:2]}"
            raise ValueError(f"{name.capitalize()} must be {expected}, got {flag.shape}.")
    if len(found) == 2:
        found["reset"] &= ~found["padding"]
    return found


def theta(cell: Cell, given: Theta, constants: Theta | None, dtype: tf.DType) -> Tensors:
    """The weights and the constants in one dict, as tensors whose floats are of `dtype`."""
    expected = {
        f"{name}/{key}": variable.shape
        for name, (structure, shape) in cell.matrices.items()
        for key, variable in structure.variables(shape).items()
    } | {name: vector.shape for name, vector in cell.vectors.items()}
    tensors = cast(given, dtype)
    found = {key: value.shape for key, value in tensors.items()}
    if found.keys() != expected.keys() or not all(
        found[key].is_compatible_with(sizes) for key, sizes in expected.items()
    ):
        raise ValueError(f"theta must hold {expected}, as from cell.init(), got {found}.")
    for key, sizes in expected.items():
        tensors[key].set_shape(sizes)
    if taken := [name for name in constants or () if name in tensors or "/" in name]:
        raise ValueError(f"The constant {taken[0]!r} is named like an entry of theta; rename it.")
    return tensors | cast(constants or {}, dtype)


def initial_state(settings: Settings, given: StateLike | None, x: tf.Tensor) -> State:
    sizes, batch = settings.cell.state_sizes, x.shape[1 - settings.time_axis]
    if given is None:
        rows = tf.shape(x)[1 - settings.time_axis] if batch is None else batch
        return sizes._make(tf.zeros([rows, size], x.dtype) for size in sizes)
    if isinstance(given, Mapping) and set(given) == set(sizes._fields):
        given = [given[field] for field in sizes._fields]
    parts = list(given) if isinstance(given, list | tuple | Mapping) else [given]
    if len(parts) != len(sizes) or isinstance(given, Mapping):
        raise ValueError(f"The initial state must hold {sizes._fields}, got {len(parts)} entries.")
    state = sizes._make(tf.cast(tf.convert_to_tensor(field), x.dtype) for field in parts)
    for name, field, size in zip(sizes._fields, state, sizes, strict=True):
        if not field.shape.is_compatible_with([batch, size]):
            raise ValueError(f"The initial {name} must be {[batch, size]}, got {field.shape}.")
        field.set_shape([batch, size])
    return state


def _axes(settings: Settings) -> str:
    return "time, batch" if settings.time_major else "batch, time"
