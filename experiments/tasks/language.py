"""Language modelling with LSTMs or a Transformer, by character or by word."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import keras
import numpy as np
import tensorflow as tf
from pydantic import Field

import compressproj as cp
import recurrent as rc
from compressproj.core.checks import within_limit
from compressproj.export.runtime.loaded import Shipped

from .. import limits
from ..config.schema import Count, Positive, Share
from ..data import text as texts
from ..data import tokens
from . import base, transformer
from .base import GRADUAL, SPLITS, Task, cross_entropy

HELD_OUT = 20  # Validation and testing each take one part in this many, from the end.
_ROWS, _ROW_LENGTH, _CHUNK = 32, 512, 64  # `evaluate` cuts a split by these sizes.
_LSTM_DEFAULTS = {"kind": "lstm", "heads": None, "context": None, "embedding": None}


class Language(Task):
    """Predicts the next token. Each split is one array of indices into `vocabulary`."""

    METRIC, HIGHER_IS_BETTER, PARTS, REDRAW = "perplexity", False, "lstm*", True

    def __init__(
        self,
        text: Path | None = None,
        train: Path | None = None,
        valid: Path | None = None,
        test: Path | None = None,
        unit: Literal["character", "word"] = "character",
        vocabulary: base.Words = 50_000,
        min_count: Count = 1,
        window: Annotated[int, Field(ge=1, le=limits.WINDOW)] = 48,
        carry_state: bool = False,
    ) -> None:
        files = [file for file in (text, train, valid, test) if file]
        if files and len(files) != (1 if text else 3):
            raise ValueError("[data] needs either text, or all of train, valid and test.")
        if unit == "character" and (vocabulary, min_count) != (50_000, 1):
            raise ValueError('vocabulary and min_count are for words; add unit = "word".')
        own = files and files[0].name != texts.MANUAL_COPY
        self.name = files[0].name if own else "Python's manual"
        self.unit, self.window, self.carry_state, self.unknown = unit, window, carry_state, 0
        given = [texts.read(file) for file in files] or [texts.python_manual()]
        if unit == "character":
            self.vocabulary, parts = tokens.characters(given)
        else:
            seen = tokens.words(given[0])
            if len(given) == 1:  # The held-out end of the text must not shape the vocabulary.
                count = sum(1 for _ in tokens.words(given[0]))
                seen = itertools.islice(seen, count - 2 * (count // HELD_OUT))
            words = tokens.Vocabulary(seen, [tokens.END], vocabulary, min_count)
            self.vocabulary, self.unknown = words.words, words.unknown
            parts = [words.encode(tokens.words(each)) for each in given]
        least = [HELD_OUT * (window + 2)] if len(parts) == 1 else [window + 2, 2, 2]
        for file, part, needed in zip(files or [Path(self.name)], parts, least, strict=True):
            if len(part) < needed:
                raise ValueError(
                    f"{file} is too short, at {len(part)} {unit}s; give at least {needed}."
                )
        if len(parts) == 1:
            held = len(parts[0]) // HELD_OUT
            parts = np.split(parts[0], [-2 * held, -held])
        self.splits = dict(zip(SPLITS, parts, strict=True))

    def model(
        self,
        hidden: base.Hidden = 256,
        layers: base.Layers = 1,
        dropout: Share = 0.0,
        init: Positive | None = None,
        unigram_bias: bool = False,
        kind: Literal["lstm", "transformer"] = "lstm",
        heads: Count | None = None,
        context: Count | None = None,
        embedding: base.Hidden | None = None,
    ) -> keras.Model:
        """Builds a model from indices to logits. With `init`, matrices start uniform in ±`init`."""
        count = len(self.vocabulary)
        if kind == "transformer" and embedding:
            raise ValueError(
                "A Transformer's embedding is as wide as its blocks; remove embedding."
            )
        if kind == "transformer":
            heads, context = heads or transformer.HEADS, self._context(context)
            layer_weights = transformer.block_weights(hidden, heads)
        elif heads or context:
            key = "heads" if heads else "context"
            raise ValueError(f'An LSTM has no {key}; remove that key, or add kind = "transformer".')
        else:
            layer_weights = hidden * (8 * hidden + 4)
        width = embedding or hidden
        first_kernel = 4 * hidden * (width - hidden)  # what the embedding's width changes of it
        base.check_weights(layers * layer_weights + first_kernel + (width + hidden) * count)

        def drawn(*names: str) -> dict[str, Any]:
            uniform = keras.initializers.RandomUniform
            return {f"{name}_initializer": uniform(-init, init) for name in names} if init else {}

        def dropped(x: keras.KerasTensor, name: str) -> keras.KerasTensor:
            return keras.layers.Dropout(dropout, name=name)(x) if dropout else x

        ids = keras.Input((None,), dtype="int32")
        normal = {"embeddings_initializer": keras.initializers.RandomNormal(stddev=1.0)}
        x = keras.layers.Embedding(count, width, name="embedding", **drawn("embeddings") or normal)(
            ids
        )
        if heads and context:
            x = transformer.blocks(dropped(x, "dropout_0"), layers, heads, context, dropped, drawn)
        else:
            for index in range(layers):
                x, *_ = rc.LSTM(
                    hidden,
                    return_sequences=True,
                    return_state=True,
                    unit_forget_bias=not init,
                    name="lstm" if layers == 1 else f"lstm_{index}",
                    **drawn("kernel", "recurrent"),
                )(dropped(x, f"dropout_{index}"))
        softmax = cp.ProjectionLayer(count, name="softmax", **drawn("kernel"))
        model = keras.Model(ids, softmax(dropped(x, f"dropout_{layers}")), name="language_model")
        if unigram_bias:
            softmax.theta["bias"].assign(self._unigram() - self._unigram().mean())
        return model

    def recorded_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Leaves out the keys that earlier releases lacked, so that their runs resume and merge."""
        if type(self).model is not Language.model:  # A subclass has keys and defaults of its own.
            return options
        return {k: v for k, v in options.items() if (k, v) not in _LSTM_DEFAULTS.items()}

    def default_glob(self, options: Mapping[str, Any]) -> str:
        is_transformer = options.get("kind") == "transformer" and self.PARTS == Language.PARTS
        return transformer.BLOCKS if is_transformer else self.PARTS

    def steps_in_epoch(self, batch: int) -> int:
        logits = batch * self.window * len(self.vocabulary)
        within_limit("The logits of a batch", logits, limits.OUTPUTS, "lower batch or window")
        steps = (len(self.splits["train"]) // batch - 1) // self.window
        if steps < 1 and self.carry_state:
            raise ValueError(
                f"The text is too short for {batch} rows of {self.window}; lower batch."
            )
        return max(steps, 1)

    def batch(self, step: int, size: int, seed: int) -> Sequence[np.ndarray]:
        """Returns windows with one more token as their last target, and whether each begins anew.

        With `carry_state`, each row reads its own part of the text from start to end. Otherwise
        windows begin at random places.
        """
        ids, index = self.splits["train"], 0
        if self.carry_state:
            index = step % self.steps_in_epoch(size)
            starts = np.arange(size) * (len(ids) // size) + index * self.window
        else:
            starts = np.random.default_rng([seed, step]).integers(len(ids) - self.window, size=size)
        return [ids[starts[:, None] + np.arange(self.window + 1)], np.full(size, index == 0)]

    def inputs(self, batch: Sequence[tf.Tensor]) -> tf.Tensor:
        return batch[0][:, :-1]

    def carry(self, model: keras.Model, size: int) -> list[np.ndarray]:
        cells = [layer for layer in model.layers if isinstance(layer, rc.LSTM)]
        return [np.zeros((size, width), np.float32) for cell in cells for width in cell.state_size]

    def loss_and_carry(
        self, model: keras.Model, batch: Sequence[tf.Tensor], carry: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        ids, anew = batch
        if transformer.is_one(model):
            return cross_entropy(ids[:, 1:], model(ids[:, :-1], training=True)), carry
        state = [tf.where(anew[:, None], 0.0, each) for each in carry]
        logits, carry = _from_state(model, ids[:, :-1], state, training=True)
        return cross_entropy(ids[:, 1:], logits), carry

    def evaluate(self, model: keras.Model, split: str) -> float:
        """Returns the perplexity over every token but the first.

        The split is cut into rows, and each row is read without the text before it.
        """
        ids, twin = self.splits[split], model.twin if isinstance(model, Shipped) else model
        count = len(ids) - 1
        length = math.ceil(count / _ROWS) if self.carry_state else min(_ROW_LENGTH, count)
        states = sum(state.size for state in self.carry(twin, 1))
        at_once = base.examples_at_once(twin, len(self.vocabulary) + 3 * states, _ROWS * _CHUNK)
        rows = min(at_once, _ROWS)
        chunk, total = at_once // rows, 0.0
        logits_of = self._reader(model, length)
        for first in range(0, count, rows * length):
            starts = np.arange(first, min(first + rows * length, count), length)[:, None]
            places = starts + np.arange(length)
            inputs, targets = (ids[np.minimum(places + ahead, count)] for ahead in (0, 1))
            for index, logits in enumerate(logits_of(inputs, chunk)):
                own = np.s_[:, index * chunk : (index + 1) * chunk]
                losses = cross_entropy(targets[own], logits)
                total += losses.numpy()[places[own] < count].sum(dtype=np.float64)
        with np.errstate(over="ignore"):
            return float(np.exp(total / count))

    def default_arms(self, **options: Any) -> list[dict[str, Any]]:
        sides = "InputOutput(input_block=8, input_factor=2, output_block=8, output_factor=4)"
        return [
            {"name": "block-diagonal", "structure": "BlockDiagonal(8)"},
            {"name": "input/output", "structure": sides},
            *super().default_arms(),
            {"name": "pruned 4×16", "structure": f"Pruned({GRADUAL}, block=(4, 16))"},
            {"match": "block-diagonal", "by": "size"},  # "input/output" has that size too.
            {"match": "pruned 1×1", "by": "size"},
            {"match": "pruned 4×16"},
        ]

    def default_training(self, options: Mapping[str, Any]) -> dict[str, Any]:
        is_our_lstm = type(self).model is Language.model and options.get("kind") != "transformer"
        return {"learning_rate": 0.03, "fan_in": 48} if is_our_lstm else {}

    def facts(self) -> dict[str, Any]:
        digest = hashlib.sha256(repr([self.vocabulary, self.window, self.carry_state]).encode())
        for split in SPLITS:
            digest.update(str(len(self.splits[split])).encode())
            digest.update(self.splits[split].data)
        return {
            "text": self.name,
            "sha256": digest.hexdigest(),
            f"{self.unit}s": {split: len(ids) for split, ids in self.splits.items()},
            "window": self.window,
            "vocabulary": self.vocabulary if self.unit == "word" else "".join(self.vocabulary),
            "unigram_perplexity": self._unigram_perplexity(),
        }

    def describe(self) -> tuple[str, str]:
        unknown = (
            f" {self.unknown:,} rarer words count as {tokens.UNKNOWN}." if self.unknown else ""
        )
        return f"language models on {self.name}", (
            f"Models learn from windows of {self.window} in {len(self.splits['train']):,} "
            f"{self.unit}s, of {len(self.vocabulary):,} kinds.{unknown} A unigram model has a test "
            f"perplexity of {self._unigram_perplexity():.1f}."
        )

    def _context(self, given: int | None) -> int:
        """A Transformer's. By default, half of a training window sees a full one, as streams do."""
        if self.carry_state:
            raise ValueError("A Transformer carries no state between batches; remove carry_state.")
        if given and given > self.window:
            raise ValueError(
                f"context = {given} reaches further back than training does, with window = "
                f"{self.window}; lower context, or raise window in [data]."
            )
        return given or math.ceil(self.window / 2)

    def _reader(
        self, model: keras.Model, length: int
    ) -> Callable[[np.ndarray, int], Iterator[tf.Tensor]]:
        """A function that yields the logits of rows of `length` ids, in chunks of a given size."""

        def of_file(ids: np.ndarray, chunk: int) -> Iterator[tf.Tensor]:
            stream = model.stream(len(ids))
            for column in range(0, length, chunk):
                yield tf.constant(stream(ids[:, column : column + chunk]))

        def of_lstms(ids: np.ndarray, chunk: int) -> Iterator[tf.Tensor]:
            state = self.carry(model, len(ids))
            for column in range(0, length, chunk):
                logits, state = _from_state(model, ids[:, column : column + chunk], state, False)
                yield logits

        if isinstance(model, Shipped):
            return of_file
        return transformer.Reader(model, length).logits if transformer.is_one(model) else of_lstms

    def _unigram(self) -> np.ndarray:
        return tokens.log_frequencies(self.splits["train"], len(self.vocabulary))

    def _unigram_perplexity(self) -> float:
        return float(np.exp(-self._unigram()[self.splits["test"]].mean()))


def _from_state(
    model: keras.Model,
    ids: np.ndarray | tf.Tensor,
    state0: Sequence[np.ndarray | tf.Tensor],
    training: bool,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Runs a model of LSTMs from a state, which the model itself does not take."""
    x, state1 = ids, list[tf.Tensor]()
    for layer in model.layers[1:]:
        if isinstance(layer, rc.LSTM):
            own = list(state0[len(state1) :][:2])
            x, *final = layer(x, initial_state=own, training=training)
            state1 += final
        else:
            x = layer(x, training=training)
    return x, state1
