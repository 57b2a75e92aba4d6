"""Attention and positions.

Inside attention, a tensor is `[batch, key heads, heads for each key head, steps, size]`. Keys and
values have 1 on the third axis, so that they broadcast over the heads which they serve.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from compressproj.export.onnx import GUARDED
from compressproj.export.onnx.nodes import FAR, Name, Nodes, State, described
from compressproj.program.builder import MOST_WIDTH
from compressproj.program.operations import Attention, Positions

GROWING = "cached_steps"  # The name of an axis that starts empty.

_STEPS_AXES = {"keys": 3, "values": 3, "mask": 2}
_QUERIES = 128  # A whole sequence holds the scores of at most so many queries at a time.
_SHUT = -3e38  # This, added to a score, shuts the key out. With -inf, no key at all would give NaN.


def positions(
    operation: Positions, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    (x,) = inputs
    if state:
        position = state["position"]
        if not operation.rates.size:  # Float32 would round a larger one.
            position = _below(n, position, MOST_WIDTH + 1, f"{operation.name} counts to 2^24")
        numbers = n.doubles(position)
    else:
        numbers = n("Add", n.doubles(n.zeros(x, 1)), n.doubles(n.column(n.size(x, 1))))
    if operation.rates.size:
        angles = n("Mul", numbers, n.doubles(operation.rates))
        turn = n("Mul", n("Add", *map(n.doubles, _halves(math.pi))), n.doubles(2.0))
        numbers = n("Mod", angles, turn, fmod=1)
    return [n.floats(numbers)], {}


def _below(n: Nodes, position: Name, limit: int, fault: str) -> Name:
    """The same `position`, but a run in which it reaches the `limit` fails."""
    return n("Add", position, n.zeros_unless(n("GreaterOrEqual", position, limit), fault))


def _halves(number: float) -> tuple[float, float]:
    """Two constants of float32 whose sum in float64 is the number, to 14 digits."""
    rounded = float(np.float32(number))
    return rounded, number - rounded


def cache_shape(attention: Attention, field: str) -> list[int | str]:
    """The shape of the state's `keys`, `values` or `mask`, after the batch."""
    steps = GROWING if _grows(attention) else _cached_steps(attention)
    size = attention.key_size if field == "keys" else attention.value_size
    return [1, steps] if field == "mask" else [attention.key_heads, 1, steps, size]


def _cached_steps(attention: Attention) -> int:
    return attention.state.get("keys", 0) // (attention.key_heads * attention.key_size)


def _grows(attention: Attention) -> bool:
    """Whether the cache holds just the steps so far. A file with one fixed `state` cannot do so."""
    return attention.before < 0 and not GUARDED.get()


def written(
    attention: Attention, n: Nodes, inputs: Sequence[Name], state: State
) -> tuple[list[Name], State]:
    parts = _by_head(attention, n, inputs[:3])
    parts += [n("Transpose", n.floats(n.flags(mask)), perm=[0, 2, 1]) for mask in inputs[3:]]
    if state:
        y, state = _streamed(attention, n, state, *parts)
    else:
        y = _whole(attention, n, *parts)
    return [n.rows(y, attention.heads * attention.value_size)], state


def _by_head(attention: Attention, n: Nodes, inputs: Sequence[Name]) -> list[Name]:
    """The queries, the keys and the values."""
    heads, order = attention.key_heads, [0, 2, 3, 1, 4]
    starts = attention.query_start, attention.key_start, attention.value_start
    sizes = attention.key_size, attention.key_size, attention.value_size
    shapes = [
        (heads, g, size) for g, size in zip((attention.heads // heads, 1, 1), sizes, strict=True)
    ]
    third = math.prod(shapes[0])
    is_one = len(set(inputs)) == len(set(shapes)) == 1 and attention.inputs[0].width == 3 * third
    if is_one and starts == (0, third, 2 * third):  # This usual case takes fewer nodes.
        x = n("Transpose", n.rows(inputs[0], 3 * heads, 1, attention.key_size), perm=order)
        return n.several(3, "Split", x, [heads] * 3, axis=1)
    parts = []
    for x, value, start, shape in zip(inputs, attention.inputs, starts, shapes, strict=False):
        x = x if math.prod(shape) == value.width else n.part(x, start, start + math.prod(shape))
        parts.append(n("Transpose", n.rows(x, *shape), perm=order))
    return parts


def _streamed(
    attention: Attention, n: Nodes, state: State, q: Name, *new: Name
) -> tuple[Name, State]:
    """The keys, the values and any mask are those of the cache, and then the `new` ones.

    What is computed from the positions alone is the same in all layers, and is computed once.
    """
    position, steps, limit = state["position"], state["chunk_steps"], attention.max_steps
    if attention.before < 0:
        fault = f"{attention.name} streams for max_steps={limit} steps at most"
        position = _below(n, position, limit, fault)
    cached: Name | list[int] = [_cached_steps(attention)]
    if _grows(attention):
        cached = n("Reshape", n("ReduceMin", position), [1])
    parts, next_state = list(new), {}
    for index, (field, axis) in enumerate(_STEPS_AXES.items()):
        if field in state:
            parts[index] = x = n.joined([state[field], new[index]], axis)
            next_state[field] = x if _grows(attention) else n("Slice", x, steps, [FAR], [axis])
    behind = _distances(n, cached, steps, n("Add", cached, steps))
    is_filled = n("LessOrEqual", behind, position)
    return _attended(attention, n, behind, is_filled, q, *parts), next_state


def _whole(attention: Attention, n: Nodes, q: Name, *of_keys: Name) -> Name:
    """A loop over equal blocks of queries, each with the keys that its windows reach.

    `of_keys` are the keys, the values and any mask. Memory is linear in the steps, and so is time
    if the windows are limited.
    """
    steps = n.size(q, 3)
    count = n("Max", n("Div", n("Add", steps, _QUERIES - 1), _QUERIES), 1)
    length = n("Div", n("Add", steps, n("Sub", count, 1)), count)
    q = n("Pad", q, n.joined([[0] * 8, n("Sub", n("Mul", count, length), steps), [0]], 0))

    body = Nodes(n)
    index, going = body.new_name("block"), body.new_name("going")
    first = body("Mul", index, length)
    last = body("Add", first, length)
    begin = [0] if attention.before < 0 else body("Max", body("Sub", first, attention.before), 0)
    end = [FAR] if attention.after < 0 else body("Add", last, attention.after)
    axes = zip(of_keys, _STEPS_AXES.values(), strict=False)
    reached = [body("Slice", x, begin, end, [axis]) for x, axis in axes]
    behind = _distances(body, body("Sub", first, begin), length, body.size(reached[0], 3))
    y = _attended(attention, body, behind, None, body("Slice", q, first, last, [3]), *reached)
    counters = [
        helper.make_tensor_value_info(name, kind, [])
        for name, kind in [
            (index, onnx.TensorProto.INT64),
            (going, onnx.TensorProto.BOOL),
            (body("Identity", going), onnx.TensorProto.BOOL),
        ]
    ]
    results = [counters.pop(), *described([y])]
    graph = helper.make_graph(body.nodes, body.new_name("attention"), counters, results)
    blocks = n("Loop", n("Squeeze", count), "", body=graph)

    width = attention.heads * attention.value_size
    shape = n.joined([n.size(q, 0), n.size(q, 3), [width]], 0)
    y = n("Reshape", n("Transpose", blocks, perm=[1, 0, 2, 3, 4, 5]), shape, allowzero=1)
    return n("Slice", y, [0], steps, [1])


def _distances(n: Nodes, first: Name | list[int], queries: Name, keys: Name) -> Name:
    """`[queries, keys]`: how far each key lies behind each query, of which the first is `first`."""
    return n("Sub", n("Add", n.column(queries), first), n("Range", 0, n("Squeeze", keys), 1))


def _attended(
    attention: Attention,
    n: Nodes,
    behind: Name,
    is_filled: Name | None,
    q: Name,
    k: Name,
    v: Name,
    mask: Name | None = None,
) -> Name:
    """The result as `[batch, steps, key heads, heads for each, size]`."""
    scores = _scores(attention, n, behind, q, k)
    conditions = [is_filled] if is_filled else []  # Each is `[queries, keys]`, or has a batch too.
    if attention.before >= 0:
        conditions.append(n("LessOrEqual", behind, attention.before))
    if attention.after >= 0:
        conditions.append(n("GreaterOrEqual", behind, -attention.after))
    if mask:
        conditions.append(n.flags(mask))
    if conditions:
        is_open = n(
            "Unsqueeze", functools.reduce(lambda a, b: n("And", a, b), conditions), [-4, -3]
        )
        scores = n("Add", scores, n("Where", is_open, 0.0, _SHUT))
    y = n("MatMul", n("Softmax", scores), v)
    # Otherwise a query has its own step as a key, or the sequence's first.
    if mask or (attention.before >= 0 and not is_filled):
        y = n("Mul", y, n("Sign", n("ReduceSum", n.floats(is_open), [-1])))
    return n("Transpose", y, perm=[0, 3, 1, 2, 4])


def _scores(attention: Attention, n: Nodes, behind: Name, q: Name, k: Name) -> Name:
    heads = [attention.key_heads, attention.heads // attention.key_heads]

    def table(entries: np.ndarray, *size: int) -> tuple[Name, Name, int]:
        """The table with its distances last, the entry of each query and key, and their number.

        The file holds it flat, so that a quantizer does not take it for a layer's matrix.
        """
        entries = np.moveaxis(entries.reshape(-1, *heads, *size), 0, -1)
        count = entries.shape[-1]
        places = n("Clip", n("Sub", behind, attention.first_distance), 0, count - 1)
        return n("Reshape", entries.ravel(), entries.shape), places, count

    q = n("Mul", q, float(attention.scale))
    scores = n("MatMul", q, n("Transpose", k, perm=[0, 1, 2, 4, 3]))
    if attention.relative_keys.size:
        keys, places, count = table(attention.relative_keys, attention.key_size)
        queries = n.size(behind, 0)
        shape = n.joined([n("Shape", q, end=3), n("Mul", queries, count)], 0)
        products = n("Reshape", n("MatMul", q, keys), shape, allowzero=1)
        places = n("Add", places, n("Mul", n.column(queries), count))
        scores = n("Add", scores, n("Gather", products, places, axis=3))
    if attention.relative_bias.size:
        bias, places, _ = table(attention.relative_bias)
        scores = n("Add", scores, n("Gather", bias, places, axis=2))
    if cap := float(attention.cap):
        scores = n("Mul", n("Tanh", n("Div", scores, cap)), cap)
    return scores
