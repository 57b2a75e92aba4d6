"""The example that ships GPT-2, on a tiny model with random weights."""

import json
import math

import compressproj_runtime as rt
import numpy as np
import pytest
from scipy.special import log_softmax

from experiments.examples import distilgpt2

pytest.importorskip("onnxruntime")
pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.numpy")

WORDS, WIDTH = 100, 32
CONFIG = {
    "n_layer": 2,
    "n_head": 2,
    "n_embd": WIDTH,
    "n_positions": 128,
    "layer_norm_epsilon": 1e-5,
}


@pytest.fixture
def command(tmp_path, rng):
    """Writes a model and a text of random words, and returns the arguments that name them."""
    weights = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (128, WIDTH)}
    weights = {name: rng.normal(0, 0.2, shape) for name, shape in weights.items()}
    for norm in ("ln_f", "h.0.ln_1", "h.0.ln_2", "h.1.ln_1", "h.1.ln_2"):
        weights[f"{norm}.weight"] = rng.normal(1, 0.2, WIDTH)
        weights[f"{norm}.bias"] = rng.normal(0, 0.2, WIDTH)
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for block in range(2):
        for name, (inputs, outputs) in sizes.items():
            shape = inputs * WIDTH, outputs * WIDTH
            weights[f"h.{block}.{name}.weight"] = rng.normal(0, shape[0] ** -0.5, shape)
            weights[f"h.{block}.{name}.bias"] = rng.normal(0, 0.2, shape[1])
    stored = {f"transformer.{name}": np.float32(weight) for name, weight in weights.items()}
    safetensors.save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    words = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(WORDS)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text").write_text(" ".join([f"w{n}" for n in range(64)] * 36))
    given = {"model": tmp_path, "text": tmp_path / "text", "out": tmp_path / "out"}
    return [f"--{key}={value}" for key, value in given.items()] + ["--prompt=w3 w1"]


@pytest.mark.slow
def test_every_file_is_scored_and_the_two_runtimes_agree(command, tmp_path, capsys):
    distilgpt2.main([*command, "--structure=Pruned(0.5)"])
    results = json.loads((tmp_path / "out/results.json").read_text())
    found = {row["name"]: row["perplexity"] for row in results["files"]}

    row = np.arange(128, dtype=np.int32) % 64  # Every sequence of the text is this one.
    logits = rt.load(tmp_path / "out/float32.cprt")(row[None])[0]
    expected = math.exp(-log_softmax(logits, 1)[np.arange(127), row[1:]].mean())
    for name in ("compressproj", "ONNX Runtime"):
        assert found[f"{name}, float32"] == pytest.approx(expected, rel=1e-4)
        assert 1e-5 < abs(found[f"{name}, int8"] / expected - 1) < 0.03
    assert found["compressproj, int8, Pruned(0.5)"] != found["compressproj, int8"]
    assert results["text"].split()[:2] == ["w3", "w1"] and len(results["text"].split()) == 128
    assert results["text"] in capsys.readouterr().out
    with pytest.raises(SystemExit, match="already holds results"):
        distilgpt2.main(command)


@pytest.mark.parametrize(
    "config, argument, message",
    [
        ({"activation_function": "relu"}, "--prompt=w1", "give a GPT-2"),
        ({"n_positions": 64}, "--prompt=w1", "has 64 positions"),
        ({}, "--prompt=", "The prompt has 0 tokens"),
        ({}, "--structure=Prunned(0.5)", "Prunned"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_export(
    config, argument, message, command, tmp_path
):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
    with pytest.raises(SystemExit, match=message):
        distilgpt2.main([*command, argument])
    assert not list(tmp_path.glob("out/*"))
