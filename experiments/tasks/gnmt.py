"""The translation model of Wu et al. (2016), and greedy decoding with it.

The encoder's first layer reads both ways. The decoder's first layer attends, and its context goes
to the layers above. From the third layer on, each adds its input to its output.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
import recurrent as rc

PAD, START, END = range(3)

# The same code builds the model on symbolic tensors, and translates on real ones.
_Tensor: TypeAlias = keras.KerasTensor | tf.Tensor
_Layers: TypeAlias = Mapping[str, keras.layers.Layer]
_States: TypeAlias = dict[str, list[_Tensor]]  # Each decoder layer has its state under its name.
_Dropout: TypeAlias = Callable[[_Tensor], _Tensor]


def build(sources: int, targets: int, hidden: int, depth: int, dropout: float) -> keras.Model:
    """Builds a model from source indices and the target indices so far, to logits."""
    options: dict[str, Any] = {
        "return_sequences": True,
        "return_state": True,
    }
    memory_dim = hidden if depth > 1 else 2 * hidden
    normal = keras.initializers.RandomNormal
    layers = [
        keras.layers.Embedding(sources, hidden, normal(stddev=0.5), name="source_embedding"),
        keras.layers.Embedding(targets, hidden, normal(stddev=0.5), name="target_embedding"),
        rc.LSTM(hidden, go_backwards=True, name="encoder_backward", **options),
        *(rc.LSTM(hidden, name=f"encoder_{i}", **options) for i in range(depth)),
        rc.AttentionLSTM(
            hidden, memory_dim=memory_dim, return_attention=True, name="decoder_0", **options
        ),
        *(rc.LSTM(hidden, name=f"decoder_{i}", **options) for i in range(1, depth)),
        cp.ProjectionLayer(targets, name="softmax"),
    ]

    def drop(x: _Tensor) -> _Tensor:
        return keras.layers.Dropout(dropout)(x) if dropout else x

    named = {layer.name: layer for layer in layers}
    source, target = (keras.Input((None,), dtype="int32", name=n) for n in ("source", "target"))
    logits, _ = _decode(named, target, *_encode(named, source, drop), {}, drop)
    return keras.Model([source, target], logits, name="translation_model")


def translator(model: keras.Model) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from padded sources to the likeliest words, chosen one after the other."""
    layers = {layer.name: layer for layer in model.layers}

    @tf.function(reduce_retracing=True, autograph=False)
    def step(
        words: tf.Tensor, memory: tf.Tensor, mask: tf.Tensor, state0: _States
    ) -> tuple[tf.Tensor, _States]:
        logits, state1 = _decode(layers, words[:, None], memory, mask, state0, tf.identity)
        return END + tf.argmax(logits[:, 0, END:], -1, tf.int32), state1

    def translate(source: np.ndarray) -> np.ndarray:
        memory, mask = _encode(layers, source, tf.identity)
        state = {
            name: [tf.zeros([len(source), size]) for size in layer.state_size]
            for name, layer in layers.items()
            if name.startswith("decoder")
        }
        words, ended = [tf.fill([len(source)], START)], np.zeros(len(source), bool)
        while not ended.all() and len(words) <= 2 * source.shape[1] + 5:
            word, state = step(words[-1], memory, mask, state)
            ended |= word.numpy() == END
            words.append(word)
        return np.stack(words[1:], 1)

    return translate


def _encode(
    layers: _Layers, source: _Tensor | np.ndarray, drop: _Dropout
) -> tuple[_Tensor, _Tensor]:
    mask, x = keras.ops.not_equal(source, PAD), drop(layers["source_embedding"](source))
    forward, backward = (layers[f"encoder_{n}"](x, mask=mask)[0] for n in (0, "backward"))
    x = keras.ops.concatenate([forward, keras.ops.flip(backward, 1)], -1)
    for index, name in enumerate(_upper(layers, "encoder")):
        y = layers[name](drop(x), mask=mask)[0]
        x = x + y if index else y
    return x, mask


def _decode(
    layers: _Layers,
    target: _Tensor,
    memory: _Tensor,
    mask: _Tensor,
    state0: _States,
    drop: _Dropout,
) -> tuple[_Tensor, _States]:
    x, context, _, *state = layers["decoder_0"](
        drop(layers["target_embedding"](target)),
        memory,
        initial_state=state0.get("decoder_0"),
        memory_mask=mask,
    )
    state1 = {"decoder_0": state}
    for name in _upper(layers, "decoder"):
        both = drop(keras.ops.concatenate([x, context], -1))
        y, *state1[name] = layers[name](both, initial_state=state0.get(name))
        x = y if len(state1) < 3 else x + y
    if len(state1) == 1:
        x = keras.ops.concatenate([x, context], -1)
    return layers["softmax"](drop(x)), state1


def _upper(layers: _Layers, side: str) -> list[str]:
    """The names of the layers above the first."""
    return [f"{side}_{i}" for i in range(1, len(layers)) if f"{side}_{i}" in layers]
