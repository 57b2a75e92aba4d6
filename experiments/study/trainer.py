"""One training step, and all the state that it changes."""

import contextlib
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.training.teacher import Teacher

from ..config.schema import Training
from ..tasks.base import Task
from . import optimizers
from .averaging import Average
from .replicas import Replicas


class Trainer:
    """`model` must have been built in the scope of the replicas' strategy."""

    def __init__(
        self, task: Task, model: keras.Model, training: Training, seed: int, replicas: Replicas
    ) -> None:
        self.task, self.model, self.training = task, model, training
        self._seed, self._replicas = seed, replicas
        with replicas.strategy.scope():
            self.optimizer = optimizers.build(training, model, clips=not replicas.distributed)
        self._carry = task.carry(model, training.batch)
        self.average = Average(model, training)
        self._step = tf.function(
            self._all_replicas, reduce_retracing=True, autograph=not task.built_in
        )
        self._teacher: Teacher | None = None
        cp.update(model, 0, optimizer=self.optimizer)

    def learn_from(self, teacher: keras.Model, weight: float) -> None:
        """Adds distillation to the loss. Call it before the first step."""
        sample = self.task.inputs(self.batch(0))
        self._teacher = Teacher.of(teacher, sample, logits=self.task.LOGITS)
        self._distill = weight

    def batch(self, step: int) -> list[tf.Tensor]:
        return [tf.constant(x) for x in self.task.batch(step, self.training.batch, self._seed)]

    def step(self, batch: Sequence[tf.Tensor]) -> float:
        """Returns the mean loss."""
        loss, self._carry = self._step(batch, [tf.convert_to_tensor(x) for x in self._carry])
        return float(loss)

    def quality(self, model: keras.Model, split: str) -> float:
        """The task's metric, for the model in training or its frozen copy."""
        self.task.batch_of_run = self.training.batch
        return float(self.task.evaluate(model, split))

    def skip_to_end(self) -> None:
        """Brings the schedules to their last step, in order to measure the model there."""
        self.optimizer.iterations.assign(self.training.steps)
        cp.update(self.model, self.training.steps, optimizer=self.optimizer)

    def state(self) -> dict[str, np.ndarray]:
        """Returns weights, masks, dropout's seeds, optimizer state, carried state and any mean."""
        variables = [*self.model.variables, *self.optimizer.variables]
        values = [*variables, *self._carry, *self.average.arrays]
        return {str(index): np.asarray(value) for index, value in enumerate(values)}

    def restore(self, state: Mapping[str, np.ndarray], step: int) -> None:
        """Loads `state`, which must be that after `step` steps."""
        variables = [*self.model.variables, *self.optimizer.variables]
        values = [state[str(index)] for index in range(len(state))]
        always = [*variables, *self._carry]
        expected = [*always, *(self.average.variables if self.average.has_begun(step) else [])]
        if [v.shape for v in values] != [tuple(v.shape) for v in expected]:
            raise ValueError("its arrays are those of another model")
        for index, (value, like) in enumerate(zip(values, expected, strict=True)):
            dtype = np.dtype(tf.as_dtype(like.dtype).as_numpy_dtype)
            if value.dtype.kind == "V":  # NumPy stores bfloat16 as plain bytes.
                values[index] = value = value.view(dtype)
            if value.dtype.kind != dtype.kind:
                raise ValueError(f"array {index} holds {value.dtype}, not {dtype}")
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
        if int(self.optimizer.iterations) != step or step > int(self.training.steps):
            raise ValueError(f"its arrays are not those of step {step} of this arm")
        self._carry = values[len(variables) : len(always)]
        self.average.arrays = values[len(always) :]

    def _all_replicas(
        self, batch: Sequence[tf.Tensor], carry: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        result = self._replicas.run(self._one_replica, batch, carry)
        cp.update(self.model, self.optimizer.iterations, optimizer=self.optimizer)
        return result

    def _one_replica(
        self, batch: Sequence[tf.Tensor], carry: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        replicas, variables = self._replicas, self.model.trainable_variables
        teacher = self._teacher
        watching = teacher.watching(self.model) if teacher else contextlib.nullcontext()
        with tf.GradientTape() as tape:
            with watching as seen:
                losses, carry = self.task.loss_and_carry(self.model, batch, carry)
            (count,) = replicas.summed([tf.cast(tf.size(losses), losses.dtype)])
            loss = tf.reduce_sum(losses) / count
            total = loss + sum(self.model.losses) / replicas.count
            if teacher and seen:
                taught = teacher.loss(self.task.inputs(batch), seen)
                total += self._distill * tf.cast(taught, total.dtype) / replicas.count
        gradients = tape.gradient(total, variables, unconnected_gradients="zero")
        self._update([tf.convert_to_tensor(gradient) for gradient in gradients])
        return replicas.summed([loss])[0], replicas.joined(carry)

    def _update(self, gradients: list[tf.Tensor]) -> None:
        """Clips by the norm of the summed gradients. Keras would clip each replica's on its own."""
        if (limit := self.training.clip_norm) and self._replicas.distributed:
            real = [not v.overwrite_with_gradient for v in self.model.trainable_variables]
            whole = self._replicas.summed([g for g, r in zip(gradients, real, strict=True) if r])
            scale = limit / tf.maximum(tf.linalg.global_norm(whole), limit)
            gradients = [g * scale if r else g for g, r in zip(gradients, real, strict=True)]
        self.optimizer.apply(gradients)
