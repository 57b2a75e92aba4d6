"""Advances the schedules of a model, from a custom loop or from `fit`."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from compressproj.core.values import whole_number
from compressproj.layers import StructuredLayer
from compressproj.models import internals
from compressproj.structures.matrices import Matrix, updates
from compressproj.training import optimizers
from compressproj.training.optimizers import Optimizer, Slot

Slots = dict[str, list[Slot]]  # by the key of a weight in a layer's theta


def structured_layers(model: keras.layers.Layer) -> list[StructuredLayer]:
    """The layers in `model` that have structured matrices, itself included, each once."""
    if not isinstance(model, keras.layers.Layer):
        raise ValueError(
            f"Expected a Keras 3 model or layer, got {type(model).__name__}; "
            "for a cell's theta use cell.update(theta, step)."
        )
    layers = internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, StructuredLayer) and layer.has_matrices]


def update(model: keras.layers.Layer, step: Any, *, optimizer: Any = None) -> None:
    """Applies what the schedules in `model` ask for at `step`. Works inside `tf.function`.

    Call it after each training step, with the number of steps taken, and outside `strategy.run`.
    A mask update that fell between two calls happens at the second. Layers with
    `trainable=False` keep their masks.

    `optimizer` is the one that trains the model, or a list of them. Methods that regrow or rewind
    weights need it, to restart its state for those.
    """
    if isinstance(step, numbers.Number):
        step = whole_number("step", step, minimum=0)
    layers = [layer for layer in structured_layers(model) if layer.trainable]
    training = optimizers.unwrapped(optimizer)
    if not training:
        require_no_optimizer(layers, "call cp.update(model, step, optimizer=optimizer)")
    advance(layers, [tf.convert_to_tensor(step)] * len(layers), training)


def require_no_optimizer(layers: Sequence[StructuredLayer], remedy: str) -> None:
    for layer in layers:
        for structure, _ in layer.matrices.values():
            if structure.needs_optimizer:
                raise ValueError(
                    f"{structure} clears the optimizer's state for the weights that it restarts; "
                    f"{remedy}, with the Keras optimizer that trains {layer.name!r}."
                )


def advance(
    layers: Sequence[StructuredLayer], steps: Sequence[Any], training: Sequence[Optimizer]
) -> None:
    """Brings each layer to its step. `training` are the optimizers whose state follows."""
    slots = [_slots(layer, training) for layer in layers]
    thetas = [_theta(layer, own) for layer, own in zip(layers, slots, strict=True)]
    owners = zip((_movable(layer, training) for layer in layers), thetas, steps, strict=True)
    for layer, own, theta, changes in zip(
        layers, slots, thetas, updates(list(owners)), strict=True
    ):
        for key, kept in own.items():
            for index, slot in enumerate(kept):
                _write_back(slot, key, f"{key}.{index}", theta, changes)
        for key, variable in layer.theta.items():
            if key in changes:
                variable.assign(changes[key])


def start(layers: Sequence[Any]) -> None:
    """Shares out the budgets of new layers that are due at once."""
    layers = [layer for layer in layers if isinstance(layer, StructuredLayer)]
    advance(layers, [steps_taken(layer) for layer in layers], [])


def steps_taken(layer: StructuredLayer) -> tf.Tensor:
    counters = [value for key, value in layer.theta.items() if key.endswith("/step")]
    return tf.reduce_max([tf.convert_to_tensor(counter) for counter in [*counters, 0]])


def _movable(layer: StructuredLayer, training: Sequence[Optimizer]) -> dict[str, Matrix]:
    """Weights that restart in a frozen matrix, as under LoRA, could never be trained again."""
    return {
        name: matrix
        for name, matrix in layer.matrices.items()
        if layer.is_trainable(name) or not (training and matrix.structure.needs_optimizer)
    }


def _slots(layer: StructuredLayer, training: Sequence[Optimizer]) -> Slots:
    """All of them where the structure restarts weights. Elsewhere, those that follow a weight."""
    found: Slots = {}
    for name, (structure, shape) in layer.matrices.items():
        for entry, variable in structure.variables(shape).items():
            if variable.trainable:
                weight = layer.theta[f"{name}/{entry}"]
                every = [slot for each in training for slot in optimizers.slots(each, weight)]
                found[f"{name}/{entry}"] = [
                    s for s in every if structure.needs_optimizer or s.slope
                ]
    return found


def _theta(layer: StructuredLayer, slots: Slots) -> dict[str, Any]:
    """A structure sees each slot less its fresh value, so that writing a zero restarts it."""
    theta: dict[str, Any] = layer.theta
    for key, kept in slots.items():
        for index, slot in enumerate(kept):
            seen = slot.variable
            if slot.start or slot.slope:
                seen = tf.convert_to_tensor(seen) - slot.fresh(tf.convert_to_tensor(theta[key]))
            theta[f"{key}.{index}"] = seen
    return theta


def _write_back(
    slot: Slot, weight: str, key: str, theta: dict[str, Any], changes: dict[str, Any]
) -> None:
    """The inverse of `_theta`. Entries in which nothing changed keep their bits."""
    if key not in changes and not (slot.slope and weight in changes):
        return
    value = changes.get(key, theta[key])
    if slot.start or slot.slope:
        before = tf.convert_to_tensor(theta[weight])
        after = changes.get(weight, before)
        same = tf.equal(value, theta[key]) & tf.equal(after, before)
        value = tf.where(same, tf.convert_to_tensor(slot.variable), value + slot.fresh(after))
    slot.variable.assign(value)
