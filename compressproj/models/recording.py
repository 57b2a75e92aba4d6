"""Watches what each layer of a model is given and gives back, and which layer raises an error."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat.tracking import patched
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


def one_line(error: BaseException) -> str:
    """`error` for a message, without the errors in which Keras wraps it for enclosing layers."""
    while error.__suppress_context__ and error.__context__ and not error.__cause__:
        error = error.__context__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


@contextlib.contextmanager
def replacing_calls(model: Layer, wrappers: Mapping[int, Callable[..., Nest]]) -> Iterator[None]:
    """`wrappers` are by a layer's `id`. Each gets that layer's `call`, then its arguments."""
    with contextlib.ExitStack() as stack:
        for layer in tree.layers(model):
            if id(layer) in wrappers:
                wrapped = functools.partial(wrappers[id(layer)], layer.call)
                stack.enter_context(patched(layer, "call", functools.wraps(layer.call)(wrapped)))
        yield


def refusing_short_inputs(model: Layer) -> contextlib.AbstractContextManager[None]:
    """Makes a convolution raise `ValueError` on an input that is shorter than its kernel.

    Where the output should be empty, oneDNN gives stray memory with the input's sizes.
    """

    def checked(layer: Layer, call: Callable[..., Nest], /, *args: Nest, **named: Nest) -> Nest:
        y, taps = call(*args, **named), layer.kernel_size
        if not (args and isinstance(args[0], tf.Tensor) and isinstance(y, tf.Tensor)):
            return y
        first = -len(taps) - (layer.data_format == "channels_last")
        given, made = (tuple(each.shape[first:][: len(taps)]) for each in (args[0], y))
        lost = np.subtract(taps, 1) * layer.dilation_rate
        if given == made and None not in given and (lost >= given).any():
            raise ValueError(f"An input of {given} is too short for a kernel of {taps}.")
        return y

    wrappers = {
        id(layer): functools.partial(checked, layer)
        for layer in tree.layers(model)
        if isinstance(getattr(layer, "kernel_size", None), tuple)
        and all(hasattr(layer, name) for name in ("padding", "dilation_rate", "data_format"))
        and layer.padding == "valid"
    }
    return replacing_calls(model, wrappers)


@contextlib.contextmanager
def watching(model: Layer, watch: Callable[..., Nest] | None = None) -> Iterator[None]:
    """An error inside becomes a `CallError`, which names the innermost layer that raised it.

    Any `watch(layer, call, *arguments)` stands in for the `call` of each layer.
    """
    failures: list[CallError] = []

    def guarded(layer: Layer, call: Callable[..., Nest], /, *args: Nest, **named: Nest) -> Nest:
        try:
            return watch(layer, call, *args, **named) if watch else call(*args, **named)
        except Exception as error:
            failures.append(CallError(layer, error))
            raise

    wrappers = {id(layer): functools.partial(guarded, layer) for _, layer in tree.walk(model)}
    try:
        with replacing_calls(model, wrappers):
            yield
    except Exception as error:
        raise (failures[0] if failures else CallError(model, error)) from None


@contextlib.contextmanager
def calls(model: Layer) -> Iterator[list[Call]]:
    """Yields a list that gathers the layers' eager calls as they end. Raises `CallError`."""
    made: list[Call] = []

    def watch(layer: Layer, call: Callable[..., Nest], *positional: Nest, **named: Nest) -> Nest:
        outputs = call(*positional, **named)
        if tf.executing_eagerly():
            made.append(Call(layer, (positional, named), outputs))
        return outputs

    with watching(model, watch):
        yield made
