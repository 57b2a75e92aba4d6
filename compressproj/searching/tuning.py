"""Fine-tunes a model for a given time."""

import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.models import internals
from compressproj.searching.data import Batch, Data
from compressproj.searching.soap import Soap
from compressproj.training.distilling import Teacher

_WARM_UP_STEPS = 20


class Tuner:
    """Trains `model` in place: against the `teacher`, or else on the loss of `compiled`."""

    def __init__(self, model: Layer, data: Data, compiled: Layer, teacher: Teacher | None) -> None:
        self.model, self.steps, self.seconds = model, 0, 0.0
        self._data, self._teacher = data, teacher
        if teacher is None:
            internals.compile_like(model, compiled, metrics=False)
        self._variables = model.trainable_variables
        self._optimizer = Soap(self._variables)
        self._step = tf.function(self._one_step, reduce_retracing=True)

    def train(self, seconds: float, rate: Callable[[float], float]) -> float:
        """`rate` is by the share of the time that has passed. Returns the last steps' mean loss."""
        start, losses = time.monotonic(), list[float]()
        while self._variables and (passed := time.monotonic() - start) < seconds:
            self.steps += 1
            warm = min(self.steps / _WARM_UP_STEPS, 1)
            batch = tuple(next(self._data))
            losses.append(
                float(self._step(batch, tf.constant(warm * rate(passed / seconds), tf.float32)))
            )
            self._optimizer.turn_if_due()
        self.seconds += time.monotonic() - start
        return float(np.mean(losses[-len(losses) // 5 :])) if losses else np.nan

    def loss(self) -> float:
        """On the batches that are the same for all models. NaN counts as the worst."""
        found = float(np.mean([self._loss(batch, False) for batch in self._data.fixed]))
        return found if np.isfinite(found) else np.inf

    def snapshot(self) -> Callable[[], None]:
        """A function that takes the training back to where it is now."""
        state = [*self.model.weights, *self._optimizer.state]
        values, steps = [variable.numpy() for variable in state], self.steps

        def restore() -> None:
            self.steps = steps
            for variable, value in zip(state, values, strict=True):
                variable.assign(value)

        return restore

    def _loss(self, batch: Batch, training: bool) -> tf.Tensor:
        inputs, targets, weights = batch
        if self._teacher is None:
            outputs = self.model(inputs, training=training)
            return self.model.compute_loss(inputs, targets, outputs, weights)
        with self._teacher.watching(self.model) as seen:
            self.model(inputs, training=False)  # The teacher has no dropout either.
        return self._teacher.loss(inputs, seen)

    def _one_step(self, batch: Batch, rate: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = self._loss(batch, True)
        gradients = tape.gradient(loss, self._variables, unconnected_gradients="zero")
        self._optimizer.apply(gradients, rate)
        return loss
