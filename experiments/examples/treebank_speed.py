"""Times the models of the medium Penn Treebank study against PyTorch and ONNX Runtime.

    python -m compressproj_experiments.examples.treebank_speed DATA_FOLDER RUN_FOLDER

The run's own report times a batch. This script times a single token, as an application that
generates text would, and adds PyTorch's training step. It needs the extras `torch` and `onnx`.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

import compressproj as cp
from compressproj.reporting import timing

from ..config.schema import Training
from ..study.replicas import Replicas
from ..study.trainer import Trainer
from ..tasks.language import Language

BATCH, WINDOW, UNITS, DROPOUT, RATE, CLIP = 32, 35, 650, 0.35, 30, 0.25


def torch_step(ids: np.ndarray, words: int) -> Callable[[], object]:
    """Returns a whole training step of the dense model in PyTorch, with clipping and SGD."""
    import torch
    from torch import nn

    embedding = nn.Sequential(nn.Embedding(words, UNITS), nn.Dropout(DROPOUT))
    lstm = nn.LSTM(UNITS, UNITS, num_layers=2, dropout=DROPOUT)
    softmax = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(UNITS, words))
    weights = list(nn.ModuleList([embedding, lstm, softmax]).parameters())
    optimizer, tokens = torch.optim.SGD(weights, RATE), torch.tensor(ids.T, dtype=torch.long)

    def step() -> None:
        optimizer.zero_grad()
        logits = softmax(lstm(embedding(tokens[:-1]))[0])
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(weights, CLIP)
        optimizer.step()

    return step


def our_step(task: Language, model: keras.Model) -> Callable[[], object]:
    """Returns the same step as an experiment takes it, with all schedules at their end."""
    training = Training(
        steps=10**6, decay_every=1, batch=BATCH, optimizer="sgd", learning_rate=RATE, clip_norm=CLIP
    )
    trainer = Trainer(task, model, training, 0, Replicas())
    trainer.skip_to_end()
    return functools.partial(trainer.step, trainer.batch(0))


def main(data: Path, run: Path) -> None:
    train, valid, test = (data / f"{split}.txt" for split in ("train", "valid", "test"))
    task = Language(None, train, valid, test, "word", window=WINDOW, carry_state=True)
    dense = task.model(UNITS, layers=2, dropout=DROPOUT, init=0.05)
    trained = {}
    for file in sorted(run.glob("arms/*/seed-0/model.keras")):
        with_masks = file.with_name("trainable.keras")
        trained[file.parts[-3]] = cp.load(with_masks if with_masks.exists() else file)

    ids = task.batch(0, BATCH, 0)[0]
    frozen = {name: cp.freeze(model) for name, model in trained.items()}
    print(cp.report(frozen, baseline=dense, sample=ids[:1, :1], training=False))

    # This comes last, since these steps change the weights.
    steps = {"PyTorch": torch_step(ids, len(task.vocabulary))}
    steps |= {name: our_step(task, model) for name, model in ({"dense": dense} | trained).items()}
    for name, measured in timing.interleaved(steps, rounds=9, turn=0.5).items():
        print(f"A training step of {name}: {measured.entries('step')['step_ms']:.0f} ms")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
