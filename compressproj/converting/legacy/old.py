"""Tells what an object of tf_keras or tfmot is, without importing either."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

Old = Any  # an object of tf_keras: a layer, a model, a node or a symbolic tensor


class Refusal(ValueError):
    """A layer that cannot be converted. The message names it."""


def is_stock(cls: Any) -> bool:
    return (getattr(cls, "__module__", None) or "").startswith("tf_keras.")


def is_legacy(value: Any) -> bool:
    return any(map(is_stock, type(value).__mro__))


def is_a(value: Any, *names: str) -> bool:
    """`isinstance`, for the classes of tf_keras with these names."""
    return any(is_stock(cls) and cls.__name__ in names for cls in type(value).__mro__)


def stock_name(old: Old) -> str | None:
    """The stock class that computes what `old` does. A subclass may choose what is pruned."""
    for cls in type(old).__mro__:
        if is_stock(cls):
            return cls.__name__
        inherited = (name for name in vars(cls) if not name.startswith("__") or name == "__call__")
        if any(callable(getattr(cls, n)) and n != "get_prunable_weights" for n in inherited):
            return None
    return None


def is_wrapper(layer: Old) -> bool:
    return any(cls.__name__ == "PruneLowMagnitude" for cls in type(layer).__mro__)


def unwrapped(layer: Old) -> Old:
    return unwrapped(layer.layer) if is_wrapper(layer) else layer


def is_graph(layer: Old) -> bool:
    """Whether it is a Sequential or functional model that knows its inputs."""
    return bool(getattr(layer, "_is_graph_network", False)) and is_stock(type(layer).call)


def all_layers(model: Old) -> list[Old]:
    """With `model` itself, and with the cells and the wrapped layers."""
    return list(model._flatten_layers())


def nodes(model: Old) -> Iterator[Old]:
    """The calls that a graph makes, in the order in which tf_keras makes them."""
    for depth in sorted(model._nodes_by_depth, reverse=True):
        yield from (node for node in model._nodes_by_depth[depth] if not node.is_input)


def has_mask(nest: Any) -> bool:
    return any(getattr(x, "_keras_mask", None) is not None for x in tf.nest.flatten(nest))


def is_symbolic(x: Any) -> bool:
    return is_a(x, "KerasTensor")


def is_ragged(x: Any) -> bool:
    return is_a(x, "RaggedKerasTensor")


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """It goes round `setattr`, by which tf_keras would track the value."""
    held = vars(owner)
    before = {name: held[name]} if name in held else {}
    held[name] = value
    try:
        yield
    finally:
        del held[name]
        held.update(before)
