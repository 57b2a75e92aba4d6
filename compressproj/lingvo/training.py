"""Advances the schedules of Lingvo layers, as a part of a task's train op."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from lingvo.core import base_model, py_utils
from lingvo.core import optimizer as lingvo_optimizers
from lingvo.core.base_layer import BaseLayer

from compressproj.compat.optimizers import initial_accumulator
from compressproj.core.theta import Tensors, cast
from compressproj.lingvo.slots import Slot, descendants, is_stock, slots
from compressproj.pruning import masks
from compressproj.structures import Pruned
from compressproj.structures.masked import Masked
from compressproj.structures.matrices import Held
from compressproj.structures.scheduled import Update, update_all
from compressproj.training.optimizers import OptimizerSlot
from compressproj.training.updates import slot_after

Assignment = tuple[tf.Variable, tf.Tensor]
Optimizer = Any  # one of TensorFlow 1's, or of Keras


class _Weight(NamedTuple):
    """A compressed weight. Under a repeating layer, it is several matrices."""

    layer: BaseLayer
    name: str
    slot: Slot
    variables: dict[str, tf.Variable]

    def matrices(self) -> list[Held]:
        """The matrices in float32 or wider, since each variable may have a dtype of its own."""
        wide = any(variable.dtype == tf.float64 for variable in self.variables.values())
        read = cast(self.variables, tf.float64 if wide else tf.float32)
        thetas = [{key: _at(v, i) for key, v in read.items()} for i in np.ndindex(self.slot.stack)]
        return [Held(self.slot.structure, self.slot.shape, theta) for theta in thetas]


def update(layer: BaseLayer, step: int | tf.Tensor) -> tf.Operation:
    """Advances the schedules of all compressed weights in a Lingvo layer, as by pruning them.

    A task's train op does this by itself, so call `update` only for layers outside a task.

    Args:
        layer: The layer to update, together with all the layers under it.
        step: The training step to advance to.

    Returns:
        In graph mode, the op to run. In eager mode the update has been made already.

    Raises:
        ValueError: If a structure regrows or rewinds weights, and no optimiser of a task has been
            applied, or that optimiser's state cannot be restarted.

    Examples:
        >>> p = cpl.ProjectionLayer.Params().Set(name="proj", input_dim=8, output_dim=8)
        >>> layer = p.Set(structure=cp.Pruned(cp.OneShot(0.75, step=10))).Instantiate()
        >>> for step in (9, 10):
        ...     _ = cpl.update(layer, step)
        ...     print(np.mean(layer.FPropDefaultTheta(tf.eye(8)) == 0))
        0.0
        0.75
    """
    weights = _weights(layer)
    matrices = [weight.matrices() for weight in weights]
    flat = [matrix for own in matrices for matrix in own]
    updates, assignments = iter(update_all(flat, [step] * len(flat))), []
    for weight, own in zip(weights, matrices, strict=True):
        changes = [next(updates) for _ in own]
        for key in changes[0].values:
            variable = weight.variables[key]
            assignments.append((variable, _stacked([c.values[key] for c in changes], variable)))
            assignments += _of_state(weight, key, own, changes)
    # A graph orders only what depends on another, so all is computed before anything is written.
    with tf.control_dependencies([tf.convert_to_tensor(value) for _, value in assignments]):
        return tf.group([variable.assign(value) for variable, value in assignments])


def check_reach(root: BaseLayer) -> None:
    """Raises if a task under `root` asks for compression, and would train dense all the same."""
    for task in descendants(root):
        train = task.params.train if isinstance(task, base_model.BaseTask) else None
        if not train or not train.pruning_hparams_dict:
            continue
        if not any(slots(layer) or is_stock(layer) for layer in descendants(task)):
            raise ValueError(
                f"{task.path} has a train.pruning_hparams_dict that reaches no layer; use "
                "p = cpl.compress(p, p.train.pruning_hparams_dict), or set apply_pruning=True "
                "on the layers to compress."
            )


def task_update(task: BaseLayer) -> tf.Operation:
    return update(task, task.global_step + 1)  # The task counts this step afterwards.


def note_gradients(stock: Callable[..., Any], learner: BaseLayer, *arguments: Any) -> Any:
    """Replaces a learner's `_ComputeLossesAndGradients`.

    A weight that has a probe gets the probe's gradient, as `Slot.tapped` arranges. This function
    stores that in the probe, and hands on the weight's own.
    """
    losses, gradients, *rest = stock(learner, *arguments)
    probed = [w for w in _weights(_root(learner)) if w.slot.is_probed]
    by_variable = {weight.variables["w"].ref(): weight for weight in probed}

    def noted(pair: py_utils.VarGrad) -> py_utils.VarGrad:
        if (weight := by_variable.get(pair.var.ref())) is None:
            return pair
        whole, probe = tf.convert_to_tensor(pair.grad), weight.variables["gradient"]
        matrices = zip(weight.matrices(), np.ndindex(weight.slot.stack), strict=True)
        kept = [_under_mask(matrix, _at(whole, index)) for matrix, index in matrices]
        with tf.control_dependencies([probe.assign(tf.cast(_of_all_replicas(whole), probe.dtype))]):
            return py_utils.VarGrad(pair.var, tf.identity(_stacked(kept, pair.var)))

    return (losses, gradients.Transform(noted) if probed else gradients, *rest)


def _of_all_replicas(gradient: tf.Tensor) -> tf.Tensor:
    """Under a strategy, as in `host_driven_executor_tpu`, only the optimizer adds up gradients.

    Each replica updates its own copy of a mask, so each must choose by the sum.
    """
    if not tf.distribute.has_strategy():
        return gradient
    return tf.distribute.get_replica_context().all_reduce("SUM", gradient)


def add_sparsity(stock: Callable[..., None], task: BaseLayer, *arguments: Any) -> None:
    """Replaces a task's `_FPropResult`. Lingvo's jobs log a task's metrics, and plot them."""
    stock(task, *arguments)
    for layer, name, slot, variables in _weights(task):
        if isinstance(slot.structure, Masked):
            grid, mask = slot.structure.grid(slot.shape), tf.convert_to_tensor(variables["mask"])
            kept = masks.count(mask) / int(grid.rows * grid.columns * np.prod(slot.stack))
            path = f"{layer.path}.{name}".removeprefix(f"{task.path}.")
            sparsity, one = tf.cast(1 - kept, tf.float32), tf.constant(1.0)
            task.AddEvalMetric(f"sparsity/{path}", sparsity, one, raise_if_already_added=False)


def _weights(layer: BaseLayer) -> list[_Weight]:
    """The compressed weights under `layer`. One that several layers share is listed once."""
    found: dict[object, _Weight] = {}
    for each in descendants(layer):
        for name, slot in slots(each).items():
            variables = slot.theta(each._private_vars)
            key = tuple(variable.ref() for variable in variables.values())
            found.setdefault(key, _Weight(each, name, slot, variables))
    return list(found.values())


def _of_state(
    weight: _Weight, key: str, matrices: Sequence[Held], changes: Sequence[Update]
) -> Iterator[Assignment]:
    """What an update of one variable means for its moving average, and for its optimizers."""
    for each in _state(weight, weight.variables[key]):
        read, values = tf.convert_to_tensor(each.variable), []
        for index, matrix, change in zip(
            np.ndindex(weight.slot.stack), matrices, changes, strict=True
        ):
            restarts = [restart for restart in change.restarts if restart.weight == key]
            before, after = matrix.theta[key], change.values[key]
            value = tf.cast(_at(read, index), after.dtype)
            values.append(slot_after(each, value, before, after, restarts))
        yield each.variable, _stacked(values, each.variable)


def _state(weight: _Weight, variable: tf.Variable) -> list[OptimizerSlot]:
    if not variable.trainable:
        return []
    found = _average(weight.layer, variable)
    if not weight.slot.structure.restarts_weights:
        return found
    if not (optimizers := _optimizers_around(weight.layer)):
        raise ValueError(
            f"{weight.layer.path}.{weight.name}: {weight.slot.structure} clears the optimizer's "
            "state for the weights that it restarts; train it by the train op of a task."
        )
    return found + [slot for each in optimizers for slot in _slots_of(each, variable)]


def _optimizers_around(layer: BaseLayer) -> list[Optimizer]:
    """The optimizers that the model of `layer` has applied so far. Its tasks may share a weight."""
    found = []
    for each in descendants(_root(layer)):
        if isinstance(each, lingvo_optimizers.Base):
            found.append(each._optimizer)
        if isinstance(each, lingvo_optimizers.CompositeOptimizer):
            found += (each._tf_optimizer_map or {}).values()
    return [optimizer for optimizer in found if optimizer is not None]


def _average(layer: BaseLayer, weight: tf.Variable) -> list[OptimizerSlot]:
    found = layer.ema.average(weight) if layer.ema else None
    return [] if found is None else [OptimizerSlot(found, slope=1.0)]


def _slots_of(optimizer: Optimizer, weight: tf.Variable) -> Iterator[OptimizerSlot]:
    """The optimizer's slots that have a number for each entry of `weight`."""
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


def _root(layer: BaseLayer) -> BaseLayer:
    return layer if layer.parent is None else _root(layer.parent)


def _under_mask(matrix: Held, gradient: tf.Tensor) -> tf.Tensor:
    structure: Pruned = matrix.structure  # type: ignore[assignment]
    theta: Tensors = {"w": gradient, "mask": matrix.theta["mask"]}
    whole = structure.probes_all(matrix.theta)
    return tf.cond(whole, lambda: structure.visible(theta, matrix.shape), lambda: gradient)


def _at(value: tf.Tensor, index: tuple[int, ...]) -> tf.Tensor:
    return value[index] if index else value


def _stacked(values: Sequence[tf.Tensor], like: tf.Variable) -> tf.Tensor:
    return tf.cast(tf.reshape(values if len(values) > 1 else values[0], like.shape), like.dtype)
