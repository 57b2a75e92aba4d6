"""Image classification, with LeNet-300-100 or a small convolutional net."""

import math
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np

import compressproj as cp

from ..config.schema import Share
from ..data import pictures
from . import base
from .base import Task, accuracy

HELD_OUT = 12  # A missing split takes one training picture in this many.


class Images(Task):
    REDRAW = True

    def __init__(self, images: Path = Path()) -> None:
        self.name = images.resolve().name
        splits, self.classes = pictures.read(images)
        if (count := len(splits["train"][1])) < HELD_OUT:
            raise ValueError(
                f"{images} has {count} pictures to train on; give at least {HELD_OUT}."
            )
        for index, split in enumerate(s for s in ("test", "valid") if s not in splits):
            x, y = splits["train"]
            held = np.random.default_rng(index).permutation(len(y)) < count // HELD_OUT
            splits |= {split: (x[held], y[held]), "train": (x[~held], y[~held])}
        self.splits = splits
        self._scale = 1 / (float(splits["train"][0].max()) or 1)

    def model(
        self,
        kind: Literal["lenet", "convolutional"] = "lenet",
        hidden: base.Hidden = 300,
        dropout: Share = 0.0,
    ) -> keras.Model:
        """Builds a model from pixels, as they are stored, to logits."""
        shape = self.splits["train"][0].shape[1:]
        base.check_weights(hidden * (2 * math.prod(shape) + hidden + len(self.classes)))
        layers = [keras.Input(shape), keras.layers.Rescaling(self._scale)]
        for index, filters in enumerate([] if kind == "lenet" else [16, 32]):
            layers += [
                keras.layers.Conv2D(
                    filters, 3, padding="same", activation="relu", name=f"convolution_{index}"
                ),
                keras.layers.MaxPooling2D(padding="same"),
            ]
        layers.append(keras.layers.Flatten())
        for index, units in enumerate([hidden, -(-hidden // 3)] if kind == "lenet" else [hidden]):
            layers.append(cp.ProjectionLayer(units, activation="relu", name=f"hidden_{index}"))
            layers += [keras.layers.Dropout(dropout)] if dropout else []
        softmax = cp.ProjectionLayer(len(self.classes), name="softmax")
        return keras.Sequential([*layers, softmax], name=kind)

    def evaluate(self, model: keras.Model, split: str) -> float:
        pictures, labels = self.splits[split]
        each = sum(math.prod(layer.output.shape[1:]) for layer in model.layers)
        return accuracy(model, pictures, labels, base.examples_at_once(model, each, 1000))

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"classes": self.classes}

    def describe(self) -> tuple[str, str]:
        counts = {split: len(labels) for split, (_, labels) in self.splits.items()}
        return f"image classifiers on {self.name}", (
            "There are {train:,} pictures to train on, {valid:,} to validate and {test:,} to test, "
            "in {classes} classes. Accuracy is in per cent."
        ).format(**counts, classes=len(self.classes))
