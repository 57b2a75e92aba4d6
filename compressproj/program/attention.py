"""Appends attention to a program, in the terms of tensors with heads."""

import dataclasses
from typing import NamedTuple

import numpy as np

from compressproj.program import operations as op
from compressproj.program.builder import Tensor, Unsupported


class Band(NamedTuple):
    """How many steps before and after its own a query sees. None sets no limit."""

    before: int | None = None
    after: int | None = None

    def __and__(self, other: "Band") -> "Band":
        limits = ([n for n in pair if n is not None] for pair in zip(self, other, strict=True))
        return Band(*(min(each, default=None) for each in limits))


CAUSAL = Band(after=0)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How a query scores the keys. `op.Attention` has the formula."""

    scale: float
    band: Band = Band()
    cap: float = 0.0
    first_distance: int = 0
    relative_keys: np.ndarray | None = None
    relative_bias: np.ndarray | None = None


def attended(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, scoring: Scoring
) -> Tensor:
    """The first three are `[batch, steps, heads, size]`. A query without keys gives zeros."""
    query, key, value = (x.as_sequence() for x in (query, key, value))
    (heads, size), (key_heads, value_size) = query.features, value.features
    if key.features != (key_heads, size) or heads % key_heads:
        raise Unsupported("its queries, keys and values differ in their heads or sizes")
    before, after = scoring.band
    tables = (scoring.relative_keys, scoring.relative_bias)
    keys, bias = (op.NO_FLOATS if x is None else np.asarray(x, np.float32) for x in tables)
    attention = op.Attention(
        heads=heads,
        key_heads=key_heads,
        key_size=size,
        value_size=value_size,
        scale=float(scoring.scale),
        before=-1 if before is None else int(before),
        after=-1 if after is None else int(after),
        cap=float(scoring.cap),
        first_distance=int(scoring.first_distance),
        relative_keys=keys,
        relative_bias=bias,
        max_steps=(query.builder.max_steps or 0) if scoring.band == CAUSAL else 0,
    )
    masks = [] if key_mask is None else [key_mask.as_sequence()]
    return query.changed(attention, (heads, value_size), key, value, *masks)
