"""Gives each matrix a learning rate that suits the number of inputs that its outputs sum."""

import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat.optimizers import OwnRates
from compressproj.core.checks import whole_number
from compressproj.core.theta import Number
from compressproj.models import tree
from compressproj.structures.matrices import Held
from compressproj.training import optimizers
from compressproj.training.optimizers import Given

_Share = tuple[keras.Variable, Callable[[], Number]]


def rates_by_fan_in(optimizer: Given, layers: Layer | Sequence[Layer], fan_in: int = 48) -> Given:
    """Lowers the learning rate of wide matrices, and raises it again as they are pruned.

    A matrix's *fan-in* is the number of weights that one of its outputs keeps, on average. Adam
    moves every weight by about its learning rate, so an output moves in proportion to its fan-in.
    One rate is therefore too high for a dense matrix, or too low for a pruned one. After this call,
    a matrix whose fan-in f exceeds `fan_in` learns at `fan_in / f` of the optimizer's rate.

    Embeddings, vectors, other layers and the weight decay keep the optimizer's own rate, which can
    now be several times as high as before. The optimizer's config does not change, so one that is
    loaded from a file needs this call again.

    Args:
        optimizer: A Keras optimizer such as Adam, before its first step is traced. It may wrap
            others, and may have been given to `cp.kept_only`.
        layers: The layer, or the list of layers, whose matrices get their own rates. Leave out a
            model's last layer, which learns best at the full rate.
        fan_in: The largest fan-in that still learns at the optimizer's rate.

    Returns:
        The same optimizer, changed in place.

    Raises:
        ValueError: If `optimizer` is not a Keras optimizer, a layer is not built, or `fan_in` is
            not a positive whole number.

    Examples:
        >>> lstm = rc.LSTM(128, cp.Pruned(0.9, block=(4, 16)))
        >>> model = keras.Sequential([keras.Input((None, 32)), lstm, keras.layers.Dense(8)])
        >>> model.compile(cp.rates_by_fan_in(keras.optimizers.Adam(0.03), lstm), "mse")
        >>> _ = model.fit(np.ones((4, 2, 32)), np.ones((4, 8)), verbose=0)
    """
    optimizers.check(optimizer)
    fan_in = whole_number("fan_in", fan_in)
    shares: list[_Share] = []
    for given in layers if isinstance(layers, Sequence) else [layers]:
        tree.check_model(given, "Each of layers")
        for _, layer in tree.walk(given):
            for name, matrix in tree.matrices(layer).items():
                shares += [] if name == "embeddings" else _shares(matrix, fan_in)
    for each in optimizers.unwrapped(optimizer):
        for variable, share in shares:
            OwnRates.on(each).give(variable, share)
    return optimizer


def hidden_layers(model: Layer) -> list[Layer]:
    """All the layers with matrices but the last, which is taken to make the outputs."""
    return [layer for _, layer in tree.walk(model) if tree.matrices(layer)][:-1]


def _shares(matrix: Held, fan_in: int) -> list[_Share]:
    """Each weight of the matrix, with a function that gives its share of the rate."""
    structure, shape, theta, source = matrix
    if isinstance(source, keras.Variable):  # The layer is not one of ours.
        return [(source, lambda: min(fan_in / shape.inputs, 1.0))]

    def share(key: str) -> tf.Tensor:
        own = tf.cast(structure.fan_in(theta, shape, key), tf.float32)
        return fan_in / tf.maximum(own, fan_in)

    keys = [key for key, variable in structure.variables(shape).items() if variable.trainable]
    return [(theta[key], functools.partial(share, key)) for key in keys]
