"""Flags a model whose pruning did not do what was meant."""

import keras

from compressproj.training.shortfalls import shortfalls


def of(model: keras.layers.Layer) -> list[str]:
    """A sentence for each kind of trouble. A healthy model has none."""
    return shortfalls(model)
