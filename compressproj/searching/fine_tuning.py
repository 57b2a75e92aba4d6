"""Fine-tunes a copy of a model for a given time."""

import contextlib
import time
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracking
from compressproj.compat.tracing import arrays
from compressproj.converting import compressing
from compressproj.converting.calibration.twin import places
from compressproj.core import deadline
from compressproj.core.theta import Arrays
from compressproj.models import isolation
from compressproj.searching.data import Batch, Data
from compressproj.structures import Clustered, Dense, Structure
from compressproj.structures.matrices import Held
from compressproj.training.teacher import Teacher

_WARM_UP_STEPS = 20
_RATES = (0.0003, 0.001, 0.003, 0.01)
_RECENCY = 5  # The mean of the weights is over about the last fifth of the steps.


class Tuner:
    """Trains a copy of `model` against the `teacher`, or else on the loss of `compiled`.

    The learning rate need not decay, since `tuned` has the mean of the recent weights. A clustered
    matrix trains as a dense one that is rounded to its codebook at each step, so its codes can
    change.
    """

    def __init__(self, model: Layer, data: Data, compiled: Layer, teacher: Teacher | None) -> None:
        self._data, self._teacher = data, teacher
        self._model = compressing.transformed(model, _unclustered)
        self._codebooks = {}  # by the `id` of the dense variable
        for name, (layer, matrix) in places(model).items():
            if isinstance(layer.held(matrix).structure, Clustered):
                w = places(self._model)[name].layer.theta[f"{matrix}/w"]
                self._codebooks[id(w)] = np.sort(layer.held(matrix).theta["codebook"], None)
        if teacher is None:
            tracking.compile_like(self._model, compiled, metrics=False)
        self._variables = self._model.trainable_variables
        self._means = [tf.Variable(variable.numpy()) for variable in self._variables]
        self._optimizer = keras.optimizers.Adam(beta_2=0.99)
        self._optimizer.build(self._variables)
        self._step = tf.function(self._one_step, reduce_retracing=True, autograph=False)
        self._train_once(0.0)  # The tracing is not to count as training.

    def train(self, seconds: float, rate: float) -> None:
        end = time.monotonic() + seconds
        while self._variables and time.monotonic() < end:
            self._train_once(rate)

    def race(self, seconds: float) -> float:
        """Trains with three rates for that long each. Keeps the best, and returns its rate."""
        back, losses, ends = self.snapshot(), {}, {}

        def run(rate: float) -> float:
            back()
            self.train(seconds, rate)
            losses[rate], ends[rate] = self.loss(), self.snapshot()
            return losses[rate]

        lowest, low, high, highest = _RATES
        is_lower_better = run(low) <= run(high)
        run(lowest if is_lower_better else highest)
        best = min(losses, key=losses.__getitem__)
        ends[best]()
        return best

    def tuned(self) -> Layer:
        """A new model with the mean weights, in the structures that were given."""
        with self._averaged():
            return compressing.transformed(self._model, self._clustered)

    def loss(self) -> float:
        """The loss of the mean weights, on the data's fixed batches. NaN becomes infinity."""
        with self._averaged(), self._rounded():
            found = float(np.mean([self._loss(batch, False) for batch in self._data.fixed]))
        return found if np.isfinite(found) else np.inf

    def snapshot(self) -> Callable[[], None]:
        """A function that takes the training back to where it is now."""
        state = [*self._model.variables, *self._means, *self._optimizer.variables]
        return isolation.Snapshot(state).restore

    def _train_once(self, rate: float) -> None:
        deadline.check()
        if self._variables:
            self._step(tuple(next(self._data)), tf.constant(rate, tf.float32))

    def _one_step(self, batch: Batch, rate: tf.Tensor) -> None:
        with self._rounded():
            with tf.GradientTape() as tape:
                loss = self._loss(batch, True)
            gradients = tape.gradient(loss, self._variables, unconnected_gradients="zero")
        deadline.check()  # Tracing takes long for a model of many layers.
        step = tf.cast(self._optimizer.iterations, tf.float32) + 1
        self._optimizer.learning_rate.assign(rate * tf.minimum(step / _WARM_UP_STEPS, 1))
        self._optimizer.apply(_clipped(gradients), self._variables)
        share = tf.minimum(_RECENCY / step, 1)
        for mean, variable in zip(self._means, self._variables, strict=True):
            mean.assign_add((variable.value - mean) * tf.cast(share, mean.dtype))

    def _loss(self, batch: Batch, training: bool) -> tf.Tensor:
        deadline.check()
        inputs, targets, weights = batch
        if self._teacher is None:
            outputs = self._model(inputs, training=training)
            return self._model.compute_loss(inputs, targets, outputs, weights)
        with self._teacher.watching(self._model) as seen:
            self._model(inputs, training=False)  # The teacher has no dropout either.
        return self._teacher.loss(inputs, seen, weights)

    def _averaged(self) -> contextlib.AbstractContextManager[None]:
        return _holding(list(zip(self._variables, self._means, strict=True)))

    def _rounded(self) -> contextlib.AbstractContextManager[None]:
        own = [(w, self._codebooks[id(w)]) for w in self._variables if id(w) in self._codebooks]
        return _holding([(w, tf.gather(entries, _codes(w, entries))) for w, entries in own])

    def _clustered(self, held: Held) -> tuple[Structure, Arrays]:
        entries = self._codebooks.get(id(held.theta.get("w")))
        if entries is None:
            return held.structure, arrays(held.theta)
        codes = _codes(held.theta["w"], entries).numpy().ravel()
        return Clustered(len(entries)), {"codebook": entries[:, None], "codes": codes}


def _unclustered(held: Held) -> tuple[Structure, Arrays]:
    if isinstance(held.structure, Clustered):
        return Dense(), {"w": held.dense()}
    return held.structure, arrays(held.theta)


def _clipped(gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    """The gradients with a norm of at most 1, or zeros for a batch that makes any not finite."""
    in_floats = [tf.cast(tf.convert_to_tensor(gradient), tf.float32) for gradient in gradients]
    clipped, norm = tf.clip_by_global_norm(in_floats, 1.0)
    return [tf.where(tf.math.is_finite(norm), gradient, 0.0) for gradient in clipped]


def _codes(w: keras.Variable, entries: np.ndarray) -> tf.Tensor:
    borders = ((entries[1:] + entries[:-1]) / 2).tolist()
    return tf.raw_ops.Bucketize(input=tf.convert_to_tensor(w), boundaries=borders)


@contextlib.contextmanager
def _holding(values: list[tuple[keras.Variable, tf.Tensor]]) -> Iterator[None]:
    """Inside, each variable holds the value that it is paired with. This works in a trace too."""
    before = isolation.Snapshot(variable for variable, _ in values)
    for variable, value in values:
        variable.assign(value)
    yield
    before.restore()
