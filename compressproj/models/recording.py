"""Watches what each layer of a model is given, and gives back, in one eager run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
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


@contextlib.contextmanager
def replacing_calls(model: Layer, wrappers: Mapping[int, Callable[..., Any]]) -> Iterator[None]:
    """`wrappers` are by a layer's `id`. Each gets that layer's `call`, then its arguments."""
    layers = [layer for _, layer in tree.walk(model) if id(layer) in wrappers]
    before = [vars(layer).get("call") for layer in layers]
    for layer in layers:
        wrapped = functools.partial(wrappers[id(layer)], layer.call)
        vars(layer)["call"] = functools.wraps(layer.call)(wrapped)
    try:
        yield
    finally:
        for layer, call in zip(layers, before, strict=True):
            del vars(layer)["call"]
            vars(layer).update({"call": call} if call else {})


def record(
    model: Layer, run: Callable[[], Any], on_error: Callable[[Layer, Exception], None] | None = None
) -> list[Call]:
    """The calls that `run` makes, in the order in which they end."""
    calls: list[Call] = []

    def watch(layer: Layer, call: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        try:
            outputs = call(*positional, **named)
        except Exception as error:
            if on_error:
                on_error(layer, error)
            raise
        if tf.executing_eagerly():
            calls.append(Call(layer, (positional, named), outputs))
        return outputs

    watchers = {id(layer): functools.partial(watch, layer) for _, layer in tree.walk(model)}
    with replacing_calls(model, watchers):
        run()
    return calls
