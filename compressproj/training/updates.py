"""Advances the schedules of a model, from a custom loop or from `fit`."""

import numbers
from collections.abc import Sequence

import keras
import tensorflow as tf

from compressproj.core.checks import whole_number
from compressproj.layers import StructuredLayer
from compressproj.models import tree
from compressproj.pruning.schedules import as_step
from compressproj.structures.matrices import Held
from compressproj.structures.scheduled import Restart, Update, update_all
from compressproj.training import optimizers
from compressproj.training.optimizers import Optimizer, Optimizers, OptimizerSlot


def structured_layers(model: keras.layers.Layer) -> list[StructuredLayer]:
    """The layers in `model` that have structured matrices, itself included, each once."""
    if not isinstance(model, keras.layers.Layer):
        raise ValueError(
            f"Expected a Keras 3 model or layer, got {type(model).__name__}; "
            "for a cell's theta use cell.update(theta, step)."
        )
    layers = tree.layers(model)
    return [layer for layer in layers if isinstance(layer, StructuredLayer) and layer.has_matrices]


def update(
    model: keras.layers.Layer, step: int | tf.Tensor, *, optimizer: Optimizers = None
) -> None:
    """Advances a model's schedules to a step, in a training loop of your own.

    Call `update` after each training step, and outside `strategy.run`. It works inside
    `tf.function`. A mask update that fell due between two calls happens at the second. Layers with
    `trainable=False` keep their masks. With `fit`, use `cp.PruningCallback` instead.

    Args:
        model: A Keras 3 model or layer, which is changed in place.
        step: The number of training steps taken so far, as an integer or a scalar tensor.
        optimizer: The optimizer that trains the model, or a list of them. Methods that regrow or
            rewind weights need it, to restart its state for those weights.

    Raises:
        ValueError: If `model` is not a Keras 3 layer, `step` is a negative or fractional number,
            or a structure needs `optimizer` and none is given.

    Examples:
        >>> layer = cp.ProjectionLayer(8, cp.Pruned(cp.OneShot(0.75, step=10)), input_dim=8)
        >>> for step in [9, 10]:
        ...     cp.update(layer, step)
        ...     print(np.mean(layer.to_dense() == 0))
        0.0
        0.75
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
            if structure.restarts_weights:
                raise ValueError(
                    f"{structure} clears the optimizer's state for the weights that it restarts; "
                    f"{remedy}, with the Keras optimizer that trains {layer.name!r}."
                )


def advance(
    layers: Sequence[StructuredLayer], steps: Sequence[tf.Tensor], training: Sequence[Optimizer]
) -> None:
    """Brings each layer to its step. `training` are the optimizers whose state follows."""
    due = [
        (layer.held(name), step)
        for layer, step in zip(layers, steps, strict=True)
        for name in layer.matrices
        if _may_move(layer, name, training)
    ]
    matrices = [matrix for matrix, _ in due]
    for matrix, update in zip(matrices, update_all(matrices, [s for _, s in due]), strict=True):
        _update_slots(matrix, update, training)
        for key, variable in matrix.theta.items():
            if key in update.values:
                variable.assign(update.values[key])


def start(layers: Sequence[keras.layers.Layer]) -> None:
    """Shares out the budgets of new layers that are due at once."""
    structured = [layer for layer in layers if isinstance(layer, StructuredLayer)]
    advance(structured, [steps_taken(layer) for layer in structured], [])


def steps_taken(layer: StructuredLayer) -> tf.Tensor:
    counters = [counter for name in layer.matrices for counter in layer.step_counters(name)]
    return tf.reduce_max([as_step(counter) for counter in [*counters, 0]])


def _may_move(layer: StructuredLayer, name: str, training: Sequence[Optimizer]) -> bool:
    """Weights that restart in a frozen matrix, as under LoRA, could never be trained again."""
    restarts = layer.matrices[name].structure.restarts_weights
    return layer.is_trainable(name) or not (training and restarts)


def _update_slots(matrix: Held, update: Update, training: Sequence[Optimizer]) -> None:
    """Lets the optimizers' state follow an update. Call it before the weights themselves change."""
    for key, variable in matrix.structure.variables(matrix.shape).items():
        if variable.trainable and key in update.values:
            restarts = [restart for restart in update.restarts if restart.weight == key]
            for optimizer in training:
                for slot in optimizers.slots(optimizer, matrix.theta[key]):
                    _update_slot(slot, matrix.theta[key], update.values[key], restarts)


def _update_slot(
    slot: OptimizerSlot, before: keras.Variable, after: tf.Tensor, restarts: Sequence[Restart]
) -> None:
    if slot.slope or restarts:
        value = tf.convert_to_tensor(slot.variable)
        slot.variable.assign(slot_after(slot, value, before, after, restarts))


def slot_after(
    slot: OptimizerSlot,
    value: tf.Tensor,
    before: tf.Tensor | keras.Variable,
    after: tf.Tensor,
    restarts: Sequence[Restart],
) -> tf.Tensor:
    """A moving average moves with its weight, and any slot begins anew where its weight does."""
    if slot.slope:
        value += slot.slope * (after - tf.convert_to_tensor(before))
    for restart in restarts:
        value = _restarted(value, slot, after, restart)
    return value


def _restarted(
    value: tf.Tensor, slot: OptimizerSlot, weight: tf.Tensor, restart: Restart
) -> tf.Tensor:
    return tf.cond(
        restart.due, lambda: tf.where(restart.flags(), slot.fresh(weight), value), lambda: value
    )
