"""The weights of Lingvo layers as arrays: from the variables, a session or a checkpoint."""

import os
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from lingvo.core import py_utils
from lingvo.core.base_layer import BaseLayer

from compressproj.compat import checkpoints, tracing
from compressproj.core.checks import suggestion
from compressproj.core.theta import Arrays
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
        """The weight that a dense layer has under `name`, without its training state."""
        if name not in slots(layer):
            return Held.plain(self.own(layer)[name])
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
        variables = py_utils.NestedMap(layer._private_vars)
        new = {key for key, v in variables.FlattenItems() if v.trainable and v.ref() not in seen}
        seen |= {variable.ref() for variable in variables.Flatten()}
        own, matrices = dict(values.own(layer).FlattenItems()) if new else {}, {}
        for name, slot in slots(layer).items():
            for index in np.ndindex(slot.stack) if new & set(slot.names.values()) else ():
                theta = {key: value[index] for key, value in slot.theta(own).items()}
                matrices["/".join([name, *map(str, index)])] = Held(
                    slot.structure, slot.shape, theta
                )
            new -= set(slot.names.values())
        matrices |= {key: Held.plain(own[key]) for key in sorted(new) if own[key].ndim > 1}
        vectors = [own[key] for key in sorted(new) if own[key].ndim < 2]
        if matrices or vectors:
            found[layer.path.removeprefix(f"{root.path}.")] = matrices, vectors
    return root.params.name, found
