"""Translation by word, scored with sacrebleu."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import sacrebleu
import tensorflow as tf

import recurrent as rc
from compressproj.core.checks import within_limit

from .. import limits
from ..config.schema import Count, Share
from ..data import text, tokens
from . import base, gnmt
from .base import SPLITS, Task, cross_entropy, shuffled

_SPECIAL = ("<pad>", "<bos>", tokens.END)
_POOL = 50  # The sentences of this many batches are sorted by length together, to spare padding.
# This many sentences are padded to one length, which bounds the length of their translations.
_GROUP = 128


class Translation(Task):
    """Each split holds its sources and its targets, as lists of arrays of indices."""

    METRIC, REDRAW = "BLEU", True

    def __init__(
        self,
        source: str,
        target: str,
        train: Path = Path("train"),
        valid: Path = Path("valid"),
        test: Path = Path("test"),
        vocabulary: base.Words = 50_000,
        min_count: Count = 2,
        tokenize: Literal["13a", "none", "intl", "char", "zh"] = "13a",
    ) -> None:
        """`train` and `source` name the file `<train>.<source>`, and so on."""
        self.languages, self.tokenize = (source, target), tokenize
        self.pairs = {
            split: text.read_parallel(Path(f"{stem}.{source}"), Path(f"{stem}.{target}"))
            for split, stem in zip(SPLITS, (train, valid, test), strict=True)
        }
        self.vocabularies = [
            tokens.Vocabulary((w for s in side for w in s.split()), _SPECIAL, vocabulary, min_count)
            for side in zip(*self.pairs["train"], strict=True)
        ]
        self.splits = {
            split: [
                [words.encode([*pair[side].split(), tokens.END]) for pair in pairs]
                for side, words in enumerate(self.vocabularies)
            ]
            for split, pairs in self.pairs.items()
        }
        self._longest = max(map(len, self.splits["train"][1]))

    def model(
        self, hidden: base.Hidden = 256, layers: base.Layers = 2, dropout: Share = 0.2
    ) -> keras.Model:
        sources, targets = (len(each.words) for each in self.vocabularies)
        base.check_weights(hidden * (sources + 2 * targets + (20 * layers + 14) * hidden))
        model = gnmt.build(sources, targets, hidden, layers, dropout)
        logs = tokens.log_frequencies(np.concatenate(self.splits["train"][1]), targets)
        model.get_layer("softmax").theta["bias"].assign(logs - logs.mean())
        return model

    def steps_in_epoch(self, batch: int) -> int:
        logits = batch * self._longest * len(self.vocabularies[1].words)
        within_limit("The logits of a batch", logits, limits.OUTPUTS, "lower batch or vocabulary")
        return super().steps_in_epoch(batch)

    def batch(self, step: int, size: int, seed: int) -> Sequence[np.ndarray]:
        """Returns the sources, and the targets after a start mark."""
        sources, targets = self.splits["train"]
        steps = self.steps_in_epoch(size)
        epoch, index = divmod(step, steps)
        batches = np.random.default_rng([seed, epoch, 1]).permutation(steps)
        pool, place = divmod(int(batches[index]), _POOL)
        order = shuffled(len(sources), seed, epoch)[: steps * size]
        pooled = order[pool * _POOL * size : (pool + 1) * _POOL * size]
        by_length = sorted(pooled, key=lambda row: (len(targets[row]), len(sources[row])))
        rows = by_length[place * size : (place + 1) * size]
        started = [np.insert(targets[row], 0, gnmt.START) for row in rows]
        return [_padded([sources[row] for row in rows]), _padded(started)]

    def inputs(self, batch: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [batch[0], batch[1][:, :-1]]

    def loss(self, model: keras.Model, batch: Sequence[tf.Tensor]) -> tf.Tensor:
        labels = batch[1][:, 1:]
        losses = cross_entropy(labels, model(self.inputs(batch), training=True))
        return tf.boolean_mask(losses, labels != gnmt.PAD)

    def evaluate(self, model: keras.Model, split: str) -> float:
        """Scores against the references as the file has them, so unknown words are wrong."""
        references = [target for _, target in self.pairs[split]]
        bleu = sacrebleu.BLEU(tokenize=self.tokenize, force=True)
        return bleu.corpus_score(self.translations(model, split), [references]).score

    def translations(self, model: keras.Model, split: str) -> list[str]:
        sources, words = self.splits[split][0], self.vocabularies[1].words
        order = sorted(range(len(sources)), key=lambda row: len(sources[row]))
        translate, found = gnmt.translator(model), {}
        states = sum(sum(layer.state_size) for layer in model.layers if isinstance(layer, rc.LSTM))
        for rows in (order[first : first + _GROUP] for first in range(0, len(order), _GROUP)):
            padded = _padded([sources[row] for row in rows])
            size = base.examples_at_once(model, len(words) + 3 * states * padded.shape[1], _GROUP)
            parts = (translate(padded[i : i + size]) for i in range(0, len(rows), size))
            for row, ids in zip(rows, itertools.chain.from_iterable(parts), strict=True):
                found[row] = " ".join(words[i] for i in ids[np.cumsum(ids == gnmt.END) == 0])
        return [found[row] for row in range(len(sources))]

    def facts(self) -> dict[str, Any]:
        words = {k: v.words for k, v in zip(("source", "target"), self.vocabularies, strict=True)}
        digest = hashlib.sha256(repr([words, self.tokenize]).encode())
        for split, pairs in self.pairs.items():
            for pair in pairs:
                digest.update(repr([split, *map(str.split, pair)]).encode())
        pairs_of = {split: len(pairs) for split, pairs in self.pairs.items()}
        return {"sha256": digest.hexdigest(), "examples": pairs_of, "vocabulary": words}

    def describe(self) -> tuple[str, str]:
        source, target = self.vocabularies
        return "translation models, {} to {}".format(*self.languages), (
            f"GNMT models learn from {len(self.pairs['train']):,} pairs, with vocabularies of "
            f"{len(source.words):,} and {len(target.words):,}; {source.unknown:,} and "
            f"{target.unknown:,} rarer words count as {tokens.UNKNOWN}. Decoding is greedy. "
            f"BLEU is that of sacrebleu {sacrebleu.__version__}, with tokenize={self.tokenize}."
        )


def _padded(sentences: Sequence[np.ndarray]) -> np.ndarray:
    return keras.utils.pad_sequences(sentences, padding="post", value=gnmt.PAD)
