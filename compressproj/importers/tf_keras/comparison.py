"""Runs a tf_keras model and its conversion on one tiny batch, and names the layer that differs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from compressproj.compat import keras2, tracing
from compressproj.compat.keras2 import OldLayer, OldModel
from compressproj.importers.tf_keras import weights
from compressproj.importers.tf_keras.graph import Migration, input_specs
from compressproj.importers.tf_keras.layers.tensors import Concrete, Nest
from compressproj.importers.tf_keras.maker import Refusal
from compressproj.models import batches, comparing, equivalence, isolation, recording, samples, tree
from compressproj.models.comparing import Comparison


def check(old: OldModel, new: keras.Model, migration: Migration, sample: Any) -> None:
    """Raises `ValueError` if `new`, a copy of `migration.model`, computes something else."""
    with keras2.other_global_seed():
        if (answer := _answer(old, batches.first(new, sample))) is None:
            return
        inputs, expected = answer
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
            comparisons = _comparisons(old, new, migration, inputs, tolerance)
            name = comparing.first_difference(comparisons, masks=True)
            raise _refusal(name or old.name, comparing.describe(off))


def _refusal(layer: str, cause: str) -> Refusal:
    return Refusal(
        f"Cannot convert the layer {layer!r}: once converted, {cause}. Replace that layer, or pass "
        "a Keras 3 class that computes the same in custom_objects; check=False skips this test."
    )


def _answer(old: OldModel, batch: Any) -> tuple[Nest[Concrete], Nest[Concrete]] | None:
    """Returns the first batch on which `old` runs and stays finite, with its outputs."""
    if not tf.executing_eagerly():
        return None
    specs = input_specs(old)
    given = () if batch is None else samples.few_then_all(batch)
    for tried in (given, samples.seeded(specs, keras2.all_layers(old))):
        for inputs in tried:
            # An error means that the batch does not fit.
            with contextlib.suppress(Exception), recording.refusing_short_inputs(old):
                outputs = _run(old, inputs)
                if comparing.is_finite(outputs):
                    return inputs, outputs
    return None


def _run(old: OldModel, inputs: Nest[Concrete], seed: int = 1) -> Nest[Concrete]:
    """Calls `old` with its random draws seeded, and undoes all that the call has changed.

    Even in inference, tfmot masks the weights, states move on, and dropout may be asked for.
    """
    generators = keras2.generators(old)
    variables = [v for v in old.weights if isinstance(v, tf.Variable)]
    variables += [state for layer in keras2.all_layers(old) for state in weights.states(layer)]
    variables += [generator.state for generator in generators]
    with (
        isolation.preserved(variables),
        keras2.attributes_preserved(old),
        warnings.catch_warnings(action="ignore"),
    ):
        tracing.reseed_operations(seed)
        for generator in generators:
            generator.reset_from_seed(seed)
        # tf_keras attaches masks to the tensors that it is given, so it is given copies.
        return old(tf.nest.map_structure(tf.identity, inputs), training=False)


def _comparisons(
    old: OldModel, new: keras.Model, migration: Migration, inputs: Nest[Concrete], tolerance: float
) -> Iterator[Comparison[str]]:
    """Yields each call of an old layer, against the closest call of the new layers in its place."""
    found: dict[str, list[list[Concrete]]] = {}
    with recording.calls(new) as calls:
        isolation.run(new, inputs)
    for call in calls:
        found.setdefault(call.layer.name, []).append(tf.nest.flatten(call.outputs))
    results: list[tuple[OldLayer, Nest[Concrete]]] = []

    def watch(
        layer: OldLayer, call: Callable[..., Nest[Concrete]], *positional: Any, **named: Any
    ) -> Nest[Concrete]:
        outputs = call(*positional, **named)
        results.append((layer, outputs))
        return outputs

    watched = [layer for layer in keras2.all_layers(old) if id(layer) in migration.ends]
    with recording.replacing_calls(old, {id(lr): functools.partial(watch, lr) for lr in watched}):
        _run(old, inputs)
    for layer, outputs in results:
        expected, name = tf.nest.flatten(outputs), keras2.unwrapped(layer).name
        candidates = [y for end in migration.ends[id(layer)] for y in found.get(end, [])]
        # An adapter that follows a recurrent layer gives only the first of that layer's results.
        pairs = [Comparison(name, y, expected[: len(y)], tolerance) for y in candidates]
        if pairs:
            yield min(pairs, key=lambda c: comparing.deviation(c.found, c.expected, masks=True))
