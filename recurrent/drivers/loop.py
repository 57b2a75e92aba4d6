"""The one loop over time that both drivers are built on, forward and backward."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Nest = Any
Step = Callable[[Nest, Nest], tuple[Nest, Nest]]

_map = tf.nest.map_structure


def loop(step: Step, carry: Nest, sequences: Nest, reverse: bool) -> tuple[Nest, Nest]:
    """Runs `carry, results = step(carry, slices)` along axis 0 of `sequences`.

    Returns the last carry and the stacked results, which are in the order of `sequences` in
    either direction. With no steps, sizes of the results that only a step could tell are 0.
    """
    first = tf.nest.flatten(sequences)[0]
    if tf.executing_eagerly() and first.shape[0]:
        results: list[Nest] = []
        slices = list(zip(*map(tf.unstack, tf.nest.flatten(sequences)), strict=True))
        for now in reversed(slices) if reverse else slices:
            carry, result = step(carry, tf.nest.pack_sequence_as(sequences, now))
            results.append(result)
        return carry, _map(lambda *r: tf.stack(r), *(results[::-1] if reverse else results))

    specs = _result_specs(step, carry, sequences)
    steps = tf.shape(first)[0] if first.shape[0] is None else first.shape[0]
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

    def body(count: tf.Tensor, flat: list[tf.Tensor], stacks: list[tf.Tensor]) -> tuple:
        t = steps - 1 - count if reverse else count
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

    _, flat, stacks = tf.while_loop(
        lambda count, *_: count < steps,
        body,
        (0, tf.nest.flatten(carry), stacks),
        maximum_iterations=steps,
        parallel_iterations=1,
    )
    stacked = [
        _stack(stack, spec, steps, first.shape[0])
        for stack, spec in zip(stacks, tf.nest.flatten(specs), strict=True)
    ]
    return tf.nest.pack_sequence_as(carry, flat), tf.nest.pack_sequence_as(specs, stacked)


def shaped_like(stacked: tf.Tensor, sequence: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    """Gives a result of `loop` the shape `[time, *item.shape]`, which matters with no steps."""
    stacked = tf.reshape(stacked, tf.concat([tf.shape(sequence)[:1], tf.shape(item)], 0))
    stacked.set_shape(sequence.shape[:1].concatenate(item.shape))
    return stacked


def _result_specs(step: Step, carry: Nest, sequences: Nest) -> Nest:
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


def _read(source: tf.Tensor, t: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    item = tf.raw_ops.TensorListGetItem(
        input_handle=source,
        index=t,
        element_shape=_sizes(like.shape[1:], -1),
        element_dtype=like.dtype,
    )
    item.set_shape(like.shape[1:])
    return item


def _stack(stack: tf.Tensor, spec: tf.TensorSpec, steps: Any, known_steps: int | None) -> tf.Tensor:
    sizes = _sizes(spec.shape, 0 if known_steps == 0 else -1)
    if known_steps is None and spec.shape.rank and not spec.shape.is_fully_defined():
        sizes = tf.where(steps > 0, sizes, _sizes(spec.shape, 0))
    stacked = tf.raw_ops.TensorListStack(
        input_handle=stack, element_shape=sizes, element_dtype=spec.dtype
    )
    stacked.set_shape(tf.TensorShape([known_steps]).concatenate(spec.shape))
    return stacked


def _sizes(shape: tf.TensorShape, unknown: int) -> tf.Tensor:
    if shape.rank is None:
        return tf.constant(-1)
    return tf.constant([unknown if size is None else size for size in shape], tf.int32)
