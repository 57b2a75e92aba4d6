"""The Transformer of the language task: causal, with a window and rotary positions.

Each block adds two terms to its input x. With a window, and with positions that count only as
distances, the model streams for ever.

    x += output(attend(rotate(query(h)), rotate(key(h)), value(h)))    h = normalize(x)
    x += down(relu(up(normalize(x))))
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor

import compressproj as cp
from compressproj.layers.attention import Attend

from . import base

BLOCKS = "block_*"  # This glob matches all the matrices of the blocks.
HEADS = 4
_WIDENING = 4  # A feed-forward layer has this many times the model's units.


def head_size(hidden: int, heads: int) -> int:
    """A head's share of the units, rounded to the pairs that rotary positions turn.

    So a control can have any width, and need not jump by twice the heads.
    """
    if hidden < 2 * heads:
        raise ValueError(
            f"{heads} heads need hidden = {2 * heads} or more, got {hidden}; raise hidden, or "
            "lower heads."
        )
    return 2 * ((hidden + heads) // (2 * heads))


def block_weights(hidden: int, heads: int) -> int:
    return hidden * (4 * heads * head_size(hidden, heads) + 2 * _WIDENING * hidden)


def blocks(
    x: KerasTensor,
    count: int,
    heads: int,
    context: int,
    dropped: Callable[[KerasTensor, str], KerasTensor],
    drawn: Callable[[str], dict[str, Any]],
) -> KerasTensor:
    """Passes x through the blocks and a last norm. A token attends to `context`, itself included.

    `dropped` applies a dropout of the given name, and `drawn` gives a matrix's initializer.
    """
    hidden, size = x.shape[-1], head_size(x.shape[-1], heads)

    def project(x: KerasTensor, units: int, name: str, **options: Any) -> KerasTensor:
        return cp.ProjectionLayer(units, name=name, **drawn("kernel"), **options)(x)

    def attention(x: KerasTensor, name: str) -> KerasTensor:
        h = keras.layers.LayerNormalization(name=f"{name}_norm")(x)
        q, k, v = (
            keras.layers.Reshape((-1, heads, size))(project(h, heads * size, f"{name}_{role}"))
            for role in ("query", "key", "value")
        )
        q, k = cp.Rotary(name=f"{name}_query_rotary")(q), cp.Rotary(name=f"{name}_key_rotary")(k)
        mixed = Attend(before=context - 1, after=0, name=name)(q, k, v)
        joined = keras.layers.Reshape((-1, heads * size))(mixed)
        return dropped(project(joined, hidden, f"{name}_output"), f"{name}_dropout")

    def feed_forward(x: KerasTensor, name: str) -> KerasTensor:
        h = keras.layers.LayerNormalization(name=f"{name}_norm")(x)
        wide = project(h, _WIDENING * hidden, f"{name}_up", activation="relu")
        return dropped(project(wide, hidden, f"{name}_down"), f"{name}_dropout")

    for index in range(count):
        x += attention(x, f"block_{index}_attention")
        x += feed_forward(x, f"block_{index}_feed_forward")
    return keras.layers.LayerNormalization(name="norm")(x)


def is_one(model: keras.Model) -> bool:
    return any(isinstance(layer, Attend) for layer in model.layers)


class Reader:
    """Gives a Transformer's logits chunk by chunk, as a stream of its file does.

    The Keras model carries no keys and values. So whole rows go through the blocks, a few at a time
    since each takes steps × steps scores, and only the softmax goes by chunks.
    """

    def __init__(self, model: keras.Model, length: int) -> None:
        self._softmax = model.layers[-1]
        trunk = keras.Model(model.input, self._softmax.input)
        signature = [tf.TensorSpec([None, length], tf.int32)]
        self._trunk = tf.function(trunk, input_signature=signature, autograph=False)
        heads = max(layer.output.shape[2] for layer in model.layers if isinstance(layer, Attend))
        each = length * (3 * heads * length + 2 * _WIDENING * trunk.output.shape[-1])
        self._rows = base.examples_at_once(model, each, length)

    def logits(self, ids: np.ndarray, chunk: int) -> Iterator[tf.Tensor]:
        groups = (ids[first : first + self._rows] for first in range(0, len(ids), self._rows))
        features = tf.concat([self._trunk(group) for group in groups], 0)
        for column in range(0, ids.shape[1], chunk):
            yield self._softmax(features[:, column : column + chunk])
