"""Finds the matrices among the variables of a checkpoint."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from compressproj.compat import checkpoints
from compressproj.compat.checkpoints import MASK_FORMAT
from compressproj.core.shapes import Shape
from compressproj.reporting.inventory import Contents
from compressproj.structures import Pruned
from compressproj.structures.matrices import Held

_TRAINING_STATE = re.compile(
    r"(^|/)(optimizer|\.OPTIMIZER_SLOT|Adam|adam|Adagrad|Adadelta|Momentum|RMSProp|SGD|ExponentialMovingAverage"
    r"|(proj_)?(mask|threshold)|c_mask_tfvar|pruning_vars/\d+/[12]|beta[12]_power)(_\w+)?(/|$)"
)
# What a method of pruning remembers, in a Lingvo layer that has a mask of ours.
_PRUNING_STATE = re.compile(r"[/_](gradient|early|movement|previous|earlier|sum)(_\d+)?/var$")


@functools.singledispatch
def named_contents(source: object) -> tuple[str, Contents] | None:
    """The name and the weights of what has no Keras layers. The Lingvo adapter adds its own."""
    return None


@named_contents.register
def _of_checkpoint(source: str | os.PathLike) -> tuple[str, Contents]:
    return Path(source).name, contents(checkpoints.read(source))


def contents(variables: Mapping[str, np.ndarray]) -> Contents:
    found: Contents = {}
    pruned = {_scope(name) for name in variables if name.endswith("_layout/var")}
    for name, value in variables.items():
        if value.dtype.kind not in "fV" or not value.ndim or not value.size:
            continue
        if _TRAINING_STATE.search(name) or (_PRUNING_STATE.search(name) and _scope(name) in pruned):
            continue
        if value.dtype.kind == "V":  # NumPy knows bfloat16 only as plain bytes.
            value = value.astype(np.float32)
        if value.ndim > 1 and "bias" not in name:
            found[name.removesuffix("/var")] = {"matrix": _masked(name, value, variables)}, []
        else:
            found[name.removesuffix("/var")] = {}, [value]
    return found


def _scope(name: str) -> str:
    return name.removesuffix("/var").rpartition("/")[0]


def _masked(name: str, w: np.ndarray, variables: Mapping[str, np.ndarray]) -> Held:
    """Looks for a mask where Lingvo's layers, model_pruning and tfmot keep theirs."""
    scope, own, suffix = re.findall(r"^(.*?)([^/]*)(/var|)$", name)[0]
    usual = {"w_proj": "proj_mask", "c_matrix_tfvar": "c_mask_tfvar"}.get(own, "mask")
    for stem in (f"{own}_mask", own.replace("weight_", "mask_"), usual):
        mask = variables.get(f"{scope}{stem}{suffix}")
        if mask is None or stem == own:
            continue
        if (layout := variables.get(f"{scope}{stem}_layout{suffix}")) is not None:
            return _under_bits(name, w, mask, layout)
        if mask.shape == w.shape:
            return Held.plain(w * (mask != 0))
    return Held.plain(w)


def _under_bits(name: str, w: np.ndarray, mask: np.ndarray, layout: np.ndarray) -> Held:
    """`w` under a mask of bits. Under a repeating layer, all three arrays lead with the repeats."""
    if layout.ndim > 1:
        repeats = zip(w, mask, layout, strict=True)
        return Held.plain(np.concatenate([_under_bits(name, *each).dense() for each in repeats]))
    if layout[0] != MASK_FORMAT:
        raise ValueError(
            f"{name} has a mask of the newer format {layout[0]}; upgrade compressproj."
        )
    shape = Shape(w.shape[0], w.shape[1], int(layout[3]))
    structure, theta = Pruned(0, tuple(layout[1:3])).freeze({"w": w, "mask": mask}, shape)
    return Held(structure, shape, theta)
