"""Runs a tf_keras model and its conversion on one tiny batch, and names the layer that differs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from compressproj.backend import tracing
from compressproj.converting.legacy import weights
from compressproj.converting.legacy.graph import Translation, input_specs
from compressproj.converting.legacy.old import (
    Old,
    Refusal,
    all_layers,
    is_a,
    is_graph,
    patched,
    unwrapped,
)
from compressproj.models import checking, comparing, internals, samples
from compressproj.models.internals import Layer

_REMEDY = (
    "Replace that layer, or pass a Keras 3 class that computes the same in custom_objects; "
    "check=False skips this test."
)


def check(old: Old, new: Layer, translation: Translation, sample: Any) -> None:
    """Raises `ValueError` if `new`, a copy of `translation.model`, computes something else."""
    # An op that has a seed counts its draws, under that seed and the global one.
    with patched(context.context(), "_seed", 0x5EED):
        if (answer := _answer(old, sample)) is not None:
            _compare(old, new, translation, *answer)


def _compare(old: Old, new: Layer, translation: Translation, inputs: Any, expected: Any) -> None:
    try:
        found = checking.run(new, inputs)
    except Exception as error:
        path, cause = checking.first_failure(new, inputs, error)
        raise _refusal(path, f"it no longer runs ({cause})") from None
    tolerance = comparing.tolerance(internals.all_layers(new))
    if (off := comparing.deviation(found, expected, masks=True)) <= tolerance:
        return
    if comparing.deviation(_run(old, inputs, seed=2), expected, masks=True) > tolerance:
        return  # It draws random numbers.
    unsteady = checking.Answer(new, (), inputs, found).deviation(expected) is None
    if not (unsteady and comparing.is_finite(found)):
        name = _first_difference(old, new, translation, inputs, tolerance)
        raise _refusal(name, comparing.describe(off))


def _refusal(layer: str, cause: str) -> Refusal:
    return Refusal(f"Cannot convert the layer {layer!r}: once converted, {cause}. {_REMEDY}")


def _answer(old: Old, sample: Any) -> tuple[Any, Any] | None:
    """The first batch that the model takes, with its outputs."""
    if not tf.executing_eagerly():
        return None
    specs = input_specs(old)
    given = () if sample is None else samples.from_sample(_arranged(old, sample, specs), specs)
    for batches in (given, samples.seeded(specs, all_layers(old))):
        for inputs in batches:
            with contextlib.suppress(Exception):  # Any fault here is the batch's.
                outputs = _run(old, inputs)
                if comparing.is_finite(outputs):
                    return inputs, outputs
    return None


def _arranged(old: Old, sample: Any, specs: Any) -> Any:
    """tf_keras also takes a dict by the names of the inputs, or a tuple for a list."""
    if not is_graph(old):
        return sample
    if isinstance(sample, list) and not tf.nest.is_nested(specs) and len(sample) != 1:
        return np.asarray(sample)
    flat = old._flatten_to_reference_inputs(sample)
    return tf.nest.pack_sequence_as(specs, flat) if len(flat) == len(old.inputs) else sample


def _run(old: Old, inputs: Any, seed: int = 1) -> Any:
    # tf_keras hangs masks on the tensors that it is given, so it gets its own.
    own = tf.nest.map_structure(tf.identity, inputs)
    with _without_effect(old, seed):
        return old(own, training=False)


@contextlib.contextmanager
def _without_effect(model: Old, seed: int) -> Iterator[None]:
    """Even in inference, tfmot masks the weights, states move on, and dropout may be asked for."""
    layers = all_layers(model)
    randomness = [lr._random_generator for lr in layers if hasattr(lr, "_random_generator")]
    generators = [getattr(each, "_generator", None) for each in randomness]
    variables = [v for v in model.weights if isinstance(v, tf.Variable)]
    variables += [state for layer in layers for state in weights.states(layer)]
    variables += [generator.state for generator in generators if generator is not None]
    values = [variable.read_value() for variable in variables]
    losses = [list(layer._eager_losses) for layer in layers]
    # A Sequential without an Input would rebuild its graph for this batch.
    fixed = [lr for lr in layers if is_a(lr, "Sequential") and is_graph(lr)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(checking.seeds_kept())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        tracing.reseed_operations(seed)
        for each in randomness:
            stack.enter_context(patched(each, "_seed", each._seed))
        for layer in fixed:
            stack.enter_context(patched(layer, "_has_explicit_input_shape", True))
        for cell in (layer for layer in layers if is_a(layer, "DropoutRNNCellMixin")):
            for name in ("_dropout_mask_cache", "_recurrent_dropout_mask_cache"):
                cache = getattr(cell, name)  # A ConvLSTM never empties it.
                stack.enter_context(patched(cell, name, type(cache)(cache.default_factory)))
        for generator in filter(None, generators):
            generator.reset_from_seed(seed)
        try:
            yield
        finally:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            for layer, kept in zip(layers, losses, strict=True):
                layer._eager_losses = kept


def _first_difference(
    old: Old, new: Layer, translation: Translation, inputs: Any, tolerance: float
) -> str:
    """The first old layer whose first result no call of the layer in its place gives."""
    found: dict[str, list[Any]] = {}
    for _, call in checking.calls(new, inputs):
        found.setdefault(call.layer.name, []).append(call.outputs)
    results: list[tuple[Old, Any]] = []

    def watch(layer: Old, call: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        results.append((layer, outputs := call(*positional, **named)))
        return outputs

    with contextlib.ExitStack() as stack:
        for layer in (each for each in all_layers(old) if id(each) in translation.ends):
            watcher = functools.wraps(layer.call)(functools.partial(watch, layer, layer.call))
            stack.enter_context(patched(layer, "call", watcher))
        _run(old, inputs)
    for layer, outputs in results:
        candidates = [y for name in translation.ends[id(layer)] for y in found.get(name, [])]
        expected = tf.nest.flatten(outputs)
        if candidates and not any(_agree(y, expected, tolerance) for y in candidates):
            return unwrapped(layer).name
    return old.name


def _agree(found: Any, expected: list[Any], tolerance: float) -> bool:
    """A layer that follows a recurrent one gives just the first of that one's results."""
    flat = tf.nest.flatten(found)
    return comparing.deviation(flat, expected[: len(flat)], masks=True) <= tolerance
