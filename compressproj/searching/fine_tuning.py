"""Fine-tunes a copy of a model for a given time."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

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
from compressproj.training.rates import hidden_layers, rates_by_fan_in
from compressproj.training.teacher import Teacher

_WARM_UP_STEPS = 20
_RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03)  # A race starts from the middle two.
MOST_RACED = 4
_RECENCY = 5  # The mean of the weights is over about the last fifth of the steps.
_FRESH_PASSES, _MOST_PERTURBED = 2, 0.75  # over the data; a share of the batches


class _Codebook(NamedTuple):
    entries: np.ndarray  # They rise.
    scales: np.ndarray | None

    @classmethod
    def of(cls, held: Held) -> "_Codebook":
        theta = arrays(held.theta)
        return cls(np.sort(theta["codebook"], None), theta.get("scales"))

    def codes(self, w: keras.Variable) -> tf.Tensor:
        borders = ((self.entries[1:] + self.entries[:-1]) / 2).tolist()
        unscaled = tf.convert_to_tensor(w if self.scales is None else w / self.scales)
        return tf.raw_ops.Bucketize(input=unscaled, boundaries=borders)

    def nearest(self, w: keras.Variable) -> tf.Tensor:
        entries = tf.gather(self.entries, self.codes(w))
        return entries if self.scales is None else entries * self.scales


class Tuner:
    """Trains a copy of `model` against the `teacher`, in turns with the loss of `compiled`.

    The more often the data has been seen, the more batches are perturbed, which only the teacher
    can label. The learning rate need not decay, since `tuned` has the mean of the recent weights. A
    clustered matrix trains as a dense one that is rounded to its codebook at each step, so its
    codes can change.
    """

    def __init__(self, model: Layer, data: Data, teacher: Teacher, compiled: Layer | None) -> None:
        self._data, self._teacher, self._has_loss = data, teacher, compiled is not None
        self._model = compressing.transformed(model, _unclustered)
        self._codebooks = {  # by the `id` of the dense variable
            id(places(self._model)[name].layer.theta[f"{matrix}/w"]): _Codebook.of(held)
            for name, (layer, matrix) in places(model).items()
            if isinstance((held := layer.held(matrix)).structure, Clustered)
        }
        if compiled is not None:
            tracking.compile_like(self._model, compiled, metrics=False)
        self._variables = self._model.trainable_variables
        self._means = [tf.Variable(variable.numpy()) for variable in self._variables]
        self._optimizer = keras.optimizers.Adam(beta_2=0.99)
        rates_by_fan_in(self._optimizer, hidden_layers(self._model))
        self._optimizer.build(self._variables)
        self._step = tf.function(self._one_step, reduce_retracing=True, autograph=False)
        turns = [False, True] if self._has_loss else [True]  # whether the teacher labels a batch
        self._rng, self._turns = np.random.default_rng(0), itertools.cycle(turns)
        for is_taught in turns if self._variables else ():  # Tracing is not to count as training.
            self._step(tuple(next(data)), tf.constant(0.0), is_taught)

    def train(self, seconds: float, rate: float) -> None:
        end = time.monotonic() + seconds
        while self._variables and time.monotonic() < end:
            self._train_once(rate)

    def race(self, seconds: float) -> float:
        """Trains with up to `MOST_RACED` rates for that long each, and keeps the best."""
        back, losses, ends = self.snapshot(), {}, {}

        def run(rate: float) -> float:
            back()
            self.train(seconds, rate)
            losses[rate], ends[rate] = self.loss(), self.snapshot()
            return losses[rate]

        middle = len(_RATES) // 2
        lower, higher = _RATES[:middle][::-1], _RATES[middle:]
        for rate in (lower if run(lower[0]) <= run(higher[0]) else higher)[1:]:
            if run(rate) > min(losses.values()):
                break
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
            found = float(
                np.mean([self._loss(batch, not self._has_loss) for batch in self._data.fixed])
            )
        return found if np.isfinite(found) else np.inf

    def snapshot(self) -> Callable[[], None]:
        """A function that takes the training back to where it is now."""
        state = [*self._model.variables, *self._means, *self._optimizer.variables]
        return isolation.Snapshot(state).restore

    def _train_once(self, rate: float) -> None:
        deadline.check()
        batch, stale = next(self._data), 1 - _FRESH_PASSES / (self._data.passes + 1)
        if self._rng.random() < min(stale, _MOST_PERTURBED):
            batch, is_taught = self._data.perturbed(batch), True
        else:
            is_taught = next(self._turns)
        self._step(tuple(batch), tf.constant(rate, tf.float32), is_taught)

    def _one_step(self, batch: Batch, rate: tf.Tensor, is_taught: bool) -> None:
        with self._rounded():
            with tf.GradientTape() as tape:
                loss = self._loss(batch, is_taught, training=True)
            gradients = tape.gradient(loss, self._variables, unconnected_gradients="zero")
        deadline.check()  # Tracing takes long for a model of many layers.
        step = tf.cast(self._optimizer.iterations, tf.float32) + 1
        self._optimizer.learning_rate.assign(rate * tf.minimum(step / _WARM_UP_STEPS, 1))
        self._optimizer.apply(_normalized(gradients), self._variables)
        share = tf.minimum(_RECENCY / step, 1)
        for mean, variable in zip(self._means, self._variables, strict=True):
            mean.assign_add((variable.value - mean) * tf.cast(share, mean.dtype))

    def _loss(self, batch: Batch, is_taught: bool, training: bool = False) -> tf.Tensor:
        deadline.check()
        inputs, targets, weights = batch
        if not is_taught:
            outputs = self._model(inputs, training=training)
            return self._model.compute_loss(inputs, targets, outputs, weights)
        with self._teacher.watching(self._model) as seen:
            self._model(inputs, training=False)  # The teacher has no dropout either.
        return self._teacher.loss(inputs, seen, weights)

    def _averaged(self) -> contextlib.AbstractContextManager[None]:
        return _holding(list(zip(self._variables, self._means, strict=True)))

    def _rounded(self) -> contextlib.AbstractContextManager[None]:
        own = [(w, self._codebooks[id(w)]) for w in self._variables if id(w) in self._codebooks]
        return _holding([(w, codebook.nearest(w)) for w, codebook in own])

    def _clustered(self, held: Held) -> tuple[Structure, Arrays]:
        codebook = self._codebooks.get(id(held.theta.get("w")))
        if codebook is None:
            return held.structure, arrays(held.theta)
        entries, scales = codebook
        theta = {
            "codebook": entries[:, None],
            "codes": codebook.codes(held.theta["w"]).numpy().ravel(),
        }
        theta |= {} if scales is None else {"scales": scales}
        return Clustered(len(entries), scaled=scales is not None), theta


def _unclustered(held: Held) -> tuple[Structure, Arrays]:
    if isinstance(held.structure, Clustered):
        return Dense(), {"w": held.dense()}
    return held.structure, arrays(held.theta)


def _normalized(gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    """The gradients with a norm of 1, so that two losses count alike, whatever their units.

    A batch that makes any not finite gets zeros.
    """
    in_floats = [tf.cast(tf.convert_to_tensor(gradient), tf.float32) for gradient in gradients]
    norm = tf.linalg.global_norm(in_floats)
    return [tf.where(tf.math.is_finite(norm) & (norm > 0), each / norm, 0.0) for each in in_floats]


@contextlib.contextmanager
def _holding(values: list[tuple[keras.Variable, tf.Tensor]]) -> Iterator[None]:
    """Inside, each variable holds the value that it is paired with. This works in a trace too."""
    before = isolation.Snapshot(variable for variable, _ in values)
    for variable, value in values:
        variable.assign(value)
    yield
    before.restore()
