"""Pairs each variable of the tf_keras model with the one that stands for it in Keras 3."""

from typing import NamedTuple

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat.keras2 import OldLayer, all_layers, is_a, is_graph, is_wrapper, unwrapped
from compressproj.importers.tf_keras import maker
from compressproj.importers.tf_keras.graph import Migration
from compressproj.models import isolation, tree

# These layers have what they have learnt in their configs.
_WITHOUT_WEIGHTS = ("IndexLookup", "TextVectorization", "Discretization")


class Pair(NamedTuple):
    old: tf.Variable
    new: keras.Variable
    custom: bool  # This is true in a layer whose class the user gave.


def paired(migration: Migration) -> list[Pair]:
    """Returns the pairs of all layers.

    It first freezes the new layers whose old ones were frozen, since that changes the order of
    their weights.
    """
    made = list(migration.made.values())
    for old, new in made:
        _freeze_like(old, new)
    pairs = []
    for old, new in made:
        custom = migration.is_custom(old)
        if custom or not (is_graph(old) or is_a(old, "TimeDistributed", *_WITHOUT_WEIGHTS)):
            pairs += [Pair(*pair, custom) for pair in _of_layer(old, new)]
    return list({id(pair.new): pair for pair in pairs}.values())


def finish(migration: Migration) -> None:
    """Copies the states of stateful layers, and has each `Normalization` read its new weights."""
    for old, new in migration.made.values():
        if isinstance(new, keras.layers.Normalization):
            new.finalize_state()
        for state, variable in zip(states(old), isolation.carried(new), strict=False):
            variable.assign(tf.cast(state, variable.dtype))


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
            pairs += _of_layer(unwrapped(part), vars(new)[name])
    wrappers = [layer for layer in all_layers(old) if is_wrapper(layer)]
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
