"""The weights of Lingvo layers as arrays: from the variables, a session or a checkpoint."""

import os
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from lingvo.core import py_utils
from lingvo.core.base_layer import BaseLayer

from compressproj.compat import checkpoints, tracing
from compressproj.core.checks import suggestion
from compressproj.core.theta import Arrays
from compressproj.lingvo.layouts import Layout, projects_heads
from compressproj.lingvo.slots import descendants, slots
from compressproj.reporting import checkpoint_weights
from compressproj.reporting.inventory import Contents
from compressproj.structures.matrices import Held

Checkpoint: TypeAlias = str | os.PathLike[str] | None


class Values:
    """Reads what evaluation would: a weight's moving average, if the model keeps one."""

    def __init__(self, checkpoint: Checkpoint = None) -> None:
        self._checkpoint = checkpoint
        self._stored = None if checkpoint is None else checkpoints.read(checkpoint)

    def own(self, layer: BaseLayer) -> py_utils.NestedMap:
        """The weights of `layer` itself, without its children's."""
        variables = py_utils.NestedMap(layer._private_vars)
        return variables.Transform(lambda variable: self._read(layer, variable))

    def theta(self, layer: BaseLayer) -> py_utils.NestedMap:
        """A `theta` of constants."""
        theta = py_utils.Transform(self.theta, layer.children)
        theta.update(self.own(layer).Transform(tf.constant))
        return theta

    def matrix(self, layer: BaseLayer, name: str) -> Held:
        """The matrix of the weight `name`, as `Layout` describes it, without training state."""
        if name not in slots(layer):
            return _plain(layer, self.own(layer)[name])
        slot = slots(layer)[name]
        return Held(slot.structure, slot.shape, slot.theta(self.own(layer))).frozen()

    def _read(self, layer: BaseLayer, variable: tf.Variable) -> np.ndarray:
        if self._stored is not None:
            return self._from_checkpoint(self._stored, variable)
        average = layer.ema.average(variable) if layer.ema else None
        variable = variable if average is None else average
        if not tracing.needs_session(variable):
            return variable.numpy()
        if (session := tf.compat.v1.get_default_session()) is None:
            raise ValueError(
                f"In graph mode, {layer.path} has values only in a session; make the call inside "
                "`with session.as_default():`, or give a checkpoint."
            )
        return np.asarray(session.run(variable))

    def _from_checkpoint(self, arrays: Arrays, variable: tf.Variable) -> np.ndarray:
        name = variable.name.removesuffix(":0")
        if name not in arrays:
            raise ValueError(
                f"{self._checkpoint} has no variable {name!r}; {suggestion(name, arrays)}"
            )
        if arrays[name].shape != variable.shape:
            raise ValueError(
                f"{name} has the shape {arrays[name].shape} in {self._checkpoint}, not "
                f"{variable.shape}; give the params that it was trained with."
            )
        return arrays.get(f"{name}/ExponentialMovingAverage", arrays[name])


@checkpoint_weights.named_contents.register
def contents(root: BaseLayer) -> tuple[str, Contents]:
    """The weights of each layer under `root`, for a report. A shared one is listed once."""
    found: Contents = {}
    seen, values = set(), Values()
    for layer in descendants(root):
        variables = dict(py_utils.NestedMap(layer._private_vars).FlattenItems())
        new = {key for key, v in variables.items() if _is_weight(v) and v.ref() not in seen}
        seen |= {variable.ref() for variable in variables.values()}
        if not new:
            continue
        own, matrices = dict(values.own(layer).FlattenItems()), {}
        stack = _stack(layer, variables)
        for name, slot in slots(layer).items():
            for index in np.ndindex(stack) if new & set(slot.names.values()) else ():
                theta = {key: value[index] for key, value in slot.theta(own).items()}
                matrices["/".join([name, *map(str, index)])] = Held(
                    slot.structure, slot.shape, theta
                )
            new -= set(slot.names.values())
        plain, vectors = checkpoint_weights.sort_out({key: own[key] for key in sorted(new)}, stack)
        if projects_heads(layer):
            plain = {name: _plain(layer, held.source) for name, held in plain.items()}
        if matrices or plain or vectors:
            found[layer.path.removeprefix(f"{root.path}.")] = matrices | plain, vectors
    return root.params.name, found


def _plain(layer: BaseLayer, weight: np.ndarray) -> Held:
    if not projects_heads(layer):
        return Held.plain(weight)
    with tracing.eagerly():
        return Held.plain(Layout.of(layer, weight.shape).matrix(weight).numpy())


def _is_weight(variable: tf.Variable) -> bool:
    """Moving statistics count, as they do in Keras. Counters and a schedule's numbers do not."""
    return variable.dtype.is_floating and (variable.trainable or variable.shape.rank > 0)


def _stack(layer: BaseLayer, variables: Mapping[str, tf.Variable]) -> tuple[int, ...]:
    """The axes that repeating layers put in front of the shapes that `layer` asked for."""
    for name, asked in layer._var_symbolic_shape_map.items():
        if name in variables:
            shape = tuple(variables[name].shape)
            return shape[: len(shape) - len(asked)]
    return ()
