"""Watches what each layer of a model is given, and gives back, in one eager run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.models import tree


class Call(NamedTuple):
    layer: Layer
    arguments: tuple[tuple[Nest, ...], dict[str, Nest]]
    outputs: Nest

    def tensors(self) -> list[tf.Tensor]:
        return [leaf for leaf in keras.tree.flatten(self.arguments) if tf.is_tensor(leaf)]

    def repeat(self, tensors: list[tf.Tensor]) -> Nest:
        """The same call, on other tensors."""
        positional, named = nests.filled(self.arguments, tf.is_tensor, tensors)
        return self.layer(*positional, **named)


class CallError(Exception):
    """`layer` is the innermost one of a run that raised, and `cause` is what it raised."""

    def __init__(self, layer: keras.Operation, cause: Exception) -> None:
        super().__init__(f"{layer.name}: {cause}")
        self.layer, self.cause = layer, cause


@contextlib.contextmanager
def replacing_calls(model: Layer, wrappers: Mapping[int, Callable[..., Nest]]) -> Iterator[None]:
    """`wrappers` are by a layer's `id`. Each gets that layer's `call`, then its arguments."""
    layers = [layer for layer in tracking.all_layers(model) if id(layer) in wrappers]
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
    model: Layer,
    run: Callable[[], object],
    on_error: Callable[[Layer, Exception], None] | None = None,
) -> list[Call]:
    """The calls that `run` makes, in the order in which they end."""
    calls: list[Call] = []

    def watch(layer: Layer, call: Callable[..., Nest], *positional: Nest, **named: Nest) -> Nest:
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


def record_run(model: Layer, run: Callable[[], Nest]) -> tuple[Nest, list[Call]]:
    """What `run` gives, and the calls that it makes. Raises `CallError` if it fails."""
    results: list[Nest] = []
    failures: list[CallError] = []
    try:
        calls = record(
            model,
            lambda: results.append(run()),
            lambda layer, error: failures.append(CallError(layer, error)),
        )
    except Exception as error:
        raise (failures[0] if failures else CallError(model, error)) from None
    return results[0], calls
