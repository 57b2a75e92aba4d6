"""Brings a tf_keras model over to Keras 3, with the masks that tfmot gave it.

It imports neither package: importing tfmot would change what `tf.keras` means for the process.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from compressproj.models import compressing, legacy, tree
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid
from compressproj.pruning.schedules import as_schedule
from compressproj.pruning.scores import Magnitude
from compressproj.structures import Pruned, Shape
from compressproj.structures.block_sparse import blocks_of, sparsity_of

_STRIPPED = 0.02  # A matrix with a larger share of zeros was pruned.


def is_legacy(model: Any) -> bool:
    return any(cls.__module__.startswith("tf_keras.") for cls in type(model).__mro__)


def from_tfmot(model: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """A Keras 3 copy of a Sequential or functional tf_keras model, with its masks.

    A wrapped layer keeps its mask, its schedule and its place in that. In a stripped model the
    zeros are the mask. `custom_objects` gives the Keras 3 class for each layer class of one's own.
    """
    if not is_legacy(model):
        raise ValueError(f"from_tfmot needs a tf_keras model, got {type(model)}; use cp.compress.")
    translation = legacy.Translation(custom_objects or {})
    dense = translation.model(model)
    weights = translation.weights
    wrappers = [layer for layer in model.submodules if legacy.is_wrapper(layer)]
    pruned = {
        id(w): (mask.numpy(), wrapper)
        for wrapper in wrappers
        for w, mask, _ in wrapper.pruning_vars
    }

    # A mask takes the same way into a matrix as its weights do.
    for old, new in weights:
        new.assign(pruned[id(old)][0] if id(old) in pruned else old.numpy() != 0)
    held = _matrices(dense)
    flags = {name: matrix.dense() != 0 for name, matrix in held.items()}
    for old, new in weights:
        new.assign(old.numpy() * pruned[id(old)][0] if id(old) in pruned else old.numpy())

    wrapper_of = {id(new): pruned[id(old)][1] for old, new in weights if id(old) in pruned}
    plan, states = {}, {}
    for name, matrix in held.items():
        wrapper = wrapper_of.get(id(matrix.source))
        if wrapper or (not wrappers and flags[name].mean() < 1 - _STRIPPED):
            plan[name], states[name] = _pruned(flags[name], matrix.shape, wrapper)
    with warnings.catch_warnings(action="ignore"):  # Its fit is replaced below.
        small = compressing.compress(dense, plan, check=False)
    originals = _matrices(dense)  # Read again: `held` has the masks.
    for path, layer in tree.walk(small):
        for name, matrix in tree.structured_matrices(layer).items():
            if (key := f"{path}/{name}") in states:
                for entry, value in (states.pop(key) | {"w": originals[key].dense()}).items():
                    matrix.theta[entry].assign(value)
    if states:
        warnings.warn(f"These keep their zeros, but no mask: {', '.join(states)}.", stacklevel=2)
    return small


def _matrices(model: Any) -> dict[str, tree.Held]:
    layers = tree.walk(model)
    return {f"{path}/{n}": m for path, layer in layers for n, m in tree.matrices(layer).items()}


def _pruned(flags: np.ndarray, shape: Shape, wrapper: Any) -> tuple[Pruned, dict[str, Any]]:
    def blocks(block: tuple[int, int]) -> tf.Tensor | None:
        grid = Grid(shape.inputs, shape.groups, shape.units, block)
        pooled = blocks_of(flags, grid)
        return pooled if np.array_equal(grid.weights(pooled), flags) else None

    # tfmot's blocks may straddle a gate. Then, and when stripped, the largest that fit are taken.
    tried = [tuple(wrapper.block_size)] if wrapper else []
    tried += [(h, w) for w in (16, 8, 4, 2, 1) for h in (16, 8, 4, 2, 1)]
    block, kept = next((b, found) for b in tried if (found := blocks(b)) is not None)
    state = {"mask": masks.pack(kept)}
    if wrapper is None or getattr(wrapper, "sparsity_m_by_n", None):
        return Pruned(sparsity_of(int(np.sum(kept)), int(np.size(kept))), block), state
    score = Magnitude(pooling="max" if wrapper.block_pooling_type == "MAX" else "mean")
    structure = Pruned(as_schedule(wrapper.pruning_schedule), block, score=score)
    return structure, state | {"step": np.int32(max(int(wrapper.pruning_step), 0))}
