"""Prunes a pretrained GPT-2 in one shot, evenly and by a sensitivity plan, and reports on both."""

import argparse
import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .. import startup
from ..data import text

if TYPE_CHECKING:
    import keras

LENGTH = 128  # A sequence has this many tokens.
CALIBRATION, TEST = 2, 16  # The first sequences choose the plan, and the others judge it.
_FILES = ("config.json", "model.safetensors", "tokenizer.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a folder, or a name on the hub"
    )
    parser.add_argument("--text", help="else Python's own manual")
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the report")
    options = parser.parse_args()
    try:
        if (options.out / "report.json").exists():
            raise ValueError(f"{options.out} already holds a report; choose another --out.")
        corpus = text.read(Path(options.text)) if options.text else text.python_manual()
        folder = _fetch(options.model)
        _study(folder, _sequences(folder, corpus), options.out)
    except (ValueError, OSError, ImportError) as error:
        hint = "; install the extra 'examples'" if isinstance(error, ImportError) else ""
        raise SystemExit(f"distilgpt2: {' '.join(str(error).split())}{hint}") from None


def _fetch(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    files = [Path(hf_hub_download(model, name)) for name in _FILES]
    return files[0].parent


def _sequences(folder: Path, corpus: str) -> np.ndarray:
    """Returns sequences of tokens that are spread evenly over the text."""
    from tokenizers import Tokenizer

    ids = np.array(
        Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8")).encode(corpus).ids,
        np.int32,
    )
    if len(ids) < (least := (CALIBRATION + TEST) * LENGTH):
        raise ValueError(f"The text has {len(ids)} tokens; give one of at least {least}.")
    starts = np.linspace(0, len(ids) - LENGTH, CALIBRATION + TEST).astype(int)
    return np.random.default_rng(0).permutation(ids[starts[:, None] + np.arange(LENGTH)])


def _study(folder: Path, sequences: np.ndarray, out: Path) -> None:
    startup.start_tensorflow()
    import tensorflow as tf

    import compressproj as cp
    from compressproj.reporting.report import Report

    from . import gpt2_model

    def loss(model: "keras.Model", rows: np.ndarray) -> float:
        losses = [
            tf.nn.sparse_softmax_cross_entropy_with_logits(row[1:], model(row[None])[0, :-1])
            for row in rows
        ]
        return float(np.mean(losses))

    calibration, test = sequences[:CALIBRATION], sequences[CALIBRATION:]
    warnings.filterwarnings("ignore", "compress:")  # The report gives each layer's error.
    dense = gpt2_model.load(folder, LENGTH)
    notes = [_against_the_original(folder, test, math.exp(loss(dense, test)))]
    print(notes[0])
    levels = [cp.Pruned(sparsity) for sparsity in (0.3, 0.5, 0.7)]
    table = cp.sensitivity(dense, levels, lambda model: loss(model, calibration))
    print(table)
    even = cp.freeze(cp.compress(dense, {"block*": levels[1]}))
    size = cp.report(even).to_dict()["arms"][0]["stored_bytes"]
    models = {
        "50% in every block": even,
        "sensitivity plan of that size": cp.freeze(cp.compress(dense, table.plan(max_bytes=size))),
        "80% in 1×16, every block": cp.freeze(
            cp.compress(dense, {"block*": cp.Pruned(0.8, (1, 16))})
        ),
    }
    report = cp.report(
        models,
        dense,
        test[:1],
        evaluate=lambda m: {"perplexity": math.exp(loss(m, test))},
        training=False,
    )
    data = report.to_dict()
    report = Report(data | {"notes": [*notes, *data["notes"]]})
    report.write(out)
    print(report)


def _against_the_original(folder: Path, rows: np.ndarray, ours: float) -> str:
    try:
        import torch
        from transformers import AutoModelForCausalLM
    except ImportError:
        return "Install torch and transformers to compare the dense model with the original."
    original = AutoModelForCausalLM.from_pretrained(folder)
    with torch.inference_mode():
        batches = torch.tensor(rows, dtype=torch.int64).split(1)
        theirs = math.exp(np.mean([float(original(ids, labels=ids).loss) for ids in batches]))
    if not math.isclose(ours, theirs, rel_tol=1e-3):
        raise ValueError(f"The perplexity is {ours}, but the original's {theirs}; give a GPT-2.")
    return (
        f"The dense model has the perplexity {ours:.4f}, and the original in PyTorch {theirs:.4f}."
    )


if __name__ == "__main__":
    main()
