"""Reads a mask or a bias of attention, which has an entry for each query and each key.

A program has no such value. So the calls that make one are taken apart, into what depends on the
key alone, on the query alone, and on the distance between the two.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from compressproj.core import nests
from compressproj.export.formats import AS_SAVED_MODEL
from compressproj.export.lowering.displaced import Displaced
from compressproj.export.lowering.lengths import ByLength, Trial
from compressproj.export.lowering.rules import Expression
from compressproj.program.attention import Band
from compressproj.program.builder import Tensor, Unsupported, combine

# Calls are known by the name of their class, so that a layer counts as the function of its name.
_CASTS = {"Cast", "ConvertToTensor", "Copy", "Identity", "StopGradient"}
_ALL = {"LogicalAnd", "Minimum", "Multiply", "BitwiseAnd"}
_ANY = {"LogicalOr", "Maximum", "BitwiseOr"}
_BY_ENTRY = {"Add", "Subtract", "Negative", "Divide", "TrueDivide", "Log", "Where", "LogicalNot"}
_BY_ENTRY |= {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"}
_BY_ENTRY |= _CASTS | _ALL | _ANY
_MOVES = {"ExpandDims", "GetItem", "Reshape", "Squeeze", "Transpose", "Swapaxes", "Permute"}
_MOVES |= {"BroadcastTo", "Repeat", "RepeatVector", "Tile", "WithSizes"}

_HIDING = -1e4  # A bias so low leaves a key no share.
_LONGEST = 2**13 + 300  # No array of more steps by steps is computed.
_LONG_FOR_BIAS = 1024  # A bias has come to rest if it is constant over the last half of these.


class OddMask(Unsupported):
    remedy = (
        "Combine use_causal_mask or is_causal, a window, and padding of [batch, steps] that is "
        f"spread over the queries; or {AS_SAVED_MODEL}"
    )


class Steps(NamedTuple):
    """A `[batch, steps]` tensor, which is laid along the keys or else along the queries."""

    tensor: Tensor
    along_keys: bool = True


Part = Steps | ByLength | np.ndarray


@dataclasses.dataclass(frozen=True)
class Mask:
    """A query sees the keys in its `band`. `queries` and `keys` are 0 for padding, and else 1."""

    band: Band = Band()
    queries: Tensor | None = None
    keys: Tensor | None = None

    def __and__(self, other: "Mask") -> "Mask":
        queries, keys = both(self.queries, other.queries), both(self.keys, other.keys)
        return Mask(self.band & other.band, queries, keys)


class Bias(NamedTuple):
    """What is added to the scores: a number for each key, and a `table` of `[distances, heads]`.

    Keys outside the `band` get no share. The table is right for at most `steps`, if that is set.
    """

    keys: Tensor | None = None
    table: np.ndarray | None = None
    first_distance: int = 0
    band: Band = Band()
    steps: int | None = None


def flags(mask: object) -> Tensor | None:
    """A padding mask of `[batch, steps]`, as a sequence of 0 and 1."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.rank != 2:
        raise OddMask("its padding mask is no input of the shape [batch, steps]")
    sequence = mask.builder.once(("flags", mask.value), mask.as_sequence)
    return mask.builder.once(("nonzero", mask.value), lambda: combine("not_equal", sequence, 0.0))


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None or first.value is second.value:
        return first or second
    return combine("multiply", first, second)


def read_mask(mask: Expression | None, query: Tensor, key: Tensor, least_rank: int) -> Mask:
    """With fewer axes than `least_rank`, a mask has none for the batch."""
    result = Mask()
    for part, is_set in _factors(mask, True) if mask else ():
        if not isinstance(part, Steps):
            result &= Mask(_band_of(part, is_set, query, key))
            continue
        if mask and mask.rank < least_rank:
            raise OddMask("its mask has the examples on another axis than the batch's")
        real = flags(part.tensor if is_set else combine("equal", part.tensor, 0.0))
        result &= Mask(keys=real) if part.along_keys else Mask(queries=real)
    return result


def read_bias(bias: Expression, query: Tensor, key: Tensor, band: Band) -> Bias:
    """`band` is what the masks leave."""
    parts = list(_terms(bias))
    given = [part for part in parts if isinstance(part, Steps)]
    if given and (bias.rank < 4 or not all(part.along_keys for part in given)):
        raise OddMask("its bias comes from the inputs, and is not [batch, 1, 1, keys]")
    tensors = [part.tensor.as_sequence() for part in given]
    keys = sum(tensors[1:], tensors[0]) if tensors else None
    fixed = [part for part in parts if not isinstance(part, Steps)]
    if not fixed:
        return Bias(keys)
    limits = [limit + 1 for limit in band if limit is not None]
    limits += [query.builder.max_steps or 0] if None in band else []
    steps = max(_LONG_FOR_BIAS, *limits)
    values, first = _by_distance(fixed, steps, query, key, np.asarray)
    own = _band(values.max(1) > _HIDING, first)
    before, after = band & own
    distances = np.arange(first, first + len(values))
    seen = (distances >= -(np.inf if after is None else after)) & (
        distances <= (np.inf if before is None else before)
    )
    values, distances = np.maximum(values[seen], -1e30), distances[seen]
    sides = [(before, values[distances >= distances[-1] // 2])]
    sides += [(after, values[distances <= distances[0] // 2])]
    is_open = any(limit is None and (far != far[0]).any() for limit, far in sides)
    changes = np.flatnonzero((values[1:] != values[:-1]).any(1))
    if not changes.size:  # A softmax ignores what is added to all its scores.
        return Bias(keys, band=own)
    is_constant = any(isinstance(part, np.ndarray) and part.size > len(values[0]) for part in fixed)
    most = None
    if is_open or (is_constant and None in (before, after)):
        most = int(np.abs(distances).max()) + 1
        if not is_constant and not query.builder.max_steps:
            raise EndlessBias
    table = np.broadcast_to(values, (len(values), query.features[0]))[changes[0] : changes[-1] + 2]
    return Bias(keys, table, distances[changes[0]], own, most)


class EndlessBias(Unsupported):
    remedy = "Give it a window, or give max_steps, or declare the number of steps in keras.Input"

    def __init__(self) -> None:
        super().__init__("its bias changes with the distance for ever, and a file holds a table")


def _factors(x: Expression, is_set: bool) -> Iterator[tuple[Part, bool]]:
    """`x != 0` is `is_set` exactly where each part's `!= 0` is as given beside it."""
    if (part := _part(x)) is not None:
        yield part, is_set
        return
    operands = x.operands if x.kind else []
    against_zero = len(operands) == 2 and _is_number(operands[1]) and operands[1].constant == 0
    if x.kind in _CASTS or (x.kind in _MOVES and _keeps_keys_last(x)):
        yield from _factors(operands[0], is_set)
    elif x.kind == "LogicalNot" or (x.kind in ("Equal", "NotEqual") and against_zero):
        yield from _factors(operands[0], is_set == (x.kind == "NotEqual"))
    elif x.kind in (_ALL if is_set else _ANY) or (is_set and _is_outer_product(x)):
        for operand in _aligned(x):
            yield from _factors(operand, is_set)
    else:
        raise OddMask("its mask is more than padding and a band of distances")


def _terms(x: Expression) -> Iterator[Part]:
    if (part := _part(x)) is not None:
        yield part
    elif x.kind in _CASTS or (x.kind in _MOVES and _keeps_keys_last(x)):
        yield from _terms(x.operands[0])
    elif x.kind == "Add":
        for operand in _aligned(x):
            yield from _terms(operand)
    else:
        raise OddMask("its bias is more than a number for each key and one for each distance")


def _aligned(x: Expression) -> list[Expression]:
    if any(each.rank != x.rank and not _is_fixed(each) for each in x.operands):
        raise OddMask("its mask has the examples on another axis than the batch's")
    return x.operands


def _is_outer_product(x: Expression) -> bool:
    return x.kind == "Matmul" and x.operands[0].shape[-1] == 1


def _is_fixed(x: Expression) -> bool:
    return not isinstance(x.lowered, Tensor | Displaced | Unsupported) or x.constant is not None


def _is_number(x: Expression) -> bool:
    return (
        not isinstance(x.lowered, Tensor | Displaced | Unsupported | ByLength)
        and np.size(x.lowered) == 1
    )


def _part(x: Expression) -> Part | None:
    if isinstance(x.lowered, ByLength):
        return x.lowered
    return x.constant if _is_fixed(x) else _steps(x)


def _steps(x: Expression) -> Steps | None:
    """`x` as one number for each key or for each query, if that is all it holds."""
    if isinstance(tensor := x.lowered, Tensor):
        if tensor.rank == 2:
            return Steps(tensor)
        if tensor.rank == 3 and tensor.features[-1] == 1:
            return Steps(tensor.shaped(*tensor.features[:-1]), along_keys=False)
    if x.kind in _MOVES:
        inner, keeps = _steps(x.operands[0]), _keeps_keys_last(x)
        if inner is None or keeps is None:
            return None
        return Steps(inner.tensor, inner.along_keys == keeps)
    if x.kind not in _BY_ENTRY:
        return None
    varying = [each for each in x.operands if not _is_number(each)]
    found = [None if _is_fixed(each) or each.rank != x.rank else _steps(each) for each in varying]
    parts = [part for part in found if part]
    if len(parts) < len(found) or len({part.along_keys for part in parts}) != 1:
        return None
    tensors = iter(part.tensor for part in parts)
    given = [
        np.squeeze(np.asarray(each.lowered)) if _is_number(each) else next(tensors)
        for each in x.operands
    ]
    return Steps(x.lowered_with(given), parts[0].along_keys)


def _keeps_keys_last(x: Expression) -> bool | None:
    """True if the call only adds or repeats axes, and False if it also swaps queries and keys."""

    def probe(shape: tuple[int | None, ...]) -> np.ndarray:
        sizes = [size or (5 if axis else 2) for axis, size in enumerate(shape)]
        return np.arange(np.prod(sizes), dtype=np.float64).reshape(sizes)

    def by_head(array: np.ndarray) -> np.ndarray:
        return np.expand_dims(array, tuple(range(1, 5 - array.ndim)))

    probes = [probe(tuple(value.spec.shape)) for value in x.node.inputs]
    try:
        moved = np.asarray(x.node.run([tf.constant(each) for each in probes]))
    except (ValueError, tf.errors.InvalidArgumentError):
        return None
    if not 2 <= moved.ndim <= 4 or not 2 <= probes[0].ndim <= 4:
        return None
    before, after = by_head(probes[0]), by_head(moved)
    for keeps, expected in [(True, before), (False, before.swapaxes(2, 3))]:
        fits = all(a in (1, b) for a, b in zip(expected.shape, after.shape, strict=True))
        if fits and (after == expected).all():
            return keeps
    return None


def _band_of(part: ByLength | np.ndarray, is_set: bool, query: Tensor, key: Tensor) -> Band:
    seen, first = _by_distance([part], 0, query, key, lambda x: (x != 0) == is_set)
    if (seen != seen[:, :1]).any():
        raise OddMask("its mask differs from head to head")
    return _band(seen[:, 0], first)


def _band(seen: np.ndarray, first: int) -> Band:
    """`seen` says for each distance i - j, from the `first`, whether query i sees key j."""
    distances = np.flatnonzero(seen) + first
    if 0 not in distances or (np.diff(distances) != 1).any():
        raise OddMask("its mask is no unbroken band around each query's own step")
    before, after = int(distances[-1]), -int(distances[0])
    return Band(None if seen[-1] else before, None if seen[0] else after)


def _by_distance(
    parts: list[ByLength | np.ndarray],
    steps: int,
    query: Tensor,
    key: Tensor,
    reading: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, int]:
    """The `reading` of the parts' sum as `[distances, heads]`, with the first of those distances.

    Parts that follow the lengths are computed for `steps` or more, and must agree at fewer.
    """
    query_clock, key_clock = (x.builder.clock(x.value) for x in (query, key))

    def diagonals(queries: int, keys: int) -> np.ndarray:
        trial = Trial(queries, {key_clock: keys})
        found = [part.at(trial) if isinstance(part, ByLength) else part for part in parts]
        if len(arrays := nests.leaves(found, np.ndarray)) < len(parts):
            raise OddMask(f"its mask or bias cannot be computed for {queries:,} steps")
        array = reading(functools.reduce(np.add, arrays))
        array = array.reshape((1,) * (4 - array.ndim) + array.shape)
        fits = len(array) == 1 and array.shape[2] in (1, queries) and array.shape[3] in (1, keys)
        array = np.broadcast_to(array[0], (array.shape[1], queries, keys)) if fits else array
        if not fits or not np.array_equal(array[:, 1:, 1:], array[:, :-1, :-1]):
            raise OddMask("its mask or bias depends on more than the distance from query to key")
        return np.concatenate([array[:, 0, :0:-1], array[:, :, 0]], 1).T

    constants = nests.leaves(parts, np.ndarray)
    shape = np.broadcast_shapes((1, 1), *(x.shape[-2:] for x in constants))
    lazy = [part for part in parts if isinstance(part, ByLength)]
    if max(shape) > 1 or not lazy:
        queries, keys = (max(size, 2) for size in shape)
        return diagonals(queries, keys), 1 - keys
    steps = max(steps, *(part.long for part in lazy))
    if steps > _LONGEST:
        raise OddMask(f"its mask or bias would have to be computed for {steps:,} steps")
    values = diagonals(steps, steps)
    for queries, keys in [(7, 7)] if query_clock is key_clock else [(4, 7), (7, 4)]:
        if not np.array_equal(diagonals(queries, keys), values[steps - keys : steps + queries - 1]):
            raise OddMask("its mask or bias changes with the number of steps")
    return values, 1 - steps
