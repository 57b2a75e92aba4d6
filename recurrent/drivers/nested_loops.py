"""The forward loop of an exported model: TFLite has no tensor lists of unknown sizes.

The results go into buffers instead, and a runtime copies a buffer each time that a loop writes to
it. One buffer for all steps would make the time grow with the square of their number. So the loops
are nested: the innermost fills a buffer of 16 steps, the next a buffer of 16 of those, and so on.
"""

import tensorflow as tf

from compressproj.core.nests import Nest
from recurrent.drivers.buffers import with_row
from recurrent.drivers.loop import Body, StepCount

_ROWS = 16  # of each buffer but the outermost
_DEPTH = 4  # of the loops, for an unknown length: the outermost has a row for each 4,096 steps

_map = tf.nest.map_structure


def nested_loops(
    step: Body, carry: Nest, sequences: Nest, reverse: bool, like: Nest
) -> tuple[Nest, Nest]:
    """`loop`, for a step whose first result is `like`; the others are dropped."""
    first = tf.nest.flatten(sequences)[0]
    known, steps = first.shape[0], tf.shape(first)[0]
    depth = _depth(known) if tf.nest.flatten(like) else 1

    # spans[level] is the number of steps in one row of that level's buffer, or in all of the last.
    spans: list[StepCount] = [1]
    for level in range(depth):
        rows = (steps + spans[-1] - 1) // spans[-1]
        spans.append(
            spans[-1] * tf.clip_by_value(rows, 1, _ROWS if level < depth - 1 else rows + 1)
        )

    def fill(level: int, begin: StepCount, state: Nest) -> tuple[Nest, Nest]:
        """Takes up to `spans[level]` steps. Their results lie one batch after the other."""
        if level == 0:
            t = steps - 1 - begin if reverse else begin
            new, (results, _) = step(state, _map(lambda s: tf.gather(s, t), sequences))
            _map(lambda a, b: a.set_shape(b.shape), new, state)
            return new, results
        span, rows = spans[level - 1], spans[level] // spans[level - 1]
        needed = tf.minimum(rows, (steps - begin + span - 1) // span)

        def empty(item: tf.Tensor) -> tf.Tensor:
            return tf.zeros([rows, span * tf.shape(item)[0], item.shape[1]], item.dtype)

        def body(row: tf.Tensor, state: Nest, buffers: Nest) -> tuple[tf.Tensor, Nest, Nest]:
            state, results = fill(level - 1, begin + row * span, state)
            return row + 1, state, _map(lambda b, r: with_row(b, row, r), buffers, results)

        start = (0, state, _map(empty, like))
        _, state, buffers = tf.while_loop(lambda row, *_: row < needed, body, start)
        return state, _map(lambda b: tf.reshape(b, [-1, b.shape[2]]), buffers)

    def sequence(results: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        stacked = tf.reshape(results, [spans[-1], tf.shape(item)[0], item.shape[1]])[:steps]
        stacked.set_shape([known, *item.shape])
        return tf.reverse(stacked, [0]) if reverse else stacked

    carry, results = fill(depth, 0, carry)
    return carry, _map(sequence, results, like)


def _depth(steps: int | None) -> int:
    if steps is None:
        return _DEPTH
    return 1 if steps <= 2 * _ROWS else 1 + _depth(-(-steps // _ROWS))
