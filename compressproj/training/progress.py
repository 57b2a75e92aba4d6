"""Counts the steps of one `fit`, for each layer by the optimizer that trains it."""

import warnings
from collections.abc import Callable

import keras
import tensorflow as tf

from compressproj.layers import StructuredLayer
from compressproj.training import optimizers, updates
from compressproj.training.optimizers import Optimizer, Optimizers


class Progress:
    """Advances each layer by its optimizer's steps, or by the batches if no known one trains it."""

    def __init__(self, model: keras.Model, given: Optimizers) -> None:
        self._model, self._given = model, given
        self._layers: list[StructuredLayer] = []
        self._optimizers: list[Optimizer] = []
        self._trainers: list[list[int]] = []  # for each layer, the places of its optimizers
        self._advance: Callable[[tf.Tensor], tf.Tensor] | None = None
        self._before: dict[int, int] = {}  # each optimizer's steps before this batch, by its id
        self._built: list[bool] = []
        self._reached: dict[int, int] = {}  # each layer's step after the last batch, by its id
        self._next_batch = self._batches = self._steps = 0
        self._stale = True
        self._look()

    def begin_epoch(self) -> None:
        """Looks at the model anew, since a callback may have frozen layers or compiled it again."""
        self._next_batch = 0
        self._look()
        self._stale = True

    def begin_batch(self, batch: int) -> None:
        """Counts from here, because a callback may have restored the optimizer since."""
        self._next_batch = batch
        self._before = {id(each): int(each.iterations.numpy()) for each in self._optimizers}
        if not self._batches:  # What is due before the first step.
            updates.start(self._layers)

    def end_batch(self, batch: int) -> None:
        """Advances the layers. Under `steps_per_execution`, a call stands for several steps."""
        if self._stale or self._built != [each.built for each in self._optimizers]:
            self._look()  # The first batch builds the layers and the optimizers.
            self._check()
        now = {id(each): int(each.iterations.numpy()) for each in self._optimizers}
        taken = [now[key] - self._before.get(key, 0) for key in now]
        batches = max(batch + 1 - self._next_batch, 1)
        steps = [max((taken[i] for i in own), default=batches) for own in self._trainers]
        if self._layers:
            self._advance = self._advance or tf.function(self._advance_layers, autograph=False)
            reached = self._advance(tf.constant(steps, tf.int32)).numpy().tolist()
            self._reached = dict(zip(map(id, self._layers), reached, strict=True))
        self._before, self._next_batch = now, batch + 1
        self._batches, self._steps = self._batches + batches, self._steps + min(steps, default=0)

    def iterations(self) -> int:
        return max([*self._before.values(), self._steps])

    def causes(self) -> dict[int, str]:
        """Why each layer would be short of its target, by its `id`."""
        cause = "Train for longer, or lower end_step."
        if self._model.stop_training:
            cause = (
                "A callback stopped the training; let it begin after end_step, as EarlyStopping's "
                "start_from_epoch does, or lower end_step."
            )
        elif self._steps < self._batches:
            cause = (
                f"{self._batches} batches made only {self._steps} steps of the optimizer, as under "
                f"gradient accumulation or loss scaling, and schedules count those. {cause}"
            )
        causes = {}
        for layer in self._layers:
            reached = self._reached.get(id(layer), 0)
            restored = (
                f"The schedule had come to step {reached}, but a callback then restored earlier "
                "weights and masks, as EarlyStopping(restore_best_weights=True) does; set its "
                "start_from_epoch to after end_step."
            )
            causes[id(layer)] = restored if updates.steps_taken(layer) < reached else cause
        return causes

    def _look(self) -> None:
        layers = [layer for layer in updates.structured_layers(self._model) if layer.trainable]
        found = optimizers.unwrapped([self._given, optimizers.held_by(self._model)])
        trainers = [[i for i, o in enumerate(found) if optimizers.trains(o, lr)] for lr in layers]
        if (layers, found, trainers) != (self._layers, self._optimizers, self._trainers):
            self._advance = None
        self._layers, self._optimizers, self._trainers = layers, found, trainers
        self._built, self._stale = [each.built for each in found], False

    def _check(self) -> None:
        if not any(self._built):
            updates.require_no_optimizer(self._layers, "pass PruningCallback(optimizer=...)")
        together = self._model.steps_per_execution
        structures = [s for layer in self._layers for s, _ in layer.matrices.values()]
        watching = [structure for structure in structures if structure.observes_every_step]
        if together > 1 and not self._batches and watching:
            warnings.warn(
                f"With steps_per_execution={together}, the score of {watching[0]} sees only one "
                f"step in {together}; compile with steps_per_execution=1.",
                stacklevel=2,
            )

    def _advance_layers(self, steps: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._layers, tf.unstack(steps), strict=True)
        due = [updates.steps_taken(layer) + taken for layer, taken in pairs]
        updates.advance(self._layers, due, self._optimizers)
        return tf.stack([updates.steps_taken(layer) for layer in self._layers])
