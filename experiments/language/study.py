"""Trains every arm, then times them side by side."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras

import compressproj as cp
from compressproj.pruning.updates import shortfalls
from compressproj.reporting import inventory, timing
from compressproj.reporting.measuring import describe
from compressproj.reporting.report import Report

from .arms import Arm
from .settings import Settings
from .text import Corpus
from .training import Trainer, perplexity


def run(corpus: Corpus, arms: Sequence[Arm], settings: Settings) -> Report:
    results: list[dict[str, Any]] = []
    timed, notes = dict[tuple[int, str], timing.Traced](), list[str]()
    for index, arm in enumerate(arms):
        keras.utils.set_random_seed(settings.seed)
        trainer = Trainer(arm.model(len(corpus.vocabulary)), corpus.train, settings)
        history = trainer.train(f"{index + 1}/{len(arms)} {arm.name}")
        notes += [f"{arm.name}: {shortfall}" for shortfall in shortfalls(trainer.model)]
        frozen = cp.freeze(trainer.model, warn=False)
        valid, test = (perplexity(frozen, ids) for ids in (corpus.valid, corpus.test))
        if not math.isfinite(valid + test):
            notes.append(f"{arm.name} diverged by step {history[-1]['step']}.")
        inference = timing.Traced(frozen, trainer.next_batch()[:, :-1])
        timed |= {(index, "train_step"): trainer.step, (index, "inference"): inference}
        results.append(
            describe(arm.name, inventory.contents(trainer.model), inference=inference)
            | {"structure": repr(arm.structure), "hidden": arm.hidden, "history": history}
            | {"metric": {"name": "perplexity", "valid": valid, "test": test}}
        )
    # Timing a step trains on, so it comes after all else has been taken from the models.
    for (index, name), measured in timing.interleaved(timed, rounds=9, turn=0.1).items():
        results[index] |= measured.entries(name)
    facts = dataclasses.asdict(settings) | {
        "text": corpus.name,
        "sha256": corpus.sha256,
        "characters": {part: len(getattr(corpus, part)) for part in ("train", "valid", "test")},
        "vocabulary": corpus.vocabulary,
        "unigram_perplexity": corpus.unigram_perplexity(),
    }
    title = f"Compressed language models on {corpus.name}"
    return Report.of(title, _summary(corpus, settings), results, notes, run=facts)


def _summary(corpus: Corpus, settings: Settings) -> str:
    return (
        f"Character LSTMs of {settings.hidden} units, each trained for {settings.steps} steps on "
        f"the same batches of {settings.batch} × {settings.window} from {len(corpus.train):,} "
        f"characters (seed {settings.seed}). Perplexity is on held-out text, and lower is better; "
        f"a unigram model has {corpus.unigram_perplexity():.1f}. Times are for one batch: a "
        "training step with its optimizer, at the final sparsity, and the frozen model's inference."
    )
