"""Advances the schedules during `model.fit`."""

import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj import scalars
from compressproj.models import tree
from compressproj.pruning import updates


class PruningCallback(keras.callbacks.Callback):
    """Advances the schedules after each batch, and warns if `fit` ends before they do.

    Each layer counts the steps that it has trained since it was built, so a second `fit`, a new
    optimizer and a reloaded model all go on from where the schedule was.

    After each epoch it logs "sparsity/<layer>" for each pruned layer, which `History` and the
    callbacks listed after this one receive. With `log_dir`, TensorBoard does too.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.log_dir = log_dir

    def on_train_begin(self, logs: Any = None) -> None:
        self._seen = self._iterations()
        self._advance = tf.function(self._advance_layers, autograph=False)
        self._advance(tf.constant(0))  # What is due before the first step.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # One call may stand for several steps (steps_per_execution), or for none.
        iterations = self._iterations()
        self._advance(tf.constant(iterations - self._seen, tf.int32))
        self._seen = iterations

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        found = {}
        for path, layer in tree.walk(self.model):
            held = tree.structured_matrices(layer).values()
            kept = [matrix.structure.unpruned(matrix.theta, matrix.shape) for matrix in held]
            if flags := [np.ravel(matrix) for matrix in kept if matrix is not None]:
                found[f"sparsity/{path}"] = 1 - float(np.concatenate(flags).mean())
        if logs is not None:
            logs.update(found)
        if self.log_dir is not None:
            with scalars.writing(self.log_dir) as add:
                add(self._seen, found)

    def on_train_end(self, logs: Any = None) -> None:
        updates.warn_if_unfinished(self.model, "Training ended before pruning did.")

    def _iterations(self) -> int:
        return int(self.model.optimizer.iterations.numpy())

    def _advance_layers(self, steps: tf.Tensor) -> None:
        layers = [layer for layer in updates.structured_layers(self.model) if layer.trainable]
        due = [updates.steps_taken(layer) + steps for layer in layers]
        updates.advance(layers, due, self.model.optimizer)
