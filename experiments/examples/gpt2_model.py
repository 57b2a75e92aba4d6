"""GPT-2 in Keras, with the weights of a Hugging Face checkpoint."""

import json
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops
from safetensors.numpy import load_file

import compressproj as cp

# The keys of config.json that change what the model computes, with the values of GPT-2.
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Checkpoint(NamedTuple):
    weights: dict[str, np.ndarray]
    blocks: int
    heads: int
    width: int
    positions: int
    epsilon: float

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        config = json.loads((folder / "config.json").read_text("utf-8"))
        for key, value in _ASSUMED.items():
            if config.get(key, value) != value:
                raise ValueError(f"The model has {key} = {config[key]}, not {value}; give a GPT-2.")
        weights = {
            name.removeprefix("transformer."): np.asarray(weight, np.float32)
            for name, weight in load_file(folder / "model.safetensors").items()
        }
        keys = "n_layer", "n_head", "n_embd", "n_positions", "layer_norm_epsilon"
        return cls(weights, *(config[key] for key in keys))


def in_keras(checkpoint: Checkpoint) -> keras.Model:
    """Builds a model from token indices to logits. Its softmax shares the embedding."""
    stored, width, heads = checkpoint.weights, checkpoint.width, checkpoint.heads

    def apply(layer: layers.Layer, source: str, x: keras.KerasTensor) -> keras.KerasTensor:
        y = layer(x)
        layer.set_weights(
            [stored[f"{source}.{name}"] for name in ("weight", "bias")[: len(layer.weights)]]
        )
        return y

    def dense(source: str, name: str, x: keras.KerasTensor) -> keras.KerasTensor:
        return apply(layers.Dense(len(stored[f"{source}.bias"]), name=name), source, x)

    def normalize(source: str, x: keras.KerasTensor) -> keras.KerasTensor:
        name = source.replace(".", "_")
        return apply(layers.LayerNormalization(epsilon=checkpoint.epsilon, name=name), source, x)

    ids = keras.Input((None,), dtype="int32")
    tokens = layers.ReversibleEmbedding(len(stored["wte.weight"]), width, name="tokens")
    positions = layers.Embedding(checkpoint.positions, width, name="position_table")
    x = apply(tokens, "wte", ids) + apply(positions, "wpe", cp.Positions()(ids))
    for n in range(checkpoint.blocks):
        mixed = dense(f"h.{n}.attn.c_attn", f"block{n}_qkv", normalize(f"h.{n}.ln_1", x))
        q, k, v = (layers.Reshape((-1, heads, width // heads))(t) for t in ops.split(mixed, 3, -1))
        attended = layers.Reshape((-1, width))(ops.dot_product_attention(q, k, v, is_causal=True))
        x += dense(f"h.{n}.attn.c_proj", f"block{n}_out", attended)
        wide = dense(f"h.{n}.mlp.c_fc", f"block{n}_up", normalize(f"h.{n}.ln_2", x))
        x += dense(f"h.{n}.mlp.c_proj", f"block{n}_down", ops.gelu(wide, approximate=True))
    return keras.Model(ids, tokens(normalize("ln_f", x), reverse=True), name="gpt2")
