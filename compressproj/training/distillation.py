"""Distillation: a model learns to give another's outputs and hidden states."""

import contextlib
import contextvars
import inspect
import os
from collections.abc import Callable
from typing import Any

import h5py
import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.core.nests import Nest
from compressproj.models import copying, equivalence, isolation, tree
from compressproj.training import heads
from compressproj.training.teacher import HIDDEN, Teacher

_OPTIMIZER = "distillation_optimizer"  # a group in a file of the student's weights
_WEIGHTS = "sample_weight_without_targets"

_sample_weight = contextvars.ContextVar[Nest]("sample_weight", default=None)


class Distillation(keras.Model):
    """This Keras model trains a student to give the outputs and hidden states of a teacher.

    Compile it with an optimizer, and `fit` it on inputs alone, with any `sample_weight`. Training
    changes `student` in place, and never changes `teacher`, so layers that the two share are not
    trained. Calling the model gives the student's outputs. Saving it, as `ModelCheckpoint` does,
    saves the student.

    If either model gives probabilities (by a softmax, a log-softmax or a sigmoid), or was compiled
    with a loss that has `from_logits=True`, the loss on the outputs is the Kullback-Leibler
    divergence. The other model may give logits. Otherwise the loss is the outputs' squared error,
    relative to the teacher's mean square. To learn from targets too, give `compile` a loss, which
    is added, and give `fit` the targets.

    The hidden states are the outputs of the teacher's recurrent layers or, if it has none, of all
    its layers with a kernel but the last. Each is compared with the output of the student's layer
    of the same name, through a fitted linear map if their widths differ.

    Args:
        student: The built model to train, such as a result of `cp.compress` or `cp.narrow`.
        teacher: The built model to learn from, with the same inputs and the same task.
        hidden: The weight of the hidden states' relative squared error, against 1 for the outputs.

    Raises:
        ValueError: If a model is not built, `hidden` is negative, all that the student could learn
            is the teacher's too, or the two models' outputs cannot be compared. `fit` raises it if
            it is given targets but `compile` had no loss.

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
        self._teacher = Teacher(teacher, [], hidden)  # Keras does not track the model in it.
        self._given = lambda: student  # A function hides layers of the teacher from Keras too.
        self.student, self.built = _apart(student, teacher), True
        self.supports_jit = all(layer.supports_jit for layer in tree.layers(teacher))
        self._pair_heads(equivalence.Answer.of(teacher) or equivalence.Answer.of(student))

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        teacher = self._teacher
        if not teacher.kinds:  # No batch could be made up before the shapes were known.
            specs = keras.tree.map_structure(tf.TensorSpec.from_tensor, inputs)
            with tf.init_scope():
                self._pair_heads(equivalence.Answer.of(teacher.model, specs=specs))
        is_fresh = [tf.reduce_all(state == 0) for state in isolation.carried(self.student)]
        teacher.restart_if(tf.reduce_all(is_fresh))
        with teacher.watching(self.student) as seen:
            outputs = self.student(inputs, training=training)
        self.add_loss(teacher.loss(inputs, seen, _sample_weight.get()))
        return outputs

    def fit(self, *positional: Any, **named: Any) -> keras.callbacks.History:
        return _keeping_weights(super().fit, *positional, **named)

    def evaluate(self, *positional: Any, **named: Any) -> Any:
        return _keeping_weights(super().evaluate, *positional, **named)

    def train_step(self, data: Nest) -> Nest:
        return _weighted(super().train_step, data)

    def test_step(self, data: Nest) -> Nest:
        return _weighted(super().test_step, data)

    def compute_loss(self, x: Nest = None, y: Nest = None, *others: Any, **named: Any) -> tf.Tensor:
        if y is not None and self.loss is None:
            raise ValueError("fit was given targets; compile with a loss, or give inputs alone.")
        return super().compute_loss(x, y, *others, **named)

    def save(self, filepath: str | os.PathLike[str], overwrite: bool = True, **named: Any) -> None:
        keras.saving.save_model(self._given(), filepath, overwrite, **named)

    def save_weights(
        self, filepath: str | os.PathLike[str], overwrite: bool = True, **named: Any
    ) -> None:
        # The student can load the file too. BackupAndRestore needs the optimizer in it.
        is_new = overwrite or not os.path.exists(filepath)
        keras.saving.save_weights(self.student, filepath, overwrite, **named)
        if is_new and h5py.is_hdf5(filepath):
            with h5py.File(filepath, "a") as file:
                group = file.create_group(_OPTIMIZER)
                if getattr(self, "optimizer", None):
                    self.optimizer.save_own_variables(group)

    def load_weights(self, filepath: str | os.PathLike[str], *others: Any, **named: Any) -> None:
        with h5py.File(filepath) if h5py.is_hdf5(filepath) else contextlib.nullcontext({}) as file:
            if "vars" in file and file["vars"].attrs.get("name") == self.name:
                super().load_weights(filepath, *others, **named)  # The file is of a whole one.
                return
            keras.saving.load_weights(self.student, filepath, *others, **named)
            optimizer = getattr(self, "optimizer", None)
            if optimizer and len(file.get(_OPTIMIZER, ())) == len(optimizer.variables):
                optimizer.load_own_variables(file[_OPTIMIZER])

    def _pair_heads(self, answer: equivalence.Answer | None) -> None:
        if answer is None:
            return
        teacher = self._teacher
        ours, theirs = (heads.of(model, answer.inputs) for model in (self._given(), teacher.model))
        pairs = list(map(heads.paired, ours, theirs)) if len(ours) == len(theirs) else []
        teacher.student_kinds, teacher.kinds = [p[0] for p in pairs], [p[1] for p in pairs]


def _keeping_weights(method: Callable[..., Any], *positional: Any, **named: Any) -> Any:
    """Calls `fit` or `evaluate`, with any sample weights that lack targets given as the targets.

    Keras would drop such weights. `_weighted` takes them out again.
    """

    def packed(x: Nest, y: Nest, weights: Nest) -> tuple[Nest, Nest, Nest]:
        if y is None and weights is not None:
            return x, {_WEIGHTS: weights}, None
        return x, y, weights

    bound, names = inspect.signature(method).bind(*positional, **named), ("x", "y", "sample_weight")
    given = bound.arguments
    given.update(zip(names, packed(*map(given.get, names)), strict=True))
    if isinstance(held_out := given.get("validation_data"), tuple | list) and len(held_out) == 3:
        given["validation_data"] = packed(*held_out)
    return method(*bound.args, **bound.kwargs)


def _weighted(step: Callable[[Nest], Nest], data: Nest) -> Nest:
    """Runs a step so that `call` can read the sample weights, which Keras does not hand it."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    if isinstance(y, dict) and _WEIGHTS in y:
        weights, y = y[_WEIGHTS], None
    token = _sample_weight.set(weights)
    try:
        return step((x, y, weights))
    finally:
        _sample_weight.reset(token)


def _apart(student: Layer, teacher: Layer) -> Layer:
    """The student as it is trained: what it shares with the teacher is a frozen copy instead."""
    theirs = {id(part) for part in (*tree.layers(teacher), *teacher.variables)}
    copies: dict[int, Layer | keras.Variable] = {
        id(layer): copying.replaced(layer, {})
        for layer in tree.layers(student)
        if id(layer) in theirs and layer.variables
    }
    copies |= {id(v): tracking.copy_variable(v) for v in student.variables if id(v) in theirs}
    if not copies:
        return student
    if all(id(variable) in theirs for variable in student.trainable_variables):
        raise ValueError(
            "All of the student's trainable weights are the teacher's too, which must not change; "
            "give a copy, such as a result of cp.compress or cp.narrow."
        )
    for copy in copies.values():
        copy.trainable = False
    return copying.replaced(student, copies, share=True)
