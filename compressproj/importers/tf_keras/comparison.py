"""Runs a tf_keras model and its conversion on one tiny batch, and names the layer that differs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import context

from compressproj.compat import tracing
from compressproj.importers.tf_keras import weights
from compressproj.importers.tf_keras.graph import Migration, input_specs
from compressproj.importers.tf_keras.old import (
    OldLayer,
    OldModel,
    Refusal,
    all_layers,
    is_a,
    is_graph,
    patched,
    unwrapped,
)
from compressproj.importers.tf_keras.tensors import Concrete, Nest
from compressproj.models import batches, comparing, equivalence, isolation, recording, samples, tree

_REMEDY = (
    "Replace that layer, or pass a Keras 3 class that computes the same in custom_objects; "
    "check=False skips this test."
)


def check(old: OldModel, new: keras.Model, migration: Migration, sample: Any) -> None:
    """Raises `ValueError` if `new`, a copy of `migration.model`, computes something else."""
    # An op that has a seed counts its draws, under that seed and the global one.
    with patched(context.context(), "_seed", 0x5EED):
        if (answer := _answer(old, batches.first(new, sample))) is not None:
            _compare(old, new, migration, *answer)


def _compare(
    old: OldModel,
    new: keras.Model,
    migration: Migration,
    inputs: Nest[Concrete],
    expected: Nest[Concrete],
) -> None:
    try:
        with recording.watching(new):
            found = isolation.run(new, inputs)
    except recording.CallError as error:
        raise _refusal(*equivalence.first_failure(new, error)) from None
    tolerance = comparing.tolerance(tree.layers(new))
    if (off := comparing.deviation(found, expected, masks=True)) <= tolerance:
        return
    if comparing.deviation(_run(old, inputs, seed=2), expected, masks=True) > tolerance:
        return  # The old model disagrees with itself, so it draws random numbers.
    unsteady = equivalence.Answer(new, (), inputs, found).deviation(expected) is None
    if not (unsteady and comparing.is_finite(found)):
        name = _first_difference(old, new, migration, inputs, tolerance)
        raise _refusal(name, comparing.describe(off))


def _refusal(layer: str, cause: str) -> Refusal:
    return Refusal(f"Cannot convert the layer {layer!r}: once converted, {cause}. {_REMEDY}")


def _answer(old: OldModel, batch: Any) -> tuple[Nest[Concrete], Nest[Concrete]] | None:
    """Returns the first batch on which `old` runs and stays finite, with its outputs."""
    if not tf.executing_eagerly():
        return None
    specs = input_specs(old)
    given = () if batch is None else samples.few_then_all(batch)
    for tried in (given, samples.seeded(specs, all_layers(old))):
        for inputs in tried:
            with contextlib.suppress(Exception):  # An error means that the batch does not fit.
                outputs = _run(old, inputs)
                if comparing.is_finite(outputs):
                    return inputs, outputs
    return None


def _run(old: OldModel, inputs: Nest[Concrete], seed: int = 1) -> Nest[Concrete]:
    # tf_keras attaches masks to the tensors that it is given, so it is given copies.
    own = tf.nest.map_structure(tf.identity, inputs)
    with _without_effect(old, seed):
        return old(own, training=False)


@contextlib.contextmanager
def _without_effect(model: OldModel, seed: int) -> Iterator[None]:
    """Seeds the random draws of `model`, and afterwards undoes all that a call has changed.

    Even in inference, tfmot masks the weights, states move on, and dropout may be asked for.
    """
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
        stack.enter_context(isolation.preserved())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        tracing.reseed_operations(seed)
        for each in randomness:
            stack.enter_context(patched(each, "_seed", each._seed))
        for layer in fixed:
            stack.enter_context(patched(layer, "_has_explicit_input_shape", True))
        for cell in (layer for layer in layers if is_a(layer, "DropoutRNNCellMixin")):
            for name in ("_dropout_mask_cache", "_recurrent_dropout_mask_cache"):
                cache = getattr(cell, name)  # A ConvLSTM never empties this cache.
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
    old: OldModel,
    new: keras.Model,
    migration: Migration,
    inputs: Nest[Concrete],
    tolerance: float,
) -> str:
    """Names the first old layer whose result no call of the new layer in its place reproduces."""
    found: dict[str, list[Nest[Concrete]]] = {}
    with recording.calls(new) as calls:
        isolation.run(new, inputs)
    for call in calls:
        found.setdefault(call.layer.name, []).append(call.outputs)
    results: list[tuple[OldLayer, Nest[Concrete]]] = []

    def watch(
        layer: OldLayer, call: Callable[..., Nest[Concrete]], *positional: Any, **named: Any
    ) -> Nest[Concrete]:
        results.append((layer, outputs := call(*positional, **named)))
        return outputs

    with contextlib.ExitStack() as stack:
        for layer in (each for each in all_layers(old) if id(each) in migration.ends):
            watcher = functools.wraps(layer.call)(functools.partial(watch, layer, layer.call))
            stack.enter_context(patched(layer, "call", watcher))
        _run(old, inputs)
    for layer, outputs in results:
        candidates = [y for name in migration.ends[id(layer)] for y in found.get(name, [])]
        expected = tf.nest.flatten(outputs)
        if candidates and not any(_agree(y, expected, tolerance) for y in candidates):
            return unwrapped(layer).name
    return old.name


def _agree(found: Nest[Concrete], expected: list[Concrete], tolerance: float) -> bool:
    """Compares as many results as `found` has.

    An adapter that follows a recurrent layer gives only the first of that layer's results.
    """
    flat = tf.nest.flatten(found)
    return comparing.deviation(flat, expected[: len(flat)], masks=True) <= tolerance
