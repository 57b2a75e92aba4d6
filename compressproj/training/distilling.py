"""Distillation: a model learns to give another's outputs and hidden states."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.models import checking, recording, symbolic, tree
from compressproj.models.nests import Nest
from compressproj.training import distances

HIDDEN = 0.1  # the weight of the hidden states, against 1 for the outputs
_MOST_ROWS = 1024  # So many of a batch's hidden states are compared.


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

    def __init__(self, model: Layer, kinds: Sequence[distances.Kind], hidden: float) -> None:
        if not isinstance(hidden, int | float) or not 0 <= hidden < float("inf"):
            raise ValueError(f"hidden must be a number from 0 up, got {hidden!r}.")
        self.model, self.kinds, self._hidden = model, kinds, hidden
        names = {path: tree.matrices(layer) for path, layer in tree.walk(model)}
        recurrent = [path for path, own in names.items() if "recurrent_kernel" in own]
        others = [path for path, own in names.items() if "kernel" in own][:-1]
        self._paths = set(recurrent or others) if hidden else set()

    @classmethod
    def of(
        cls, model: Layer, sample: Nest = None, *, hidden: float = HIDDEN, logits: bool = False
    ) -> "Teacher":
        """With `logits`, the outputs are taken for those unless they are probabilities."""
        answer = checking.Answer.of(model) or checking.Answer.of(model, sample)
        kinds = distances.kinds(model, answer.outputs) if answer else []
        return cls(model, ["logits" if logits and k == "values" else k for k in kinds], hidden)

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

    def loss(self, inputs: Nest, student: Seen) -> tf.Tensor:
        """For what a student gave on those `inputs`."""
        with self.watching(self.model) as own:
            expected = distances.floats(self.model(inputs, training=False))
        found = distances.floats(student.outputs)
        if [y.shape[-1] for y in found] != [y.shape[-1] for y in expected] or not found:
            raise ValueError(
                f"The student's outputs {[y.shape for y in found]} are not the teacher's "
                f"{[y.shape for y in expected]}; give two models for the same task."
            )
        kinds: Sequence[distances.Kind] = self.kinds or ["values"] * len(found)
        total = tf.add_n(list(map(distances.distance, kinds, found, map(_constant, expected))))
        pairs = [
            pair
            for path, states in student.states.items()
            for pair in zip(states, own.states.get(path, ()), strict=False)
        ]
        if pairs:
            total += self._hidden * tf.add_n([_unexplained(*pair) for pair in pairs]) / len(pairs)
        return total


class Distillation(keras.Model):
    """This Keras model trains a student to give the outputs and hidden states of a teacher.

    Compile it with an optimizer, and `fit` it on inputs alone. Training changes `student` in place,
    and never changes `teacher`. Calling the model gives the student's outputs.

    The loss on the outputs is the Kullback-Leibler divergence if they are the probabilities of
    classes, or if the teacher was compiled with a categorical loss that has `from_logits=True`.
    Otherwise it is their squared error, relative to the teacher's mean square. To learn from
    targets too, give `compile` a loss, which is added, and give `fit` the targets.

    The hidden states are the outputs of the teacher's recurrent layers or, if it has none, of all
    its layers with a kernel but the last. Each is compared with the output of the student's layer
    of the same name, through a fitted linear map if their widths differ.

    Args:
        student: The built model to train, such as a result of `cp.compress` or `cp.narrow`.
        teacher: The built model to learn from, with the same inputs and shapes of outputs.
        hidden: The weight of the hidden states' relative squared error, against 1 for the outputs.

    Raises:
        ValueError: If a model is not built, or `hidden` is negative. `fit` raises it if the two
            models' outputs differ in width, or if it is given targets but `compile` had no loss.

    Examples:
        >>> teacher = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
        >>> student = cp.compress(teacher, cp.LowRank(2))
        >>> distillation = cp.Distillation(student, teacher)
        >>> distillation.compile("sgd")
        >>> _ = distillation.fit(np.ones((4, 8), "float32"), verbose=0)  # This trains `student`.
    """

    def __init__(self, student: Layer, teacher: Layer, *, hidden: float = HIDDEN) -> None:
        tree.check_model(student, "student")
        tree.check_model(teacher, "teacher")
        super().__init__(name="distillation")
        self.student, self.built = student, True
        self._teacher = Teacher.of(teacher, hidden=hidden)  # Keras does not track what that holds.

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        with self._teacher.watching(self.student) as seen:
            outputs = self.student(inputs, training=training)
        self.add_loss(self._teacher.loss(inputs, seen))
        return outputs

    def compute_loss(self, x: Nest = None, y: Nest = None, *others: Any, **named: Any) -> tf.Tensor:
        if y is not None and self.loss is None:
            raise ValueError("fit was given targets; compile with a loss, or give inputs alone.")
        return super().compute_loss(x, y, *others, **named)


def _constant(y: tf.Tensor) -> tf.Tensor:
    return symbolic.with_mask(tf.stop_gradient(y), symbolic.mask_of(y))


def _unexplained(found: tf.Tensor, expected: tf.Tensor) -> tf.Tensor:
    """The share of the teacher's state that no linear map of the student's gives.

    The two may have other widths. The map is fitted anew to each batch, and so is no variable.
    """
    x, y = (distances.real_rows(state, symbolic.mask_of(expected)) for state in (found, expected))
    stride = tf.shape(x)[0] // _MOST_ROWS + 1
    x, y = x[::stride], tf.stop_gradient(y[::stride])
    width = tf.shape(x)[1]  # Keras' own recurrent layers do not always declare it.

    def fitted() -> tf.Tensor:
        gram = tf.matmul(x, x, transpose_a=True)
        ridge = (1e-3 * tf.reduce_mean(tf.linalg.diag_part(gram)) + 1e-12) * tf.eye(width)
        return tf.linalg.solve(gram + ridge, tf.matmul(x, y, transpose_a=True))

    mapping = tf.stop_gradient(tf.cond(width == tf.shape(y)[1], lambda: tf.eye(width), fitted))
    return tf.math.divide_no_nan(tf.nn.l2_loss(x @ mapping - y), tf.nn.l2_loss(y))
