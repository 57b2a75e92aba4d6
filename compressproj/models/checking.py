"""Convert, then check: a converted model must compute what its original does.

The check runs both on a tiny batch, and names the first layer that differs. It must never turn
away a valid model. So it is skipped where no input can be made, and it allows any difference that
the original also shows when its seeds move on and its weights change in their last digits.
"""

import contextlib
import dataclasses
import functools
import itertools
import random
import warnings
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing, tracking
from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.layers.weight import Weight
from compressproj.models import batches, comparing, samples, signatures, tree
from compressproj.models.recording import Call, CallError, record, record_run

# Values are what some variables hold during one run.
Values = Sequence[tuple[keras.Variable, tf.Tensor | np.ndarray]]

_LENGTHS_CHECKED = 3


@dataclasses.dataclass(frozen=True)
class Answer:
    """What `model` gives for one batch, with `values` in its variables."""

    model: Layer
    values: Values
    inputs: Nest
    outputs: Nest

    @classmethod
    def of(
        cls, model: Layer, sample: Nest = None, values: Values = (), specs: Nest = None
    ) -> "Answer | None":
        """On `sample`, or else on seeded inputs. None if the model takes none of those.

        With `specs` the batch has just their shapes. Without them, a long sequence is cut short.
        """
        return next(cls._each(model, values, _batches(model, sample, specs)), None)

    @classmethod
    def at_several_lengths(
        cls, model: Layer, sample: Nest, specs: Nest, values: Values = (), declared: Nest = None
    ) -> list["Answer"]:
        """On the sample, and on seeded inputs: of any `declared` specs, and of other lengths."""
        answers = cls._each(model, values, _batches(model, sample, specs, declared))
        return list(itertools.islice(answers, _LENGTHS_CHECKED + (sample is not None)))

    @classmethod
    def _each(cls, model: Layer, values: Values, tried: Iterator[Nest]) -> Iterator["Answer"]:
        """One for each shape of an example. Steps that a layer uses up entirely are too few."""
        seen, hollow = [], []
        for inputs in tried:
            shapes = [tuple(x.shape[1:]) for x in keras.tree.flatten(inputs) if x is not None]
            if shapes in seen:
                continue
            try:
                outputs, made = record_run(model, functools.partial(run, model, inputs, values))
            except CallError:  # Any fault here is the batch's.
                continue
            tensors = nests.leaves([(c.arguments, c.outputs) for c in made], tf.Tensor)
            is_hollow = any(0 in x.shape for x in tensors)
            del made, tensors
            if comparing.is_finite(outputs) and is_hollow:
                hollow = [cls(model, values, inputs, outputs)]
            elif comparing.is_finite(outputs):
                seen.append(shapes)
                yield cls(model, values, inputs, outputs)
        yield from () if seen else hollow  # The model has an empty tensor at every length.

    def deviation(self, found: Nest, masks: bool = True) -> float | None:
        """How far `found` is from the outputs, or None if rounding and chance explain that."""
        tolerance = comparing.tolerance(tracking.all_layers(self.model))
        off = comparing.deviation(found, self.outputs, masks=masks)
        if off <= tolerance:
            return None
        own = max(self._unsteadiness(sign * tolerance / 100) for sign in (1, -1))
        return None if off <= 10 * own else off

    def _unsteadiness(self, share: float) -> float:
        """How far the outputs move with other seeds, and each weight off by up to `share`."""
        rng, given = np.random.default_rng(0), {id(v): value for v, value in self.values}
        values = [
            (v, np.asarray(given.get(id(v), v)) * (1 + share * rng.uniform(-1, 1, v.shape)))
            for v in self.model.weights
            if "float" in v.dtype
        ]
        with without_effect(self.model, values):
            keras.random.uniform(())  # This moves the generator that has no layer.
            for generator in tracking.seed_generators(self.model):
                generator.next()
            random.seed(share)
            np.random.seed(int(share > 0))
            tracing.reseed_operations(share)
            return comparing.deviation(_call(self.model, self.inputs), self.outputs, masks=True)


def check_copy(
    original: Layer, copy: Layer, sample: Nest, doing: str, values: Values | None = ()
) -> None:
    """Raises `ValueError`, naming the layer, if `copy` does not compute what `original` does.

    `values` are the weights that the original must have for that: those that a structure was
    fitted to. With None no outputs are expected, but the copy must run, on its own weights.
    """
    if (answer := Answer.of(original, sample, values or ())) is None:
        return
    with tf.GradientTape() as tape:
        found = _run_or_refuse(copy, answer.inputs, doing)
    if any(isinstance(layer, Weight) for layer in tracking.all_layers(copy)):
        _check_training(original, copy, answer.inputs, doing)
    read = {id(variable) for variable in tape.watched_variables()}
    for path, layer in tree.walk(original):
        if any(id(variable.value) in read for variable in tree.variables(layer)):
            raise ValueError(
                f"Cannot {doing} {path}: the copy still runs the original's layer, which the model "
                "reaches by a global name or a traced graph; reach it through self."
            )
    if values is None:
        return
    if (off := answer.deviation(found)) is not None:
        raise ValueError(refusal(doing, _first_difference(answer, copy), comparing.describe(off)))


def check_runs(original: Layer, copy: Layer, sample: Nest, doing: str) -> None:
    """Raises `ValueError`, naming the layer, if `copy` fails on what `original` takes."""
    if answer := Answer.of(original) or Answer.of(original, sample):
        _run_or_refuse(copy, answer.inputs, doing)


def refusal(doing: str, layer: str, cause: str) -> str:
    return (
        f"Cannot {doing} {layer}: once converted, {cause}. Leave that layer out of the plan or "
        "replace it; check=False skips this test."
    )


def run(model: Layer, inputs: Nest, values: Values = (), training: bool = False) -> Nest:
    """The outputs, without any effect on the model or on the process."""
    with without_effect(model, values):
        return _call(model, inputs, training)


def calls(model: Layer, inputs: Nest, values: Values = ()) -> list[tuple[str, Call]]:
    """What each layer is given and gives in `run`, with its path, in the order of their ends."""
    paths = {id(layer): path for path, layer in tree.walk(model)}
    return [(paths[id(c.layer)], c) for c in record(model, lambda: run(model, inputs, values))]


def first_failure(
    model: Layer, inputs: Nest, error: Exception, training: bool = False
) -> tuple[str, str]:
    """For a `run` that raised `error`: the innermost layer that raises, and its own error."""
    paths = {id(layer): path for path, layer in tree.walk(model)}
    try:
        record_run(model, lambda: run(model, inputs, training=training))
    except CallError as failure:
        return paths[id(failure.layer)], one_line(failure.cause)
    return model.name, one_line(error)


def one_line(error: BaseException) -> str:
    """Keras wraps an error in one for each enclosing layer, with that layer's arguments."""
    while error.__suppress_context__ and error.__context__ and not error.__cause__:
        error = error.__context__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


@contextlib.contextmanager
def seeds_kept() -> Iterator[None]:
    """What is drawn inside does not change what Python, NumPy and TensorFlow draw afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with tracing.own_operation_seeds():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def without_effect(model: Layer, values: Values = ()) -> Iterator[None]:
    """Inside, the model runs eagerly, builds nothing, warns of nothing and keeps its state."""
    held = [value for layer in tracking.all_layers(model) for value in vars(layer).values()]
    foreign = [(v, v.read_value()) for v in held if isinstance(v, tf.Variable) and not v.trainable]
    eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)  # A trace made here would keep `values` for good.
    try:
        with (
            seeds_kept(),
            warnings.catch_warnings(action="ignore"),
            tracking.as_built_for_any_length(model),
            keras.StatelessScope(values),
        ):
            yield
    finally:
        tf.config.run_functions_eagerly(eager)
        for variable, value in foreign:
            variable.assign(value)


def _run_or_refuse(copy: Layer, inputs: Nest, doing: str, training: bool = False) -> Nest:
    try:
        return run(copy, inputs, training=training)
    except Exception as error:
        path, cause = first_failure(copy, inputs, error, training)
        raise ValueError(refusal(doing, path, f"it no longer runs ({cause})")) from None


def _check_training(original: Layer, copy: Layer, inputs: Nest, doing: str) -> None:
    """A layer's own code reads a compressed weight as a tensor, to which it cannot assign."""
    try:
        run(original, inputs, training=True)
    except Exception:  # The original trains on other inputs than these.
        return
    _run_or_refuse(copy, inputs, doing, training=True)


def _call(model: Layer, inputs: Nest, training: bool = False) -> Nest:
    if isinstance(inputs, signatures.Arguments):
        return model(**inputs.by_name, training=training)
    return model(inputs, training=training)


def _batches(model: Layer, sample: Nest, specs: Nest, declared: Nest = None) -> Iterator[Nest]:
    if not tf.executing_eagerly():
        return
    if (first := batches.first(model, sample)) is not None:
        for inputs in samples.few_then_all(_runnable(model, first)):
            if specs is None or signatures.fit(inputs, specs):
                yield inputs
    guesses = signatures.guessed_specs(model) if specs is None else [specs]
    layers = tracking.all_layers(model)
    if declared is not None and declared != specs and signatures.fit(declared, specs):
        yield from (x for x in samples.seeded(declared, layers) if signatures.fit(x, specs))
    for guess in guesses:
        yield from samples.seeded(guess, layers, shorten=specs is None)


def _runnable(model: Layer, batch: Nest) -> Nest:
    """A batch may have other sizes than those declared, if the model runs on it."""
    declared = signatures.declared_specs(model)
    pairs = zip(keras.tree.flatten(declared), keras.tree.flatten(batch), strict=False)
    if all(s is None or x is None or s.shape[1:].is_compatible_with(x.shape[1:]) for s, x in pairs):
        return batch
    try:
        run(model, batch)
    except Exception as error:
        shapes = [tuple(x.shape) for x in keras.tree.flatten(batch) if x is not None]
        raise ValueError(
            f"{model.name!r} does not run on a sample of the shapes {shapes} ({one_line(error)}); "
            f"give one of the shapes {[tuple(s.shape) for s in keras.tree.flatten(declared)]}."
        ) from None
    return batch


def _first_difference(answer: Answer, copy: Layer) -> str:
    tolerance = comparing.tolerance(tracking.all_layers(copy))
    expected: dict[str, list[Call]] = {}
    for path, call in calls(answer.model, answer.inputs, answer.values):
        expected.setdefault(path, []).append(call)
    for path, call in calls(copy, answer.inputs):
        if not expected.get(path):
            continue
        if comparing.deviation(call.outputs, expected[path].pop(0).outputs, masks=True) > tolerance:
            return path
    return copy.name
