"""Brings a tf_keras model over to Keras 3, with the masks that tfmot gave it.

This module imports neither package: importing tfmot would change what `tf.keras` means for the
process.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import keras

import compressproj.importers.tf_keras.layers  # noqa: F401 (This registers them with Keras.)
from compressproj.compat.keras2 import OldModel, is_a
from compressproj.models import isolation


def from_tfmot(
    model: OldModel,
    custom_objects: Mapping[str, Any] | None = None,
    *,
    sample: Any = None,
    check: bool = True,
) -> keras.Model:
    """Converts a `tf_keras` model to Keras 3, and keeps the masks that tfmot gave it.

    tfmot is the TensorFlow Model Optimization Toolkit. A layer in its pruning wrapper keeps its
    mask, its schedule and its step in that schedule. In a model whose wrappers were stripped, the
    zeros are the mask of each matrix that has more than 2% of them. Warnings name anything that is
    left behind.

    Args:
        model: A Sequential or functional `tf_keras` model, wrapped or stripped.
        custom_objects: A dict from the name of each class of your own to its Keras 3 class.
        sample: Inputs for the check, in any form that `cp.compress` takes. Without them, the check
            uses seeded inputs.
        check: Whether to compare the copy's outputs with those of `model`, on a few rows.

    Returns:
        An uncompiled Keras 3 model, whose pruned matrices have the structure `Pruned`.

    Raises:
        ValueError: If `model` is not a `tf_keras` model, or has a layer that cannot be converted.
            Also if the check fails, in which case the message names the first layer that computes
            something else.

    Examples:
        >>> import tf_keras
        >>> dense = tf_keras.layers.Dense(4, kernel_initializer="identity", name="hidden")
        >>> stripped = tf_keras.Sequential([tf_keras.Input((4,)), dense])
        >>> cp.from_tfmot(stripped).get_layer("hidden").structure
        Pruned(0.75)
    """
    # The converter is loaded here, so that no change in Keras that breaks it breaks anything else.
    from compressproj.importers.tf_keras import comparison, graph, weights

    if not is_a(model, "Layer"):
        raise ValueError(f"from_tfmot needs a tf_keras model, got {type(model)}; use cp.compress.")
    if not is_a(model, "Model"):
        raise ValueError(
            f"from_tfmot needs a model, got the layer {model.name!r}; put it in a "
            "tf_keras.Sequential, after an Input."
        )
    # New layers draw seeds, for weights that are then replaced. They also warn of such things as a
    # mask that ends at a layer, where it ended in tf_keras too.
    with isolation.preserved(), warnings.catch_warnings(action="ignore"):
        migration = graph.Migration(model, custom_objects or {})
        small = weights.pruned_model(model, migration)
    if check:
        comparison.check(model, small, migration, sample)
    for note in migration.notes:
        warnings.warn(note, stacklevel=2)
    return small
