"""Ships a pretrained GPT-2 in int8, and generates text with it beside ONNX Runtime's int8."""

import argparse
import functools
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from compressproj_timing import take_rounds
from scipy.special import log_softmax, softmax

from .. import startup
from ..data import text

if TYPE_CHECKING:
    from .gpt2_model import Checkpoint

LENGTH = 128  # A sequence has this many tokens, whether it is scored or generated.
SAMPLE, TEST = 2, 16  # The first sequences are the export's sample, and the others are scored.
RESULTS, PEER, OURS = "results.json", "ONNX Runtime, int8", "compressproj, int8"
_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_ROUNDS, _LIKELIEST = 5, 40

Stream = Callable[[np.ndarray], np.ndarray]  # maps the next [1, steps] ids to their logits


class File(NamedTuple):
    path: Path
    stream: Callable[[], Stream]  # starts a new text
    is_int8: bool


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a folder, or a name on the hub")
    add("--text", type=Path, help="on which perplexity is measured; else Python's own manual")
    add("--prompt", default="The best way to make a program faster is", help="to be continued")
    add("--structure", help="adds a file whose blocks are compressed so, as in 'Pruned(0.5)'")
    add("--out", required=True, type=Path, help="a new folder for the files and the results")
    options = parser.parse_args(arguments)
    try:
        _study(options)
    except (ValueError, OSError, ImportError) as error:
        hint = "; install the extra 'examples'" if isinstance(error, ImportError) else ""
        raise SystemExit(f"distilgpt2: {' '.join(str(error).split())}{hint}") from None


def generate(stream: Stream, prompt: list[int]) -> tuple[list[int], float]:
    """Goes on to `LENGTH` tokens. Returns them, and the mean seconds of a call for one token."""
    rng, tokens, seconds = np.random.default_rng(0), list(prompt), []
    logits = stream(np.array([prompt], np.int32))[0, -1]
    while len(tokens) < LENGTH:
        likeliest = np.argsort(logits)[-_LIKELIEST:]
        tokens.append(int(rng.choice(likeliest, p=softmax(logits[likeliest]))))
        start = time.perf_counter()
        logits = stream(np.array([tokens[-1:]], np.int32))[0, -1]
        seconds.append(time.perf_counter() - start)
    return tokens, statistics.fmean(seconds)


def perplexity(file: File, sequences: np.ndarray) -> float:
    """An int8 file is fed token by token, as it generates.

    ONNX Runtime rounds all the tokens of a call by one scale, so it would lose more on a chunk.
    """
    losses = []
    for ids in sequences:
        stream, chunks = file.stream(), np.split(ids[:-1], len(ids) - 1 if file.is_int8 else 1)
        logits = np.concatenate([stream(chunk[None])[0] for chunk in chunks])
        losses.append(-log_softmax(logits, -1)[np.arange(len(logits)), ids[1:]])
    return math.exp(np.mean(losses))


def _study(options: argparse.Namespace) -> None:
    if (options.out / RESULTS).exists():
        raise ValueError(f"{options.out} already holds results; choose another --out.")
    corpus = text.read(options.text) if options.text else text.python_manual()
    startup.start_tensorflow()
    from compressproj.reporting import machine

    from .gpt2_model import Checkpoint

    folder = _fetch(options.model)
    checkpoint, tokenizer = Checkpoint.read(folder), _tokenizer(folder)
    if checkpoint.positions < LENGTH:
        raise ValueError(f"The model has {checkpoint.positions} positions; give one with {LENGTH}.")
    if not 0 < len(prompt := tokenizer.encode(options.prompt).ids) < LENGTH:
        raise ValueError(f"The prompt has {len(prompt)} tokens; give 1 to {LENGTH - 1}.")
    sample, test = np.split(_sequences(tokenizer.encode(corpus).ids), [SAMPLE])
    options.out.mkdir(parents=True, exist_ok=True)
    ours = _our_files(checkpoint, sample, options.structure, options.out)
    files = _peer_files(checkpoint, options.out) | ours

    rows = _measured(files, test, prompt)
    story = tokenizer.decode(generate(files[OURS].stream(), prompt)[0])
    results = {"machine": machine.describe(), "files": rows, "text": story}
    (options.out / RESULTS).write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    print(f"{story}\n\n{_table(rows)}")


def _our_files(
    checkpoint: "Checkpoint", sample: np.ndarray, structure: str | None, out: Path
) -> dict[str, File]:
    import compressproj_runtime as rt

    import compressproj as cp

    from . import gpt2_model

    def exported(model: Any, name: str, **options: Any) -> File:
        cp.export(model, out / name, max_steps=checkpoint.positions, **options)
        return File(out / name, rt.load(out / name).stream, "quantize" in options)

    plan = structure and {"block*": cp.parse(structure)}
    dense = gpt2_model.in_keras(checkpoint)
    # The sample evens out GPT-2's outlier features. Every matrix is rounded, as the peer's are.
    int8 = {"quantize": "int8", "sample": sample, "tolerance": math.inf}
    files = {
        "compressproj, float32": exported(dense, "float32.cprt"),
        OURS: exported(dense, "int8.cprt", **int8),
    }
    if plan:
        compressed = cp.compress(dense, plan, sample=sample)
        files[f"{OURS}, {structure}"] = exported(compressed, "compressed.cprt", **int8)
    return files


def _peer_files(checkpoint: "Checkpoint", out: Path) -> dict[str, File]:
    from compressproj.reporting.interpreters import onnx_session

    from . import gpt2_onnx

    def opened(path: Path, is_int8: bool) -> File:
        session = onnx_session(path.read_bytes())
        return File(path, functools.partial(gpt2_onnx.Stream, session), is_int8)

    floats, int8 = out / "float32.onnx", out / "int8.onnx"
    floats.write_bytes(gpt2_onnx.content(checkpoint))
    gpt2_onnx.quantize(floats, int8)
    return {"ONNX Runtime, float32": opened(floats, False), PEER: opened(int8, True)}


def _measured(files: dict[str, File], test: np.ndarray, prompt: list[int]) -> list[dict[str, Any]]:
    def turn(file: File) -> list[float]:
        return [generate(file.stream(), prompt)[1]]

    turns = {name: functools.partial(turn, file) for name, file in files.items()}
    seconds = {name: statistics.median(own) for name, own in take_rounds(turns, _ROUNDS).items()}
    return [
        {
            "name": name,
            "perplexity": perplexity(file, test),
            "shipped_bytes": file.path.stat().st_size,
            "tokens_a_second": 1 / seconds[name],
            "speedup": seconds[PEER] / seconds[name],
        }
        for name, file in files.items()
    ]


def _table(rows: list[dict[str, Any]]) -> str:
    from compressproj.reporting import tables

    columns = {
        "file": tables.figure("name", "{}"),
        "perplexity": tables.figure("perplexity", "{:,.2f}"),
        "size": lambda row: f"{row['shipped_bytes'] / 1e6:.3g} MB",
        "tokens a second": tables.figure("tokens_a_second", "{:,.0f}"),
        "against ONNX Runtime's int8": tables.figure("speedup", "{:.2f}×"),
    }
    return tables.Table.of(rows, columns).text()


def _fetch(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    files = [Path(hf_hub_download(model, name)) for name in _FILES]
    return files[0].parent


def _tokenizer(folder: Path) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    return tokenizer if tokenizers.__version__.startswith("0.") else tokenizer.compile()


def _sequences(ids: list[int]) -> np.ndarray:
    """Returns sequences of tokens that are spread evenly over the text."""
    if len(ids) < (least := (SAMPLE + TEST) * LENGTH):
        raise ValueError(f"The text has {len(ids)} tokens; give one of at least {least}.")
    starts = np.linspace(0, len(ids) - LENGTH, SAMPLE + TEST).astype(int)
    sequences = np.array(ids, np.int32)[starts[:, None] + np.arange(LENGTH)]
    return np.random.default_rng(0).permutation(sequences)


if __name__ == "__main__":
    main()
