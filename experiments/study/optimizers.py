"""The optimizer and the learning-rate schedule of a [training] table."""

import math

import keras
import tensorflow as tf

import compressproj as cp
from compressproj.training.rates import hidden_layers

from ..config.schema import Training


class LearningRate(keras.optimizers.schedules.LearningRateSchedule):
    """Rises over `warmup`, stays until `hold`, and then decays."""

    def __init__(self, training: Training) -> None:
        self.training = training

    def __call__(self, step: int | tf.Tensor | keras.Variable) -> tf.Tensor:
        given, now = self.training, tf.cast(step, tf.float64)
        steps, warmup, every = int(given.steps), int(given.warmup), int(given.decay_every)
        start, floor = max(warmup, int(given.hold)), given.decay_to
        done = tf.clip_by_value((now - start) / max(steps - start, 1), 0, 1)
        stairs = tf.maximum(tf.floor((now - start) / max(every, 1)) + 1, 0)
        share = {
            "cosine": floor + (1 - floor) * (1 + tf.cos(math.pi * done)) / 2,
            "linear": floor + (1 - floor) * (1 - done),
            "staircase": tf.constant(floor, tf.float64) ** stairs,
            "none": 1.0,
        }[given.decay]
        rising = tf.minimum((now + 1) / max(warmup, 1), 1)
        return tf.cast(given.learning_rate * rising * share, tf.float32)


def build(training: Training, model: keras.Model, clips: bool) -> keras.Optimizer:
    """Weight decay is decoupled, and spares vectors.

    Keras would clip each replica's gradients alone, so without `clips` the trainer clips instead.
    """
    kind, names = {
        "adam": (keras.optimizers.Adam, ("beta_1", "beta_2")),
        "sgd": (keras.optimizers.SGD, ("momentum", "")),
        "rmsprop": (keras.optimizers.RMSprop, ("momentum", "rho")),
    }[training.optimizer]
    given = zip(names, (training.momentum, training.beta_2), strict=True)
    optimizer = kind(
        LearningRate(training),
        weight_decay=training.weight_decay or None,
        global_clipnorm=training.clip_norm if clips and training.clip_norm else None,
        **{name: value for name, value in given if value is not None},
    )
    optimizer.exclude_from_weight_decay([v for v in model.trainable_variables if v.ndim < 2])
    optimizer.build(model.trainable_variables)
    if training.fan_in:
        cp.rates_by_fan_in(optimizer, hidden_layers(model), training.fan_in)
    return cp.kept_only(optimizer, model)
