"""Finds the state that Lingvo's optimizers and moving averages keep for a weight."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from lingvo.core import optimizer as optimizers
from lingvo.core.base_layer import BaseLayer

from compressproj.compat.optimizers import initial_accumulator
from compressproj.lingvo.slots import ancestors, descendants
from compressproj.training.optimizers import OptimizerSlot

Optimizer = Any  # one of TensorFlow 1's, or of Keras


def optimizers_around(layer: BaseLayer) -> list[Optimizer]:
    """All those that the model of `layer` has applied so far. Its tasks may share a weight."""
    root, found = [layer, *ancestors(layer)][-1], []
    for each in descendants(root):
        if isinstance(each, optimizers.Base):
            found += [each._optimizer, *(vars(each).get("_tf_optimizer_map") or {}).values()]
    return [optimizer for optimizer in found if optimizer is not None]


def average(layer: BaseLayer, weight: tf.Variable) -> list[OptimizerSlot]:
    found = layer.ema.average(weight) if layer.ema else None
    return [] if found is None else [OptimizerSlot(found, slope=1.0)]


def slots_of(optimizer: Optimizer, weight: tf.Variable) -> Iterator[OptimizerSlot]:
    """Those that have a number for each weight."""
    if not hasattr(optimizer, "get_slot"):
        raise ValueError(
            f"The state of {type(optimizer).__name__} cannot be restarted for regrown or rewound "
            "weights; use one of Lingvo's optimizers, such as Adam, Momentum or Adagrad."
        )
    starts = {"rms": 1.0, "accumulator": initial_accumulator(optimizer)}
    for name in optimizer.get_slot_names():
        slot = optimizer.get_slot(weight, name)
        if slot is not None and slot.shape == weight.shape:
            yield OptimizerSlot(slot, starts.get(name, 0.0))
