"""Finds the matrices among the variables of a checkpoint."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from compressproj.compat import checkpoints
from compressproj.core.theta import Arrays
from compressproj.reporting import stored_structures
from compressproj.reporting.inventory import Contents, Vectors
from compressproj.structures.matrices import Held

# Lingvo calls a variable "layer/name/var". A slot or an average of it has a longer name.
_OF_LINGVO = re.compile(r"(?:(.*)/)?([^/]+)/var")
_OPTIMIZER_STATE = re.compile(
    r"/var/|(^|/)(optimizer|\.OPTIMIZER_SLOT|Adam|adam|Adagrad|Adadelta|Momentum|RMSProp|SGD"
    r"|ExponentialMovingAverage|beta[12]_power)(_\w+)?(/|$)"
)
# Where model_pruning and tfmot keep their state outside Lingvo.
_PRUNING_STATE = re.compile(
    r"(^|/)((proj_)?(mask|threshold)|(old_)+weight|c_mask_tfvar|pruning_vars/\d+/[12])(_\w+)?(/|$)"
)
_OF_MODEL_PRUNING = re.compile(r"_tfvar$|alpha|block_matrices|linear_mixer")
# Lingvo's names for what is added or scales, and for moving statistics. Heads, tasks and repeats
# give these further axes.
_VECTOR = re.compile(
    r"(.*_)?(bias|scale|beta|gamma)(_\d+|_var)?|(bias|ln_scale|moving|ema|shaped_attn)_.*"
    r"|b|b[io]|b_[nur]|b_proj|.*_b|g|w[io]_s|wrb|hidden_var|sum_weight|.*_vector_cell"
)
# Lingvo's names for the projections of its attention.
_TO_HEADS = (
    "query",
    "key",
    "value",
    "qkv",
    "qk",
    "kv",
    "pos_proj",
    "key_pos_proj",
    "value_pos_proj",
)
_FROM_HEADS = ("post", "w_mix_heads")


@functools.singledispatch
def named_contents(source: object) -> tuple[str, Contents] | None:
    """The name and the weights of what has no Keras layers. The Lingvo adapter adds its own."""
    return None


@named_contents.register
def _of_checkpoint(source: str | os.PathLike) -> tuple[str, Contents]:
    return Path(source).name, contents(checkpoints.read(source))


def contents(variables: Mapping[str, np.ndarray]) -> Contents:
    """One entry for each Lingvo layer, and one for each variable of another framework."""
    found: Contents = {}
    layers: dict[str, Arrays] = {}
    for name, value in variables.items():
        if _OPTIMIZER_STATE.search(name):
            continue
        if match := _OF_LINGVO.fullmatch(name):
            layers.setdefault(match[1] or match[2], {})[match[2]] = value
        elif _is_floating(value) and value.ndim and not _PRUNING_STATE.search(name):
            is_matrix = value.ndim > 1 and "bias" not in name
            found[name] = ({"matrix": _masked(name, variables)}, []) if is_matrix else ({}, [value])
    for scope, own in sorted(_rejoined(layers).items()):
        matrices = stored_structures.take_matrices(scope, own)
        plain, vectors = sort_out(
            {k: v for k, v in own.items() if _is_floating(v) and (v.ndim or _VECTOR.fullmatch(k))}
        )
        for name, held in plain.items():
            shared = stored_structures.matrix_name(name)
            matrices[name if shared in matrices else shared] = _with_heads_joined(scope, held)
        if matrices or vectors:
            found[scope] = stored_structures.with_gates(matrices), vectors
    return found


def sort_out(own: Arrays, stack: tuple[int, ...] = ()) -> tuple[dict[str, Held], Vectors]:
    """The matrices and the vectors among the uncompressed weights of one Lingvo layer.

    `stack` holds the axes that repeating layers put in front, if they are known.
    """
    matrices, vectors = {}, []
    names = matrix_names({name: value.shape[len(stack) :] for name, value in own.items()})
    for name, value in own.items():
        if name not in names:
            vectors.append(value)
            continue
        for index in np.ndindex(stack) if value.size else ():
            matrices["/".join([name, *map(str, index)])] = Held.plain(value[index])
    return matrices, vectors


def matrix_names(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Which of the uncompressed weights of one Lingvo layer are matrices."""
    # Transformer-XL's attention has two biases for each head.
    per_head = ("u", "v") if "u" in shapes and shapes["u"] == shapes.get("v") else ()
    found = []
    for name, sizes in shapes.items():
        wide = sum(size > 1 for size in sizes) > 1 or name.startswith("w") or "kernel" in name
        if len(sizes) > 1 and wide and not _VECTOR.fullmatch(name) and name not in per_head:
            found.append(name)
    return found


def _with_heads_joined(scope: str, held: Held) -> Held:
    """Attention's `[width, heads, size]` as the matrix that a structure would store."""
    weight, layer = held.source, scope.rpartition("/")[2]
    if weight.ndim != 3 or layer not in (*_TO_HEADS, *_FROM_HEADS):
        return held
    flat = weight.reshape(len(weight), -1)
    return Held.plain(flat.T if layer in _FROM_HEADS else flat)


def _rejoined(layers: dict[str, Arrays]) -> dict[str, Arrays]:
    """model_pruning makes a structure's variables in a scope that repeats the layer's name."""
    joined = dict(layers)
    for scope, own in layers.items():
        inner = f"{scope}/{scope.rpartition('/')[2]}"
        has_dense = own.keys() & set(stored_structures.STOCK_NAMES)
        if has_dense and inner in layers and all(map(_OF_MODEL_PRUNING.search, layers[inner])):
            joined[scope] = own | joined.pop(inner)
    return joined


def _is_floating(value: np.ndarray) -> bool:
    """By the name, since NumPy does not count bfloat16 among its floats."""
    return "float" in value.dtype.name and value.size > 0


def _masked(name: str, variables: Mapping[str, np.ndarray]) -> Held:
    """Looks for a mask where model_pruning and tfmot keep theirs."""
    w, (scope, slash, own) = variables[name], name.rpartition("/")
    usual = {"w_proj": "proj_mask", "c_matrix_tfvar": "c_mask_tfvar"}.get(own, "mask")
    for stem in (f"{own}_mask", own.replace("weight_", "mask_"), usual):
        mask = variables.get(f"{scope}{slash}{stem}")
        if mask is not None and stem != own and mask.shape == w.shape:
            return Held.plain(np.where(mask != 0, w, np.zeros_like(w)))
    return Held.plain(w)
