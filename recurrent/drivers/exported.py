"""The forward loop of an exported model: TFLite has no tensor lists of unknown sizes."""

import tensorflow as tf

from recurrent.drivers.buffers import with_row
from recurrent.drivers.loop import Nest, Step

_map = tf.nest.map_structure


def exported_loop(
    step: Step, carry: Nest, sequences: Nest, reverse: bool, like: Nest
) -> tuple[Nest, Nest]:
    """`loop`, for a step whose first result is `like`; the others are dropped."""
    first = tf.nest.flatten(sequences)[0]
    steps = tf.shape(first)[0]

    def empty(item: tf.Tensor) -> tf.Tensor:
        return tf.zeros([steps, tf.shape(item)[0], item.shape[1]], item.dtype)

    def body(count: tf.Tensor, state: Nest, buffers: Nest) -> tuple[tf.Tensor, Nest, Nest]:
        t = steps - 1 - count if reverse else count
        new, (results, _) = step(state, _map(lambda s: tf.gather(s, t), sequences))
        _map(lambda a, b: a.set_shape(b.shape), new, state)
        return count + 1, new, _map(lambda b, r: with_row(b, t, r), buffers, results)

    _, carry, buffers = tf.while_loop(lambda n, *_: n < steps, body, (0, carry, _map(empty, like)))
    _map(lambda b, item: b.set_shape([first.shape[0], *item.shape]), buffers, like)
    return carry, buffers
