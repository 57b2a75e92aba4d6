"""The one loop over time that both drivers are built on, forward and backward."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import tensorflow as tf

from compressproj.core.nests import Nest

Body = Callable[[Nest, Nest], tuple[Nest, Nest]]  # from a carry and slices to a carry and results
Backward = Callable[..., Nest]  # the gradient function that a custom gradient returns
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None  # as TensorFlow hands it to a `Backward`
StepCount: TypeAlias = tf.Tensor | int

_map = tf.nest.map_structure


def loop(
    step: Body,
    carry: Nest,
    sequences: Nest,
    reverse: bool,
    stop: Callable[[tf.Tensor, Nest], tf.Tensor] | None = None,
    last: StepCount | None = None,
) -> tuple[Nest, Nest, StepCount]:
    """Runs `carry, results = step(carry, slices)` along axis 0 of `sequences`.

    Returns the last carry; the stacked results, which are in the order of `sequences` in either
    direction; and the number of steps taken. The loop ends before the step t for which
    `stop(t, carry)` holds. With `last`, it takes only that many steps, the last ones. The results
    of a step not taken are zeros. With no steps, sizes that only a step could tell are 0.
    """
    first = tf.nest.flatten(sequences)[0]
    steps = tf.shape(first)[0] if first.shape[0] is None else first.shape[0]
    if tf.executing_eagerly() and steps and stop is None and last is None:
        return *written_out(step, carry, sequences, reverse), steps

    specs = result_specs(step, carry, sequences)
    # Reading from lists keeps autodiff linear in time: a slice's gradient is a whole sequence.
    sources = [
        tf.raw_ops.TensorListFromTensor(tensor=s, element_shape=_sizes(s.shape[1:], -1))
        for s in tf.nest.flatten(sequences)
    ]
    stacks = [
        tf.raw_ops.TensorListReserve(
            element_shape=_sizes(spec.shape, -1), num_elements=steps, element_dtype=spec.dtype
        )
        for spec in tf.nest.flatten(specs)
    ]

    def time(count: tf.Tensor) -> tf.Tensor:
        return steps - 1 - count if reverse else count

    def goes_on(count: tf.Tensor, flat: list[tf.Tensor], _: Nest) -> tf.Tensor:
        if stop is None:
            return count < steps

        def unstopped() -> tf.Tensor:
            stopped = stop(time(count), tf.nest.pack_sequence_as(carry, flat))
            return tf.logical_not(tf.reshape(stopped, []))

        return tf.cond(count < steps, unstopped, lambda: tf.constant(False))

    def body(count: tf.Tensor, flat: list[tf.Tensor], stacks: list[tf.Tensor]) -> tuple:
        t = time(count)
        now = [
            _read(s, t, like) for s, like in zip(sources, tf.nest.flatten(sequences), strict=True)
        ]
        carried, result = step(
            tf.nest.pack_sequence_as(carry, flat), tf.nest.pack_sequence_as(sequences, now)
        )
        stacks = [
            tf.raw_ops.TensorListSetItem(input_handle=stack, index=t, item=item)
            for stack, item in zip(stacks, tf.nest.flatten(result), strict=True)
        ]
        carried = tf.nest.flatten(carried)
        for new, old in zip(carried, flat, strict=True):
            new.set_shape(old.shape)
        return count + 1, carried, stacks

    start = tf.constant(0) if last is None else steps - last
    end, flat, stacks = tf.while_loop(
        goes_on,
        body,
        (start, tf.nest.flatten(carry), stacks),
        maximum_iterations=steps,
        parallel_iterations=1,
    )
    taken = steps if stop is None and last is None else end - start
    stacked = [
        _stack(stack, spec, taken, first.shape[0])
        for stack, spec in zip(stacks, tf.nest.flatten(specs), strict=True)
    ]
    return tf.nest.pack_sequence_as(carry, flat), tf.nest.pack_sequence_as(specs, stacked), taken


def written_out(step: Body, carry: Nest, sequences: Nest, reverse: bool) -> tuple[Nest, Nest]:
    """The last carry and the stacked results, by a loop in Python over a known length."""
    results: list[Nest] = []
    slices = list(zip(*map(tf.unstack, tf.nest.flatten(sequences)), strict=True))
    for now in reversed(slices) if reverse else slices:
        carry, result = step(carry, tf.nest.pack_sequence_as(sequences, now))
        results.append(result)
    return carry, _map(lambda *r: tf.stack(r), *(results[::-1] if reverse else results))


def shaped(
    stacked: tf.Tensor, shape: tf.Tensor | list[tf.Tensor | int], cut_short: bool
) -> tf.Tensor:
    """Gives a result of `loop` the sizes that it could not know if it took no step."""
    if cut_short:
        stacked = tf.reshape(stacked, [-1])
        stacked = tf.pad(stacked, [(0, tf.reduce_prod(shape) - tf.size(stacked))])
    return tf.reshape(stacked, shape)


def shaped_like(
    stacked: tf.Tensor, sequence: tf.Tensor, item: tf.Tensor, cut_short: bool
) -> tf.Tensor:
    """`shaped`, for the shape `[time, *item.shape]`."""
    stacked = shaped(stacked, tf.concat([tf.shape(sequence)[:1], tf.shape(item)], 0), cut_short)
    stacked.set_shape(sequence.shape[:1].concatenate(item.shape))
    return stacked


def result_specs(step: Body, carry: Nest, sequences: Nest) -> Nest:
    """Traces one step, without running it, to learn what it returns."""
    specs = []

    def trace(carried: list[tf.Tensor], now: list[tf.Tensor]) -> None:
        _, result = step(
            tf.nest.pack_sequence_as(carry, carried), tf.nest.pack_sequence_as(sequences, now)
        )
        specs.append(_map(lambda r: tf.TensorSpec(r.shape, r.dtype), result))

    tf.function(trace, autograph=False).get_concrete_function(
        [tf.TensorSpec(c.shape, c.dtype) for c in tf.nest.flatten(carry)],
        [tf.TensorSpec(s.shape[1:], s.dtype) for s in tf.nest.flatten(sequences)],
    )
    return specs[-1]


def is_float(leaf: Nest) -> bool:
    return tf.is_tensor(leaf) and leaf.dtype.is_floating


def floats(nest: Nest) -> list[tf.Tensor]:
    """The leaves that can have a gradient."""
    return [leaf for leaf in tf.nest.flatten(nest) if is_float(leaf)]


def filled(
    nest: Nest, values: Iterable[tf.Tensor], wanted: Callable[[Nest], bool] = is_float
) -> Nest:
    """`nest` with its `wanted` leaves replaced by `values`."""
    supply = iter(values)
    return _map(lambda leaf: next(supply) if wanted(leaf) else leaf, nest)


def _read(source: tf.Tensor, t: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    item = tf.raw_ops.TensorListGetItem(
        input_handle=source,
        index=t,
        element_shape=_sizes(like.shape[1:], -1),
        element_dtype=like.dtype,
    )
    item.set_shape(like.shape[1:])
    return item


def _stack(
    stack: tf.Tensor, spec: tf.TensorSpec, taken: StepCount, known_steps: int | None
) -> tf.Tensor:
    sizes = _sizes(spec.shape, 0 if known_steps == 0 else -1)
    if tf.is_tensor(taken) and spec.shape.rank and not spec.shape.is_fully_defined():
        sizes = tf.where(taken > 0, sizes, _sizes(spec.shape, 0))
    stacked = tf.raw_ops.TensorListStack(
        input_handle=stack, element_shape=sizes, element_dtype=spec.dtype
    )
    stacked.set_shape(tf.TensorShape([known_steps]).concatenate(spec.shape))
    return stacked


def _sizes(shape: tf.TensorShape, unknown: int) -> tf.Tensor:
    if shape.rank is None:
        return tf.constant(-1)
    return tf.constant([unknown if size is None else size for size in shape], tf.int32)
