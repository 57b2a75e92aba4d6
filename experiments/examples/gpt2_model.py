"""GPT-2 in stock Keras layers, with the weights of a Hugging Face checkpoint."""

import json
from pathlib import Path

import keras
from keras import layers, ops
from safetensors.numpy import load_file


def load(folder: Path, length: int) -> keras.Model:
    """Builds a model from `length` token indices to logits. Its softmax shares the embedding."""
    config = json.loads((folder / "config.json").read_text("utf-8"))
    stored = {
        k.removeprefix("transformer."): v
        for k, v in load_file(folder / "model.safetensors").items()
    }
    size, heads = config["n_embd"], config["n_head"]

    def apply(layer: layers.Layer, source: str, x: keras.KerasTensor) -> keras.KerasTensor:
        y = layer(x)
        layer.set_weights(
            [stored[f"{source}.{name}"] for name in ("weight", "bias")[: len(layer.weights)]]
        )
        return y

    def dense(
        source: str, name: str, x: keras.KerasTensor, activation: str | None = None
    ) -> keras.KerasTensor:
        units = len(stored[f"{source}.bias"])
        return apply(layers.Dense(units, activation, name=name), source, x)

    def normalize(source: str, x: keras.KerasTensor) -> keras.KerasTensor:
        name = source.replace(".", "_")
        return apply(
            layers.LayerNormalization(epsilon=config["layer_norm_epsilon"], name=name), source, x
        )

    ids = keras.Input((length,), dtype="int32")
    tokens = layers.ReversibleEmbedding(config["vocab_size"], size, name="tokens")
    x = apply(tokens, "wte", ids)
    positions = ops.cumsum(ops.ones_like(ids), 1) - 1
    x += apply(layers.Embedding(config["n_positions"], size, name="positions"), "wpe", positions)
    for n in range(config["n_layer"]):
        mixed = dense(f"h.{n}.attn.c_attn", f"block{n}_qkv", normalize(f"h.{n}.ln_1", x))
        q, k, v = (
            ops.reshape(t, (-1, length, heads, size // heads)) for t in ops.split(mixed, 3, -1)
        )
        attended = ops.reshape(
            ops.dot_product_attention(q, k, v, is_causal=True), (-1, length, size)
        )
        x += dense(f"h.{n}.attn.c_proj", f"block{n}_out", attended)
        wide = dense(f"h.{n}.mlp.c_fc", f"block{n}_up", normalize(f"h.{n}.ln_2", x))
        x += dense(f"h.{n}.mlp.c_proj", f"block{n}_down", ops.gelu(wide, approximate=True))
    return keras.Model(ids, tokens(normalize("ln_f", x), reverse=True), name="gpt2")
