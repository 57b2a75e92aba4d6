"""Nests: one leaf, or lists, tuples and dicts of them to any depth."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import keras

# The leaves are tensors, unless a name says otherwise. Only the model knows how they are nested.
Nest: TypeAlias = Any

T = TypeVar("T")


def leaves(nest: Nest, kind: type[T]) -> list[T]:
    """The leaves that are a `kind`."""
    return [leaf for leaf in keras.tree.flatten(nest) if isinstance(leaf, kind)]


def filled(nest: Nest, is_place: Callable[[object], bool], values: Iterable[object]) -> Nest:
    """A copy of `nest`, with the next of `values` for each leaf that `is_place`."""
    supply = iter(values)
    flat = [next(supply) if is_place(leaf) else leaf for leaf in keras.tree.flatten(nest)]
    return keras.tree.pack_sequence_as(nest, flat)
