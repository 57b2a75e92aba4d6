"""Advances the schedules of a model, from a custom loop or from `fit`."""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from compressproj.layers import StructuredLayer
from compressproj.matrices import part, updates
from compressproj.models import internals, tree
from compressproj.values import whole_number


def structured_layers(model: keras.layers.Layer) -> list[StructuredLayer]:
    """The layers in `model` that have structured matrices, itself included, each once."""
    if not isinstance(model, keras.layers.Layer):
        raise ValueError(
            f"Expected a Keras 3 model or layer, got {type(model).__name__}; "
            "for a cell's theta use cell.update(theta, step)."
        )
    layers = internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, StructuredLayer) and layer.matrices]


def update(model: keras.layers.Layer, step: Any, *, optimizer: Any = None) -> None:
    """Applies what the schedules in `model` ask for at `step`. Works inside `tf.function`.

    Call it after each training step, with the number of steps taken, and outside `strategy.run`.
    A mask update that fell between two calls happens at the second. Layers with
    `trainable=False` keep their masks.

    `optimizer` is the one that trains the model. Only methods that regrow or rewind weights need
    it, to clear its state for those.
    """
    if isinstance(step, numbers.Number):
        step = whole_number("step", step, minimum=0)
    layers = [layer for layer in structured_layers(model) if layer.trainable]
    advance(layers, [tf.convert_to_tensor(step)] * len(layers), optimizer)


def advance(layers: Sequence[StructuredLayer], steps: Sequence[Any], optimizer: Any) -> None:
    _apply(layers, [layer.theta | _optimizer_state(layer, optimizer) for layer in layers], steps)


def start(layers: Sequence[Any]) -> None:
    """Shares out the budgets of new layers that are due at once."""
    layers = [layer for layer in layers if isinstance(layer, StructuredLayer)]
    _apply(layers, [layer.theta for layer in layers], [steps_taken(layer) for layer in layers])


def steps_taken(layer: StructuredLayer) -> tf.Tensor:
    counters = [value for key, value in layer.theta.items() if key.endswith("/step")]
    return tf.reduce_max([tf.convert_to_tensor(counter) for counter in [*counters, 0]])


def shortfalls(model: keras.layers.Layer) -> list[str]:
    """One sentence for each matrix whose schedule has not finished."""
    groups: dict[Any, list[tuple[str, Any]]] = {}
    seen = set()
    for path, layer in tree.walk(model):
        for name, held in tree.structured_matrices(layer).items():
            if (id(held.source), name) not in seen:
                seen.add((id(held.source), name))
                groups.setdefault(held.structure, []).append((f"{path}/{name}", held))
    sentences = []
    for structure, members in groups.items():
        found = structure.shortfalls([(held.theta, held.shape) for _, held in members])
        sentences += [
            f"{m[0]} is {words}." for m, words in zip(members, found, strict=True) if words
        ]
    return sentences


def warn_if_unfinished(model: keras.layers.Layer, situation: str) -> None:
    if unfinished := shortfalls(model):
        warnings.warn(
            f"{situation} {' '.join(unfinished)} Train for longer or lower end_step, and check "
            "that fit has a cp.PruningCallback(), or that your loop calls cp.update.",
            stacklevel=3,
        )


def _apply(layers: Sequence[StructuredLayer], thetas: Sequence[Any], steps: Sequence[Any]) -> None:
    owners = zip((layer.matrices for layer in layers), thetas, steps, strict=True)
    for theta, changes in zip(thetas, updates(list(owners)), strict=True):
        for key, value in changes.items():
            theta[key].assign(value)


def _optimizer_state(layer: StructuredLayer, optimizer: Any) -> dict[str, keras.Variable]:
    state: dict[str, keras.Variable] = {}
    for name, (structure, _) in layer.matrices.items():
        if structure.needs_optimizer:
            if optimizer is None:
                raise ValueError(
                    f"{structure} clears the optimizer's state for the weights that it restarts; "
                    "call cp.update(model, step, optimizer=optimizer)."
                )
            for key, variable in part(layer.theta, name).items():
                slots = internals.optimizer_slots(optimizer, variable)
                state |= {f"{name}/{key}.{index}": slot for index, slot in enumerate(slots)}
    return state
