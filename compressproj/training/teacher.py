"""The loss of distillation: how far a student's outputs and hidden states are from a teacher's."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import symbolic
from compressproj.core.nests import Nest
from compressproj.models import equivalence, isolation, recording, tree
from compressproj.training import distances, heads
from compressproj.training.distances import Kind

HIDDEN = 0.1  # the weight of the hidden states, against 1 for the outputs
_MOST_ROWS = 1024  # At most this many rows of a batch's hidden states are compared.


@dataclasses.dataclass
class Seen:
    """What a model gave in one run. `states` has, by path, a layer's first output in each call."""

    states: dict[str, list[tf.Tensor]] = dataclasses.field(default_factory=dict)
    outputs: Nest = None  # those of the call that ended last, be that the model's or a layer's


class Teacher:
    """A model to learn from, which never changes. `kinds` are those of its outputs.

    Hidden states are the outputs of its recurrent layers, or if it has none, of its layers with
    matrices. They are compared with those of the student's layers of the same names.
    """

    def __init__(self, model: Layer, kinds: Sequence[Kind], hidden: float) -> None:
        if not isinstance(hidden, int | float) or not 0 <= hidden < float("inf"):
            raise ValueError(f"hidden must be a number from 0 up, got {hidden!r}.")
        self.model, self.kinds, self._hidden = model, kinds, hidden
        self.student_kinds = kinds
        names = {path: tree.matrices(layer) for path, layer in tree.walk(model)}
        recurrent = [path for path, own in names.items() if "recurrent_kernel" in own]
        others = [path for path, own in names.items() if "kernel" in own][:-1]
        self._paths = set(recurrent or others) if hidden else set()
        self._carried = [(own, tf.Variable(own.numpy(), False)) for own in isolation.carried(model)]

    @classmethod
    def of(
        cls, model: Layer, sample: Nest = None, *, hidden: float = HIDDEN, logits: bool = False
    ) -> "Teacher":
        """Finds the outputs' kinds by a run. With `logits`, plain values count as logits."""
        answer = equivalence.Answer.of(model) or equivalence.Answer.of(model, sample)
        kinds = heads.kinds(model, answer.outputs) if answer else []
        return cls(model, ["logits" if logits and k == "values" else k for k in kinds], hidden)

    def restart_if(self, is_due: tf.Tensor) -> None:
        """Clears the copy of a stateful teacher's state, on which the teacher runs."""
        for _, carried in self._carried:
            carried.assign(tf.where(is_due, tf.zeros_like(carried), carried))

    @contextlib.contextmanager
    def watching(self, model: Layer) -> Iterator[Seen]:
        """Gathers what `model` gives while it is run, whole or layer by layer."""
        seen, graph = Seen(), tf.compat.v1.get_default_graph()

        def watch(path: str, call: Callable[..., Nest], *positional: Nest, **named: Nest) -> Nest:
            outputs = call(*positional, **named)
            if tf.compat.v1.get_default_graph() is graph:  # Nothing can leave an inner loop.
                seen.outputs = outputs
                if path in self._paths:
                    seen.states.setdefault(path, []).append(keras.tree.flatten(outputs)[0])
            return outputs

        watchers = {id(layer): functools.partial(watch, path) for path, layer in tree.walk(model)}
        with recording.replacing_calls(model, watchers):
            yield seen

    def loss(self, inputs: Nest, student: Seen, sample_weight: Nest = None) -> tf.Tensor:
        """The distance between what a student gave on those `inputs` and what the teacher does."""
        own = self._run(inputs)
        found, expected = distances.floats(student.outputs), distances.floats(own.outputs)
        values: list[Kind] = ["values"] * len(expected)
        kinds = list(zip(self.student_kinds or values, self.kinds or values, strict=True))
        if (
            not found
            or len(found) != len(expected)
            or not all(map(_shapes_agree, kinds, found, expected))
        ):
            raise ValueError(
                f"The student's outputs {[y.shape for y in found]} are not the teacher's "
                f"{[y.shape for y in expected]}; give two models for the same task."
            )
        weights = distances.for_each(self.model, own.outputs, sample_weight)
        total = tf.add_n(list(map(distances.distance, kinds, found, expected, weights)))
        errors = [
            _unexplained(ours, theirs, [each for each in weights if each is not None])
            for path, states in student.states.items()
            for ours, theirs in zip(states, own.states.get(path, ()), strict=False)
            if ours.shape.rank > 1 and ours.shape[:-1].is_compatible_with(theirs.shape[:-1])
        ]
        return total + self._hidden * tf.add_n(errors) / len(errors) if errors else total

    def _run(self, inputs: Nest) -> Seen:
        """Runs the teacher in a stateless scope, so that no state, seed or statistic changes."""
        with self.watching(self.model) as seen, keras.StatelessScope(self._carried) as scope:
            seen.outputs = self.model(inputs, training=False)
        for own, carried in self._carried:
            carried.assign(scope.get_current_value(own))
        return seen


def _shapes_agree(kinds: tuple[Kind, Kind], found: tf.Tensor, expected: tf.Tensor) -> bool:
    ours, theirs = found.shape, expected.shape
    if kinds[0].startswith("binary") != kinds[1].startswith("binary"):
        ours, theirs = ours[:-1], theirs[:-1]  # One yes or no stands against two classes.
    return bool(ours.is_compatible_with(theirs))


def _unexplained(found: tf.Tensor, expected: tf.Tensor, weights: list[tf.Tensor]) -> tf.Tensor:
    """The share of the teacher's state that no linear map of the student's gives.

    The two may have other widths. The map is fitted anew to each batch, and so is no variable.
    """
    stretched = None
    if weights:
        stretched = sum(_stretched(each, expected) for each in weights) / len(weights)
    shares, _ = distances.importance(expected[..., :1], symbolic.mask_of(expected), stretched)
    real, _ = distances.importance(expected[..., :1], symbolic.mask_of(expected), None)
    stride = tf.size(real) // _MOST_ROWS + 1
    x, y, shares, real = (
        tf.reshape(tf.cast(z, tf.float32), [-1, z.shape[-1] or tf.shape(z)[-1]])[::stride]
        for z in (found, tf.stop_gradient(expected), shares, real)
    )
    x, y = (tf.where(shares != 0, z, 0.0) for z in (x, y))
    if x.shape[1] is None or x.shape[1] != y.shape[1]:
        width, other = tf.shape(x)[1], tf.shape(y)[1]  # Keras' own layers need not declare them.
        gram = tf.matmul(x * shares, x, transpose_a=True)
        ridge = (1e-3 * tf.reduce_mean(tf.linalg.diag_part(gram)) + 1e-12) * tf.eye(width)
        fitted = tf.linalg.solve(gram + ridge, tf.matmul(x * shares, y, transpose_a=True))
        x @= tf.stop_gradient(tf.where(width == other, tf.eye(width, other), fitted))
    return distances.relative_error(x, y, shares, tf.reduce_sum(real))


def _stretched(weights: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    """Sample weights for a hidden state. If its steps are not the outputs', all count alike."""
    shape = tf.shape(state)
    weights = tf.reshape(tf.cast(weights, tf.float32), [tf.shape(weights)[0], -1])
    examples, steps = tf.unstack(tf.shape(weights))
    weights = tf.gather(weights, tf.range(shape[0]) // tf.maximum(shape[0] // examples, 1))
    mean = tf.reduce_mean(weights, 1, keepdims=True)
    if state.shape.rank < 3:
        return mean
    return tf.where(steps == shape[1], tf.gather(weights, tf.range(shape[1]) % steps, axis=1), mean)
