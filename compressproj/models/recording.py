"""Watches what each layer of a model is given, and gives back, in one eager run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from compressproj.models import tree
from compressproj.models.internals import Layer


class Call(NamedTuple):
    layer: Layer
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    outputs: Any

    def tensors(self) -> list[tf.Tensor]:
        return [leaf for leaf in keras.tree.flatten(self.arguments) if tf.is_tensor(leaf)]

    def repeat(self, tensors: list[tf.Tensor]) -> Any:
        """The same call, on other tensors."""
        supply = iter(tensors)
        positional, named = keras.tree.map_structure(
            lambda leaf: next(supply) if tf.is_tensor(leaf) else leaf, self.arguments
        )
        return self.layer(*positional, **named)


def record(model: Layer, run: Callable[[], Any]) -> list[Call]:
    """The calls that `run` makes, in the order in which they end."""
    calls: list[Call] = []

    def watched(layer: Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def watch(*positional: Any, **named: Any) -> Any:
            outputs = call(*positional, **named)
            if tf.executing_eagerly():
                calls.append(Call(layer, (positional, named), outputs))
            return outputs

        return watch

    layers = [layer for _, layer in tree.walk(model) if "call" not in vars(layer)]
    for layer in layers:
        vars(layer)["call"] = watched(layer, layer.call)
    try:
        run()
    finally:
        for layer in layers:
            del vars(layer)["call"]
    return calls
