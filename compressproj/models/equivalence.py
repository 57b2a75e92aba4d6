"""Convert, then check: a converted model must compute what its original does.

The check runs both on a tiny batch, and names the first layer that differs. It must never turn
away a valid model. So it is skipped where no input can be made, and it allows any difference that
the original also shows when its seeds move on and its weights change in their last digits.
"""

import collections
import dataclasses
import itertools
import random
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing, tracking
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.layers.weight import Weight
from compressproj.models import batches, comparing, isolation, recording, samples, signatures, tree
from compressproj.models.comparing import Comparison
from compressproj.models.isolation import Assignments
from compressproj.models.recording import CallError, one_line

_LENGTHS_CHECKED = 3


@dataclasses.dataclass(frozen=True)
class Answer:
    """What `model` gives for one batch, with `assignments` in its variables."""

    model: Layer
    assignments: Assignments
    inputs: Nest
    outputs: Nest

    @classmethod
    def of(
        cls, model: Layer, sample: Nest = None, assignments: Assignments = (), specs: Nest = None
    ) -> "Answer | None":
        """The answer to `sample`, or else to seeded inputs. None if the model takes neither.

        With `specs` the batch has just their shapes. Without them, a long sequence is cut short.
        """
        return next(cls._each(model, assignments, _batches(model, sample, specs)), None)

    @classmethod
    def at_several_lengths(
        cls,
        model: Layer,
        sample: Nest,
        specs: Nest,
        assignments: Assignments = (),
        declared: Nest = None,
    ) -> list["Answer"]:
        """The answers to `sample`, and to seeded inputs of `declared` and of other lengths."""
        answers = cls._each(model, assignments, _batches(model, sample, specs, declared))
        return list(itertools.islice(answers, _LENGTHS_CHECKED + (sample is not None)))

    @classmethod
    def _each(
        cls, model: Layer, assignments: Assignments, tried: Iterator[Nest]
    ) -> Iterator["Answer"]:
        """One answer for each shape of an example among the batches `tried`.

        A batch is too short if it leaves a layer with an empty tensor, as a wide convolution may.
        Such a batch serves only if the model has an empty tensor at every length.
        """
        seen, too_short = [], []
        for inputs in tried:
            shapes = [tuple(x.shape[1:]) for x in keras.tree.flatten(inputs) if x is not None]
            if shapes in seen:
                continue
            try:
                with recording.refusing_short_inputs(model), recording.calls(model) as made:
                    outputs = isolation.run(model, inputs, assignments)
            except CallError:  # Any fault here is the batch's.
                continue
            tensors = nests.leaves([(c.arguments, c.outputs) for c in made], tf.Tensor)
            has_empty = any(0 in x.shape for x in tensors)
            del made, tensors  # They would stay in memory while the caller uses the answer.
            if not comparing.is_finite(outputs):
                continue
            if has_empty:
                too_short = [cls(model, assignments, inputs, outputs)]
            else:
                seen.append(shapes)
                yield cls(model, assignments, inputs, outputs)
        if not seen:
            yield from too_short

    def deviation(self, found: Nest, masks: bool = True) -> float | None:
        """How far `found` is from the outputs, or None if rounding and chance explain that."""
        tolerance = comparing.tolerance(tree.layers(self.model))
        off = comparing.deviation(found, self.outputs, masks=masks)
        if off <= tolerance:
            return None
        own = max(self._unsteadiness(sign * tolerance / 100) for sign in (1, -1))
        return None if off <= 10 * own else off

    def _unsteadiness(self, share: float) -> float:
        """How far the outputs move with other seeds, and each weight off by up to `share`."""
        rng, given = np.random.default_rng(0), {id(v): value for v, value in self.assignments}
        assignments = [
            (v, np.asarray(given.get(id(v), v)) * (1 + share * rng.uniform(-1, 1, v.shape)))
            for v in self.model.weights
            if "float" in v.dtype
        ]
        with isolation.isolated(self.model, assignments):
            keras.random.uniform(())  # This moves the generator that has no layer.
            for layer in tree.layers(self.model):
                for generator in tracking.seed_generators(layer):
                    generator.next()
            random.seed(share)
            np.random.seed(int(share > 0))
            tracing.reseed_operations(share)
            moved = signatures.call(self.model, self.inputs)
        return comparing.deviation(moved, self.outputs, masks=True)


def check_copy(
    original: Layer, copy: Layer, sample: Nest, doing: str, assignments: Assignments | None = ()
) -> None:
    """Raises `ValueError`, naming the layer, if `copy` does not compute what `original` does.

    `assignments` are the weights that the original must have for that: those that a structure was
    fitted to. With None no outputs are expected, but the copy must run, on its own weights.
    """
    if (answer := Answer.of(original, sample, assignments or ())) is None:
        return
    with tf.GradientTape() as tape:
        found = _run_or_refuse(copy, answer.inputs, doing)
    if any(isinstance(layer, Weight) for layer in tree.layers(copy)):
        _check_training(original, copy, answer.inputs, doing)
    read = {id(variable) for variable in tape.watched_variables()}
    for path, layer in tree.walk(original):
        if any(id(variable.value) in read for variable in tree.variables(layer)):
            raise ValueError(
                f"Cannot {doing} {path}: the copy still runs the original's layer, which the model "
                "reaches by a global name or a traced graph; reach it through self."
            )
    if assignments is None:
        return
    if (off := answer.deviation(found)) is not None:
        first = comparing.first_difference(_comparisons(answer, copy), masks=True)
        raise _refusal(doing, first or copy.name, comparing.describe(off))


def check_runs(original: Layer, copy: Layer, sample: Nest, doing: str) -> None:
    """Raises `ValueError`, naming the layer, if `copy` fails on what `original` takes."""
    if answer := Answer.of(original) or Answer.of(original, sample):
        _run_or_refuse(copy, answer.inputs, doing)


def first_failure(model: Layer, error: CallError) -> tuple[str, str]:
    """The path of the layer that raised, and the cause for a message."""
    return tree.paths(model)[id(error.layer)], f"it no longer runs ({one_line(error.cause)})"


def _refusal(doing: str, layer: str, cause: str) -> ValueError:
    return ValueError(
        f"Cannot {doing} {layer}: once converted, {cause}. Leave that layer out of the plan or "
        "replace it; check=False skips this test."
    )


def _run_or_refuse(copy: Layer, inputs: Nest, doing: str, training: bool = False) -> Nest:
    try:
        with recording.watching(copy):
            return isolation.run(copy, inputs, training=training)
    except CallError as error:
        raise _refusal(doing, *first_failure(copy, error)) from None


def _check_training(original: Layer, copy: Layer, inputs: Nest, doing: str) -> None:
    """Refuses a layer that assigns to a compressed weight, which it now reads as a tensor."""
    try:
        isolation.run(original, inputs, training=True)
    except Exception:  # The original trains on other inputs than these.
        return
    _run_or_refuse(copy, inputs, doing, training=True)


def _batches(model: Layer, sample: Nest, specs: Nest, declared: Nest = None) -> Iterator[Nest]:
    """The batches to try, in turn: those of the sample, and then seeded ones."""
    if not tf.executing_eagerly():
        return
    if (first := batches.first(model, sample)) is not None:
        for inputs in samples.few_then_all(_runnable(model, first)):
            if specs is None or signatures.fit(inputs, specs):
                yield inputs
    guesses = signatures.guessed_specs(model) if specs is None else [specs]
    layers = tree.layers(model)
    if declared is not None and declared != specs and signatures.fit(declared, specs):
        yield from (x for x in samples.seeded(declared, layers) if signatures.fit(x, specs))
    for guess in guesses:
        yield from samples.seeded(guess, layers, shorten=specs is None)


def _runnable(model: Layer, batch: Nest) -> Nest:
    """Returns `batch`. It may have other sizes than those declared, if the model runs on it."""
    declared = signatures.declared_specs(model)
    pairs = zip(keras.tree.flatten(declared), keras.tree.flatten(batch), strict=False)
    if all(s is None or x is None or s.shape[1:].is_compatible_with(x.shape[1:]) for s, x in pairs):
        return batch
    try:
        isolation.run(model, batch)
    except Exception as error:
        shapes = [tuple(x.shape) for x in keras.tree.flatten(batch) if x is not None]
        raise ValueError(
            f"{model.name!r} does not run on a sample of the shapes {shapes} ({one_line(error)}); "
            f"give one of the shapes {[tuple(s.shape) for s in keras.tree.flatten(declared)]}."
        ) from None
    return batch


def _comparisons(answer: Answer, copy: Layer) -> Iterator[Comparison[str]]:
    """Each call of a layer of `copy`, against the next call of the original's at that path."""
    with recording.calls(answer.model) as expected:
        isolation.run(answer.model, answer.inputs, answer.assignments)
    with recording.calls(copy) as found:
        isolation.run(copy, answer.inputs)
    paths = tree.paths(answer.model) | tree.paths(copy)
    pending = collections.defaultdict(list)
    for call in expected:
        pending[paths[id(call.layer)]].append(call.outputs)
    tolerance = comparing.tolerance(tree.layers(copy))
    for call in found:
        path = paths[id(call.layer)]
        if pending[path]:
            yield Comparison(path, call.outputs, pending[path].pop(0), tolerance)
