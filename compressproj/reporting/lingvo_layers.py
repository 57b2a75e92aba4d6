"""Gives a report the Keras counterparts of Lingvo layers, which it can time and export."""

import importlib.metadata
import sys
from collections.abc import Mapping

import keras
import numpy as np

from compressproj.core.nests import Nest
from compressproj.models import batches


def among(*models: object) -> bool:
    """Whether any is from Lingvo, or is a dict that holds such a model."""
    return any(among(*m.values()) if isinstance(m, Mapping) else _is_lingvo(m) for m in models)


def in_keras(model: object, sample: Nest) -> object:
    """`model`, or each one of a dict, converted if it is from Lingvo."""
    if isinstance(model, Mapping):
        return {name: in_keras(each, sample) for name, each in model.items()}
    if not _is_lingvo(model):
        return model
    # This package must not import the one that has `to_keras`.
    entries = importlib.metadata.entry_points(group="compressproj.lingvo")
    converted = entries["to_keras"].load()(model, paddings=_has_paddings(sample))
    converted.name = "-".join(layer.params.name for layer in keras.tree.flatten(model))
    return converted


def _is_lingvo(model: object) -> bool:
    """Whether `model` is a Lingvo layer, or a list that begins with one."""
    first = model[0] if isinstance(model, list | tuple) and model else model
    module = sys.modules.get("lingvo.core.base_layer")  # Lingvo need not be installed.
    return module is not None and isinstance(first, module.BaseLayer)


def _has_paddings(sample: Nest) -> bool:
    """Paddings are in a dict under that name, or are `[batch, time]` floats after the inputs."""
    if batches.is_dataset(sample):
        sample = next(batches.elements(sample), None)
    if isinstance(sample, Mapping):
        return "paddings" in sample
    if not isinstance(sample, list | tuple) or len(sample) < 2:
        return False
    if isinstance(sample[0], Mapping | tuple):  # These inputs come before their targets.
        return _has_paddings(sample[0])
    inputs, second = np.asarray(sample[0]), np.asarray(sample[1])
    return second.dtype.kind == "f" and second.ndim == 2 and second.shape == inputs.shape[:2]
