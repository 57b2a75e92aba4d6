"""Trains and evaluates one language model."""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

import compressproj as cp
from compressproj.reporting.timing import Traced

from .settings import Settings

_POINTS = 60  # in a run's curves
_EVALUATED = (32, 512)  # rows, and characters in each: a row starts from a zero state


class Trainer:
    def __init__(self, model: keras.Model, ids: np.ndarray, settings: Settings) -> None:
        self.model, self.settings, self._ids = model, settings, ids
        self._rng = np.random.default_rng(settings.seed)
        rate = keras.optimizers.schedules.CosineDecay(settings.learning_rate, settings.steps, 0.1)
        self._optimizer = keras.optimizers.Adam(rate, global_clipnorm=settings.clip_norm)
        self._optimizer.build(model.trainable_variables)
        cp.update(model, 0, optimizer=self._optimizer)
        self.step = Traced(self._step, self.next_batch())

    def next_batch(self) -> tf.Tensor:
        """Windows from random places, each with one more character as its last target."""
        window = self.settings.window
        starts = self._rng.integers(len(self._ids) - window, size=(self.settings.batch, 1))
        return tf.constant(self._ids[starts + np.arange(window + 1)])

    def train(self, label: str) -> list[dict[str, Any]]:
        """Returns the curves. Stops early if the loss is no longer finite."""
        steps, losses = self.settings.steps, []
        history = [{"step": 0, "loss": None, "sparsity": self._sparsity()}]
        interval = 0.1 if sys.stderr.isatty() else 10
        with tqdm(range(1, steps + 1), label, unit="step", mininterval=interval) as bar:
            for step in bar:
                losses.append(float(self.step.function(self.next_batch())))
                if step % -(-steps // _POINTS) == 0 or step == steps:
                    loss, losses = float(np.mean(losses)), []
                    history.append({"step": step, "loss": loss, "sparsity": self._sparsity()})
                    bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                    if not np.isfinite(loss):
                        break
        return history

    def _step(self, batch: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(_losses(self.model, batch))
        self._optimizer.apply(tape.gradient(loss, self.model.trainable_variables))
        cp.update(self.model, self._optimizer.iterations, optimizer=self._optimizer)
        return loss

    def _sparsity(self) -> float:
        return float(np.mean(np.concatenate(self.model.get_layer("lstm").to_dense()[:2]) == 0))


def perplexity(model: keras.Model, ids: np.ndarray) -> float:
    """Over every character of `ids` but the first."""
    rows, length = _EVALUATED
    length = min(length, len(ids) - 1)
    places = np.arange(0, len(ids) - 1, length)[:, None] + np.arange(length + 1)
    batches = np.split(ids[np.minimum(places, len(ids) - 1)], range(rows, len(places), rows))
    losses = np.concatenate([_losses(model, tf.constant(batch)) for batch in batches])
    with np.errstate(over="ignore"):
        return float(np.exp(losses.ravel()[: len(ids) - 1].mean(dtype=np.float64)))


def _losses(model: keras.Model, batch: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(batch[:, 1:], model(batch[:, :-1]))
