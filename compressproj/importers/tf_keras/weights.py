"""Fills a rebuilt model with the old weights, and gives it the masks and schedules of tfmot."""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import keras2
from compressproj.compat.keras2 import OldLayer, OldModel, is_a
from compressproj.converting import compressing
from compressproj.core.shapes import Shape
from compressproj.core.theta import Theta
from compressproj.importers.tf_keras import maker
from compressproj.importers.tf_keras.graph import Migration
from compressproj.layers import counterparts
from compressproj.models import isolation, tree
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid
from compressproj.pruning.scores import Magnitude
from compressproj.structures import Dense, Pruned, Structure
from compressproj.structures.block_sparse import blocks_of, sparsity_of
from compressproj.structures.matrices import Held

_STRIPPED = 0.02  # A matrix with a larger share of zeros was pruned.
# These layers have what they have learnt in their configs.
_WITHOUT_WEIGHTS = ("IndexLookup", "TextVectorization", "Discretization")


class _Pair(NamedTuple):
    old: tf.Variable
    new: keras.Variable
    custom: bool  # This is true in a layer whose class the user gave.


class _Target(NamedTuple):
    """What a matrix becomes: a structure, and the entries of `theta` that tell how it is pruned."""

    structure: Structure
    state: Theta


def pruned_model(old: OldModel, migration: Migration) -> keras.Model:
    """Returns a copy of `migration.model` that has the weights of `old`, and is pruned like it."""
    targets, unmasked = _take_weights(old, migration)
    small, left = _compressed(migration.model, _own_recurrent_layers(migration) | targets)
    if lost := unmasked + left:
        migration.notes.append(f"These keep their zeros, but no mask: {', '.join(lost)}.")
    return small


def _take_weights(model: OldModel, migration: Migration) -> tuple[dict[str, _Target], list[str]]:
    """Copies the weights, and the states of stateful layers, into the new model.

    It returns the target of each pruned matrix, and the paths of any pruned weights that are not
    matrices.
    """
    pairs = _paired(migration)
    wrappers = [layer for layer in keras2.all_layers(model) if keras2.is_wrapper(layer)]
    pruned = {id(w): (mask, each) for each in wrappers for w, mask, _ in each.pruning_vars}
    if wrappers:
        candidates = {id(p.new): p for p in pairs if id(p.old) in pruned}
    else:  # Other weights, such as the slopes of a PReLU, have zeros that must be free to change.
        names = ("kernel", "embeddings")
        candidates = {id(p.new): p for p in pairs if p.custom or p.new.name.endswith(names)}

    # Each mask is assigned to its variable first, so that reading the matrix arranges it alike.
    for old, new, _ in candidates.values():
        new.assign(pruned[id(old)][0].numpy() if wrappers else old.numpy() != 0)
    targets: dict[str, _Target] = {}
    for name, matrix in _matrices(migration.model).items():
        if pair := candidates.pop(id(matrix.source), None):
            flags = matrix.dense() != 0
            if wrappers or 0 < flags.mean() < 1 - _STRIPPED:
                wrapper = pruned[id(pair.old)][1] if wrappers else None
                targets[name] = _pruned(flags, matrix.shape, wrapper)
    for old, new, _ in pairs:
        new.assign(old.numpy() * pruned[id(old)][0].numpy() if id(old) in pruned else old.numpy())
    for old, new in migration.made.values():
        if isinstance(new, keras.layers.Normalization):
            new.finalize_state()  # It reads its new weights only now.
        for state, variable in zip(states(old), isolation.carried(new), strict=False):
            variable.assign(tf.cast(state, variable.dtype))
    return targets, [pair.new.path for pair in candidates.values() if wrappers]


def _own_recurrent_layers(migration: Migration) -> dict[str, _Target]:
    """Returns a dense target for each recurrent layer that must become one of ours.

    Once saved, a recurrent layer of Keras 3 hands no mask on, and `SimpleRNN` has lost its activity
    regularizer. Our layers keep both.
    """
    return {
        f"{path}/kernel": _Target(Dense(), {})
        for path, layer in tree.walk(migration.model)
        if isinstance(layer, keras.layers.RNN)
        and ((migration.masked and layer.return_sequences) or layer.activity_regularizer)
        and counterparts.find(layer)
    }


def _compressed(dense: keras.Model, targets: dict[str, _Target]) -> tuple[keras.Model, list[str]]:
    """Returns a copy with exactly the targets' masks, and the matrices that had to stay dense."""
    structures = {name: structure for name, (structure, _) in targets.items()}
    # The weights and masks that `compress` fits are replaced below.
    small = compressing.compress(dense, structures, check=False)
    states = {name: dict(state) for name, (_, state) in targets.items() if state}
    originals = _matrices(dense)
    for path, layer in tree.walk(small):
        for name, matrix in tree.structured_matrices(layer).items():
            if (key := f"{path}/{name}") in states:
                for entry, value in (states.pop(key) | {"w": originals[key].dense()}).items():
                    matrix.theta[entry].assign(value)
    return small, list(states)


def _matrices(model: keras.Model) -> dict[str, Held]:
    layers = tree.walk(model)
    return {f"{path}/{n}": m for path, layer in layers for n, m in tree.matrices(layer).items()}


def _pruned(flags: np.ndarray, shape: Shape, wrapper: "OldLayer | None") -> _Target:
    """Returns the target that keeps the weights in `flags`. A stripped model has no `wrapper`."""

    def blocks(block: tuple[int, int]) -> tf.Tensor | None:
        grid = Grid(shape.inputs, shape.groups, shape.units, block)
        pooled = blocks_of(flags, grid)
        return pooled if np.array_equal(grid.weights(pooled), flags) else None

    # tfmot's blocks may straddle a gate. In that case, and in a stripped model, the largest blocks
    # that fit the mask are taken.
    tried = [tuple(wrapper.block_size)] if wrapper else []
    tried += [(h, w) for w in (16, 8, 4, 2, 1) for h in (16, 8, 4, 2, 1)]
    block, kept = next((b, found) for b in tried if (found := blocks(b)) is not None)
    state = {"mask": masks.pack(kept)}
    if not wrapper or getattr(wrapper, "sparsity_m_by_n", None):
        return _Target(Pruned(sparsity_of(int(np.sum(kept)), int(np.size(kept))), block), state)
    score = Magnitude(pooling="max" if wrapper.block_pooling_type == "MAX" else "mean")
    structure = Pruned(wrapper.pruning_schedule, block, score=score)
    return _Target(structure, state | {"step": np.int32(max(int(wrapper.pruning_step), 0))})


def _paired(migration: Migration) -> list[_Pair]:
    """Returns the pairs of all layers.

    It first freezes the new layers whose old ones were frozen, since that changes the order of
    their weights.
    """
    made = list(migration.made.values())
    for old, new in made:
        _freeze_like(old, new)
    pairs = []
    for old, new in made:
        custom = migration.maker.is_custom(old)
        if custom or not (keras2.is_graph(old) or is_a(old, "TimeDistributed", *_WITHOUT_WEIGHTS)):
            pairs += [_Pair(*pair, custom) for pair in _of_layer(old, new)]
    return list({id(pair.new): pair for pair in pairs}.values())


def states(old: OldLayer) -> list[tf.Variable]:
    if is_a(old, "Bidirectional"):
        return states(old.forward_layer) + states(old.backward_layer)
    return tf.nest.flatten(old.states) if is_a(old, "RNN") and old.stateful else []


def _freeze_like(old: OldLayer, new: Layer) -> None:
    """Freezes `new` and every layer inside it, if `old` is frozen.

    A layer that is constructed as frozen does not pass that on to the layers inside it.
    """
    for layer in () if old.trainable else tree.layers(new):
        layer.trainable = False


def _of_layer(old: OldLayer, new: Layer) -> list[tuple[tf.Variable, keras.Variable]]:
    """Sublayers are paired by their attributes, and all other weights by their order."""
    _freeze_like(old, new)
    pairs = []
    for name, part in vars(old).items():
        if is_a(part, "Layer") and isinstance(vars(new).get(name), Layer):
            pairs += _of_layer(keras2.unwrapped(part), vars(new)[name])
    wrappers = [layer for layer in keras2.all_layers(old) if keras2.is_wrapper(layer)]
    done = {id(variable) for pair in pairs for variable in pair}
    done |= {id(w.pruning_step) for w in wrappers}
    done |= {id(v) for w in wrappers for _, *own in w.pruning_vars for v in own}
    given = [weight for weight in old.weights if id(weight) not in done]
    taken = [w for w in [*new.trainable_weights, *new.non_trainable_weights] if id(w) not in done]
    shapes = [[tuple(weight.shape) for weight in weights] for weights in (given, taken)]
    if shapes[0] != shapes[1]:
        cause = f"its weights have the shapes {shapes[0]}, but in Keras 3 {shapes[1]}"
        raise maker.refusal(old, ValueError(cause))
    return [*pairs, *zip(given, taken, strict=True)]
