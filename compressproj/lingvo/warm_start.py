"""Starts compressed Lingvo layers from the checkpoint of their dense twins."""

import os
import re
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from lingvo.core.base_layer import BaseLayer

from compressproj.compat import checkpoints, tracing
from compressproj.core.checks import suggestion
from compressproj.lingvo.slots import descendants, slots
from compressproj.structures.fitting import relative_error


class StandIn(BaseLayer):
    """A layer that stands in for one of Lingvo's, and stores its weights in another layout."""

    def DenseWeightsFrom(self, read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        """This layer's dense weights by name. `read` gives a variable of the stock layer."""
        raise NotImplementedError


def warm_start(
    task: BaseLayer, checkpoint: str | os.PathLike[str], session: tf.compat.v1.Session | None = None
) -> dict[str, float]:
    """Sets the variables of a compressed Lingvo task from a checkpoint of its dense version.

    Each compressed matrix is fitted to its dense one, and its relative error is printed. All other
    variables are copied. In graph mode, call this function after the variables are initialised.

    Args:
        task: The task, or any layer, whose variables are set.
        checkpoint: The dense checkpoint: its folder, its prefix or its `.index` file.
        session: The session to use in graph mode. Without it, the default session is used.

    Returns:
        A dict from each compressed matrix's path to its relative error, which is the norm of its
            difference from the dense matrix, over the norm of that matrix.

    Raises:
        ValueError: If the checkpoint cannot be read, lacks a variable or has it in another shape,
            or if graph mode has no session. No variable is changed then.

    Examples:
        >>> cell = rnn_cell.LSTMCellSimple.Params().Set(num_input_nodes=4, num_output_nodes=8)
        >>> dense = rnn_layers.FRNN.Params().Set(name="rnn", cell=cell).Instantiate()
        >>> checkpoint = tf.compat.v1.train.Saver(dense.vars.Flatten()).save(None, "./dense")
        >>> p = cpl.LSTM.Params().Set(name="rnn", cell=cell)
        >>> p.structure = {"recurrent_kernel": cp.LowRank(2)}
        >>> errors = cpl.warm_start(p.Instantiate(), checkpoint)
        rnn.kernel: relative error 0.0%
        rnn.recurrent_kernel: relative error ...%
    """
    stored, values, errors = checkpoints.read(checkpoint), [], {}

    def read(name: str, *shape: int) -> np.ndarray:
        if name not in stored:
            raise ValueError(f"{checkpoint} has no variable {name!r}; {suggestion(name, stored)}")
        if shape and stored[name].shape != shape:
            raise ValueError(
                f"{name} has the shape {stored[name].shape} in {checkpoint}, not {shape}."
            )
        return stored[name]

    for layer in descendants(task):
        own = {k: v for k, v in layer._private_vars.items() if not re.search("mask.*_layout$", k)}
        renamed = _renamed(layer, read)
        for name, slot in slots(layer).items():
            structure, shape, sizes = slot.structure, slot.shape, slot.layout.sizes
            dense = renamed[name] if name in renamed else read(slot.dense_name, *slot.stack, *sizes)
            with tracing.eagerly():
                dense = np.array([slot.layout.matrix(each) for each in dense.reshape(-1, *sizes)])
                repeats = [structure.from_dense(each.astype(np.float32), shape) for each in dense]
                fitted = np.array([structure.to_dense(each, shape) for each in repeats])
            theta = slot.stacked(repeats)
            errors[f"{layer.path}.{name}"] = relative_error(fitted, dense)
            values += [(own.pop(slot.names[key]), value) for key, value in theta.items()]
        for name, variable in own.items():
            stored_as = variable.name.removesuffix(":0")
            value = renamed[name] if name in renamed else read(stored_as, *variable.shape)
            values.append((variable, value))
    _assign(values, session)  # Only now, so that an error above changes nothing.
    for name, error in errors.items():
        print(f"{name}: relative error {error:.1%}")
    return errors


def _assign(
    values: Sequence[tuple[tf.Variable, np.ndarray]], session: tf.compat.v1.Session | None
) -> None:
    if tf.executing_eagerly():
        for variable, value in values:
            variable.assign(tf.cast(value, variable.dtype))
        return
    if (session := session or tf.compat.v1.get_default_session()) is None:
        raise ValueError("In graph mode warm_start needs a session; pass session=....")
    for variable, value in values:
        session.run(variable.initializer, {variable.initializer.inputs[1]: value})


def _renamed(layer: BaseLayer, read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
    """The dense weights of a `StandIn`, for all of its repeats."""
    if not isinstance(layer, StandIn):
        return {}
    slot = next(iter(slots(layer).values()))

    def of_repeat(index: tuple[int, ...]) -> dict[str, np.ndarray]:
        return layer.DenseWeightsFrom(lambda name: read(name)[index])

    return slot.stacked([of_repeat(index) for index in np.ndindex(slot.stack)])
